"""Turns an encoded image into tensors.

`compiler` compiles a transform to operations, by what `table` knows of each step. The `operations` draw their
parameters and act on a `fused` image, whose `geometry` masks and boxes follow and whose pixels go through
`kernels`. `adapters` calls every other step as it is. `presets` and `evaluation` choose the transform.
"""
