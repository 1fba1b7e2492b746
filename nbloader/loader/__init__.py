"""The dataset, the order, the workers and the Loader."""
