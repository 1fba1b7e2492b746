"""These now lie in local.py."""

from nbloader.storage.local import read_part, replacing

__all__ = ["read_part", "replacing"]
