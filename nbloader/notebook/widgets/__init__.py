"""The widgets, and the parts that they share. Core ipywidgets only."""
