"""The `Loader` and its dataset. `loader.py` has the whole flow, and names the file of each stage."""
