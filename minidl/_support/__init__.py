"""Small helpers that are not about deep learning. None of them is public."""
