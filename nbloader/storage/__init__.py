"""Lists, reads and writes bytes in a folder, S3 or an archive. It knows nothing of images."""
