"""Limits the size of a step."""

import math
from collections.abc import Iterable

from minidl.core import Tensor, dtypes, no_grad
from minidl.core.functions import stack, zeros


def clip_grad_norm(
    parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0
) -> Tensor:
    """Scale the gradients in place, so that their joint norm is at most `max_norm`.

    The norm is `sum(abs(grad) ** norm_type) ** (1 / norm_type)`. Returns it as it was before
    clipping, as a Tensor of shape `()`. Pascanu et al. (2013) introduced the method.
    """
    if not (max_norm >= 0 and norm_type > 0):
        raise ValueError(
            f"clip_grad_norm: needs max_norm >= 0 and norm_type > 0, got {max_norm} and {norm_type}"
        )
    parameters = [parameters] if isinstance(parameters, Tensor) else parameters
    grads = [p.grad for p in dict.fromkeys(parameters) if p.grad is not None and p.size]
    if not grads:
        return zeros(())
    with no_grad():
        norm = largest = stack([abs(grad).max() for grad in grads]).max().astype("float64")
        if norm_type != math.inf:
            # Counted in units of the largest element, no power can overflow or vanish.
            unit = largest.where((largest > 0) & (largest < math.inf), 1)
            powers = stack([((abs(grad) / unit) ** norm_type).sum() for grad in grads])
            norm = unit * powers.sum() ** (1 / norm_type)
        scale = (max_norm / (norm + 1e-6)).clip(max=1)
        for grad in grads:
            grad *= scale
        return norm.astype(dtypes.common([grad.dtype for grad in grads], [], force_float=True))
