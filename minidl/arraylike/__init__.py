"""What makes a Tensor behave like a NumPy array. None of it is needed to follow the gradients."""
