"""Exercise 8: softmax with cross-entropy, as an Op.

Check it with: python examples/course/check.py cross_entropy
"""

import numpy as np  # noqa: F401 (you will need it)

import minidl
from minidl import Tensor
from minidl.backend import Array


class CrossEntropy(minidl.Op):
    def forward(self, logits: Array, one_hot: Array) -> Array:
        """The mean loss of the rows. Both inputs are `(N, classes)`, and logits may be large."""
        raise NotImplementedError

    def backward(self, grad: Tensor, logits: Tensor, one_hot: Tensor) -> tuple[Tensor, None]:
        """The gradient for `logits`, and None for the labels. `grad` is a single number."""
        raise NotImplementedError
