"""Functions that choose each element from one of two tensors."""

from minidl.ops import arithmetic
from minidl.tensor import Operand, Tensor, as_tensors


def where(condition: Operand, a: Operand, b: Operand) -> Tensor:
    """`a` where `condition` holds, and `b` elsewhere. All three broadcast."""
    a, b = as_tensors(a, b, device=condition.device if isinstance(condition, Tensor) else None)
    return a.where(condition, b)


def maximum(a: Operand, b: Operand) -> Tensor:
    """The larger of each pair of elements. NaN propagates, and a tie splits the gradient."""
    a, b = as_tensors(a, b)
    return a.apply(arithmetic.Maximum(), b)


def minimum(a: Operand, b: Operand) -> Tensor:
    """The smaller of each pair of elements. NaN propagates, and a tie splits the gradient."""
    a, b = as_tensors(a, b)
    return a.apply(arithmetic.Minimum(), b)
