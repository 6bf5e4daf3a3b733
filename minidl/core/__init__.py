"""The whole idea of the framework. It needs only NumPy.

    engine.py      Op, the tape and backpropagation: start here
    tensor.py      Tensor, whose methods apply ops
    ops/           each primitive's forward pass, with its gradient directly below
    window.py      where a sliding kernel falls on an image
    kernels.py     the array code that the ops call, such as im2col

A first reading can skip the other files. They check arguments, convert types, and add NumPy's
functions. The names below are those that the other folders use everywhere.
"""

# ruff: noqa: F401
from minidl.core.backends import backend_for, get_backend, is_device_array, use_backend
from minidl.core.checks import check_devices, owner_of, seed
from minidl.core.dtypes import FLOAT32, DType, unify
from minidl.core.engine import BackwardPass, Node, Op, Record, enable_grad, grad_mode, no_grad
from minidl.core.kernels import Array, Kernels, other_axes, per_channel
from minidl.core.observers import BackwardStep, Observer, side_effect
from minidl.core.resampling import Taps
from minidl.core.shapes import Shape, Sizes, ceil_div, checked_count, is_integer, per_axis
from minidl.core.tensor import Axes, Operand, Tensor, as_float, as_tensor, as_tensors
from minidl.core.torch_hints import with_hints
from minidl.core.window import Axis, Padding, Window, sliding, span
