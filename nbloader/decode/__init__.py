"""Decodes the bytes of images and masks to pixels."""
