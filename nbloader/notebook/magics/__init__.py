"""The magics, a file each. `extension.MAGICS` lists them."""
