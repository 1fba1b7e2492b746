"""The gallery shows a data set's images page by page, and saves marks to drop or relabel them."""
