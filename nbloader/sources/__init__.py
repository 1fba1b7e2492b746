"""Which samples exist: their keys, labels and splits."""
