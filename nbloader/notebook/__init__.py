"""Magics, widgets and auto-wrap: the only importer of IPython and ipywidgets."""
