"""What is kept on disk between runs: objects' bytes, and slow listings."""
