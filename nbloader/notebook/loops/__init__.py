"""Reads what a loop needs of its batches. Source is only read: nothing in it is run or rewritten."""
