"""Cross-entropy. With the softmax inside it, its gradient is simple and exact."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from minidl.core.dtypes import DType
from minidl.core.engine import Op
from minidl.core.kernels import Array
from minidl.core.ops.reduction import LogSoftmax

if TYPE_CHECKING:
    from minidl.core.tensor import Tensor


class CrossEntropy(Op):
    """`-sum(targets * log(softmax(logits)))` along each row: two `(N, classes)` give `(N,)`."""

    def forward(self, logits: Array, targets: Array) -> Array:
        return self.backend.cross_entropy(logits, targets)

    def backward(self, grad: Tensor, logits: Tensor, targets: Tensor) -> Any:
        return (
            lambda: grad.apply(CrossEntropyGrad(), logits, targets),
            lambda: -grad[:, None] * logits.apply(LogSoftmax(1)),
        )


class CrossEntropyGrad(Op):
    """`y * (softmax(logits) * sum(targets) - targets)`. With class weights that sum is not one."""

    def forward(self, y: Array, logits: Array, targets: Array) -> Array:
        return self.backend.cross_entropy_grad(y, logits, targets)

    def backward(self, grad: Tensor, y: Tensor, logits: Tensor, targets: Tensor) -> Any:
        probabilities, total = logits.apply(LogSoftmax(1)).exp(), targets.sum(1, keepdims=True)
        centred = grad - (grad * probabilities).sum(1, keepdims=True)
        return (
            lambda: (grad * (probabilities * total - targets)).sum(1),
            lambda: y[:, None] * total * probabilities * centred,
            lambda: -y[:, None] * centred,
        )


@dataclass(eq=False)
class OneHot(Op):
    """Labels `(N,)` as `(N, classes)`: a one in each label's place, and otherwise zeros."""

    classes: int
    dtype: DType

    def forward(self, labels: Array) -> Array:
        return self.backend.one_hot(labels, self.classes, self.dtype)


class BinaryCrossEntropy(Op):
    """`-(target * log(p) + (1 - target) * log(1 - p))`. As PyTorch's, it stays finite."""

    is_elementwise = True
    LOWEST_LOG, LEAST_DIVISOR = -100, 1e-12

    def forward(self, p: Array, target: Array) -> Array:
        with np.errstate(divide="ignore"):
            logs = self.xp.log(p), self.xp.log1p(-p)
        of_p, of_rest = (log.clip(self.LOWEST_LOG, 0) for log in logs)
        return (target - 1) * of_rest - target * of_p

    def backward(self, grad: Tensor, p: Tensor, target: Tensor) -> Any:
        def log(x: Tensor) -> Tensor:
            return x.where(x > 0, 1).log().where(x > 0, self.LOWEST_LOG).clip(self.LOWEST_LOG)

        return (
            lambda: grad * (p - target) / (p * (1 - p)).clip(self.LEAST_DIVISOR),
            lambda: grad * (log(1 - p) - log(p)),
        )
