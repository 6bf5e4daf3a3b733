"""Instructions for GroupNorm: BatchNorm's kernels, on one image at a time.

With `is_planar`, an image is one row that holds channel after channel, as a user's array does.
"""

from typing import Any

import numpy as np

from minidl.backend.numba.instructions import Assembler, image_size
from minidl.backend.numba.jit import Kernel
from minidl.backend.numba.kernels import channels, elementwise
from minidl.backend.numba.kernels import channels as kernels
from minidl.backend.program import Variable

KERNELS = "group_norm", "group_norm_grad"


def group_norm(
    code: Assembler, y: Variable, x: Variable, weight: Variable, bias: Variable, **settings: Any
) -> None:
    image = _Image(code, x, weight, **settings)
    image.affine(y, image.scale, bias, None, None)


def group_norm_grad(
    code: Assembler,
    x_grad: Variable,
    weight_grad: Variable,
    bias_grad: Variable,
    grad: Variable,
    x: Variable,
    weight: Variable,
    **settings: Any,
) -> None:
    image, grads = _Image(code, x, weight, **settings), [weight_grad, bias_grad]
    operands = weight.size, image.sums(grad), 1, 0, image.mean, image.inverse_std
    image.emit(channels.finish_sums, *operands, results=grads)
    factors = [code.images(weight.size, ()), code.images(weight.size, ())]
    terms = image.inverse_std, image.scale, *grads
    image.emit(kernels.group_grad_factors, *image.sizes, *terms, results=factors)
    image.affine(x_grad, *factors, grad, image.scale)


class _Image:
    """One image of `x`, with its channels' `mean`, `inverse_std` and `scale`."""

    def __init__(
        self,
        code: Assembler,
        x: Variable,
        weight: Variable,
        groups: int,
        eps: float,
        is_planar: bool = False,
    ) -> None:
        self.code, self.x, self.is_planar = code, x, is_planar
        self.channels, self.pixels = weight.size, image_size(x) // weight.size
        self.sizes = self.channels, self.channels // groups, self.pixels
        self.mean, self.inverse_std, self.scale = (code.images(weight.size, ()) for _ in range(3))
        operands = *self.sizes, self.sums(x), np.array([float(eps)])
        self.emit(kernels.group_moments, *operands, results=[self.mean, self.inverse_std])
        self.emit(kernels.multiply, self.channels, weight, self.inverse_std, results=[self.scale])

    def emit(self, kernel: Kernel, *operands: Any, results: list[Variable]) -> None:
        self.code.emit(kernel, *operands, *results, writes=results, images=(1, 1))

    def sums(self, a: Variable) -> Variable:
        """Each channel's sums of `a` and of `a * x`."""
        totals = self.code.images(4 * self.channels, ())  # (2, C) in float64
        self.emit(elementwise.clear, image_size(totals), results=[totals])
        kernel = kernels.plane_sums if self.is_planar else channels.channel_sums
        self.emit(kernel, self.pixels, self.channels, a, self.x, results=[totals])
        return totals

    def affine(self, y: Variable, *terms: Variable | None) -> None:
        kernel = kernels.plane_affine if self.is_planar else channels.affine
        self.emit(kernel, self.pixels, self.channels, self.x, self.mean, *terms, 0, results=[y])
