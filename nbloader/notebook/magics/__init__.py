"""The magics themselves. `extension.MAGICS` lists them."""
