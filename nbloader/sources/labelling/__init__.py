"""What all label formats share: reading a file, matching its ids to images, making labels of its cells."""
