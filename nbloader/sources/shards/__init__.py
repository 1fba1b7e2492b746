"""The stored format of a written data set, as docs/transforming.md gives it. Version 1 must stay readable."""
