"""Samples that lie together in large files: our own written data sets, WebDataset shards and Parquet."""
