"""Hands batches to the loop, for any loader: unwrapping and copying ahead to a device."""
