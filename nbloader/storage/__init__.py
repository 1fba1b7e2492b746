"""Lists and reads bytes, from a folder or S3. Knows nothing of images."""
