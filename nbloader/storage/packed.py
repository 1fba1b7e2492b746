"""PackedStrings now lies in listing.py."""

from nbloader.storage.listing import PackedStrings

__all__ = ["PackedStrings"]
