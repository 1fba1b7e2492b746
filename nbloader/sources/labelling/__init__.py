"""Labels from files, tables and functions: reading them, matching ids to images, and making samples."""
