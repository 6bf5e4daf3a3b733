"""Cross-entropy with the softmax inside it, which keeps its gradient simple and exact."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from minidl.backend import Array
from minidl.dtypes import DType
from minidl.ops.reduction import LogSoftmax
from minidl.tape import Op

if TYPE_CHECKING:
    from minidl.tensor import Tensor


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
        return (labels[:, None] == self.xp.arange(self.classes)).astype(self.dtype)
