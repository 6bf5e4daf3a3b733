"""Functions that make tensors, join them and choose among them. `minidl` itself exports them."""

from minidl.functions.creation import arange, from_dlpack, full, ones, rand, randn, tensor, zeros
from minidl.functions.joining import concatenate, pad, stack
from minidl.functions.selecting import maximum, minimum, where
