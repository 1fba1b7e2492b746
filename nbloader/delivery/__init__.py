"""Hands batches to the loop, for anyone's loader: it picks their fields and copies them ahead to a device."""
