"""The `cupy` backend: CuPy arrays on an NVIDIA GPU, with CUDA kernels for the hot steps.

`startup.py` says why it cannot run, `arrays.py` makes the textbook kernels work on CuPy, and
`channels.py` and `kernels.py` replace the hot ones with the `.cu` files, which `launch.py` starts.
"""

from minidl.backend.cupy.kernels import CupyBackend

__all__ = ["CupyBackend"]
