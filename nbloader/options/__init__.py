"""The options of a loader: their declaration, their kinds of value, and their form as flags and code."""
