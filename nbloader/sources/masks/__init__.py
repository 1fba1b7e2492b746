"""Mask files: which one belongs to each image, and how its pixels become class indices."""
