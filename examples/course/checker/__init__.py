"""What `check.py` is made of. None of it needs to be read to do the exercises."""
