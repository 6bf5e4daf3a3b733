"""Solution 8: softmax with cross-entropy, as an Op."""

import numpy as np

import minidl
from minidl import Tensor
from minidl.backend import Array


class CrossEntropy(minidl.Op):
    def forward(self, logits: Array, one_hot: Array) -> Array:
        """The mean loss of the rows. Both inputs are `(N, classes)`, and logits may be large."""
        shifted = logits - logits.max(axis=1, keepdims=True)
        log_p = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
        return -(one_hot * log_p).sum() / len(logits)

    def backward(self, grad: Tensor, logits: Tensor, one_hot: Tensor) -> tuple[Tensor, None]:
        """The gradient for `logits`, and None for the labels. `grad` is a single number."""
        powers = (logits - logits.max(axis=1, keepdims=True)).exp()
        p = powers / powers.sum(axis=1, keepdims=True)
        return grad * (p - one_hot) / len(logits), None
