"""Errors that answer PyTorch's spellings with ours. Nothing else in the package depends on them.

`table.py` has the spellings, and `errors.py` puts an error in the place of each.
"""
