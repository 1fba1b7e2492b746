"""Zip and tar archives, read as stores over any other store."""
