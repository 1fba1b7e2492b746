"""Reads what a loop does with its batches. Source is only read: nothing in it is run or rewritten."""
