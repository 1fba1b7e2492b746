"""Keeps the studio's import working until it takes `structure` from delivery/batches.py."""

from nbloader.delivery.batches import structure as shapes

__all__ = ["shapes"]
