"""What the `numpy` and `numba` backends have in common: threads, memory and schedules."""
