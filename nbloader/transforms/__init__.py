"""From bytes to tensors: decoding, presets, adapters and the fused path."""
