"""Finds which samples exist, with their keys, labels and splits. finding.py has the flow."""
