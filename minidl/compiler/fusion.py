"""Fusion: rules that rewrite a call together with the call that makes its input.

Each rule is handed such a pair, where nothing else uses the value between them. It returns the
calls that take their place, or None. The first rules work on ops, before the backward pass is
traced, so the gradients follow by themselves. The last ones work on kernel calls.
"""

import functools
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from minidl.backend.program import Call, Variable
from minidl.core import Tensor, per_channel, sliding
from minidl.core.ops.arithmetic import Linear
from minidl.core.ops.convolution import Conv, ConvTranspose
from minidl.core.ops.elementwise import ReLU, RunKernel
from minidl.core.ops.movement import Index, Transpose
from minidl.core.ops.normalization import FixedBatchNorm
from minidl.core.ops.pooling import AdaptiveAvgPool, AvgPool, MaxPool, Upsample

SMALL_IMAGE = 1 << 16  # elements
Rule: TypeAlias = Callable[[Call, Call], list[Call] | None]


def rewrite(calls: Sequence[Call], needed: Collection[Variable], rule: Rule) -> list[Call]:
    """One pass: apply `rule` wherever it fits."""
    uses = Counter([*needed, *(x for call in calls for x in call.inputs)])
    done: list[Call] = []
    for call in calls:
        x = call.operands[0]
        maker = next((other for other in reversed(done) if other.outputs[0] is x), None)
        is_free = uses[x] == 1 and not any(uses[y] for y in call.outputs[1:])
        is_view = maker and isinstance(maker.kernel, Transpose)  # it can stay, and cost nothing
        fused = rule(maker, call) if maker and (is_free or is_view) else None
        # The first call's auxiliary results will come later, so nothing may have read them yet.
        if maker and fused and set(maker.outputs).isdisjoint(x for c in done for x in c.inputs):
            done = [other for other in done if other is not maker or not is_free] + fused
        else:
            done.append(call)
    return done


# Rules on ops. A call's kernel is an Op here, or a function of Tensors.


def fold_batch_norm(first: Call, second: Call) -> list[Call] | None:
    """With fixed statistics BatchNorm scales and shifts, which the layer's weights can do."""
    if not _are(first, second, Conv | Linear, FixedBatchNorm) or second.outputs[0].requires_grad:
        return None  # backward would need the weights as they were

    def folded_batch_norm(x: Tensor, weight: Tensor, *others: Tensor) -> Tensor:
        *bias, gain, shift, mean, variance = others
        _, scale = RunKernel("norm_scale", second.kernel.eps)(variance, gain)
        folded = RunKernel("fold_batch_norm")(weight, mean, scale, shift, *bias)
        return x.apply(first.kernel, *folded)

    return [Call(folded_batch_norm, [*first.operands, *second.operands[1:]], second.outputs)]


def pool_before_relu(first: Call, second: Call) -> list[Call] | None:
    """ReLU keeps the order of its inputs, so it can wait until pooling has left fewer of them."""
    if not _are(first, second, ReLU, MaxPool):
        return None
    y, argmax = second.outputs
    maxima = replace(y, name="")
    return [Call(second.kernel, first.operands, [maxima, argmax]), Call(ReLU(), [maxima], [y])]


def fold_upsampling(first: Call, second: Call) -> list[Call] | None:
    """After upsampling, several of a kernel's offsets read copies of one pixel. Add their weights.

    What is left is a transposed convolution of the small image: at a factor of 2, a kernel of
    3 x 3 for each of 4 outputs becomes one of 4 x 4, which takes 16 products in place of 36.
    """
    if not _are(first, second, Upsample, Conv) or second.kernel.groups > 1:
        return None
    if first.outputs[0].shape[0] == 1 and first.outputs[0].size < SMALL_IMAGE:
        return None  # merging the weights would take longer than the whole convolution
    tiles, window = first.kernel.window, second.kernel.window
    pairs = zip(window.kernel_size, window.padding, strict=True)
    padding = tuple((k - 1 - before, k - 1 - after) for k, (before, after) in pairs)
    if max(*window.stride, *window.dilation) > 1 or min(map(min, padding)) < 0:
        return None
    # Offset i of the old kernel lies on `factor` copies, which are neighbours in the new kernel.
    matrices = [
        np.sum([np.eye(k, k + factor - 1, copy) for copy in range(factor)], axis=0)[::-1]
        for k, factor in zip(window.kernel_size, tiles.stride, strict=True)
    ]
    size = tuple(matrix.shape[1] for matrix in matrices)
    wide = replace(tiles, input_size=window.output_size, kernel_size=size, padding=padding)

    def upsampling_conv(x: Tensor, weight: Tensor, *bias: Tensor) -> Tensor:
        merged = weight.swapaxes(0, 1).flatten(2) @ functools.reduce(np.kron, matrices)
        y = x.apply(ConvTranspose(wide, 1), merged.reshape(*merged.shape[:2], *size))
        return y + per_channel(bias[0], y) if bias else y

    return [Call(upsampling_conv, [*first.operands, *second.operands[1:]], second.outputs)]


def index_before_transpose(first: Call, second: Call) -> list[Call] | None:
    """In `q, k, v = qkv.transpose(2, 0, 3, 1, 4)`, indexing first leaves the batch in front."""
    if not _are(first, second, Transpose, Index) or list(map(type, second.kernel.key)) != [int]:
        return None
    (axis, *others), (x,), (y,) = first.kernel.axes, first.operands, second.outputs
    part = replace(y, shape=x.shape[:axis] + x.shape[axis + 1 :], name="")
    index = Call(Index((*[slice(None)] * axis, *second.kernel.key)), [x], [part])
    return [index, Call(Transpose(tuple(i - (i > axis) for i in others)), [part], [y])]


def _are(first: Call, second: Call, *kinds: object) -> bool:
    """Whether the calls are ops of those kinds on float32 or float64, and alike on the tape."""
    middle, y = first.outputs[0], second.outputs[0]
    are_alike = middle.requires_grad == y.requires_grad and middle.dtype.char in "fd"
    return are_alike and all(map(isinstance, (first.kernel, second.kernel), kinds))  # type: ignore[arg-type]


def pool_tiles(call: Call) -> Call:
    """Adaptive windows that tile the image are ordinary ones."""
    sizes = list(zip(call.operands[0].shape[2:], call.outputs[0].shape[2:], strict=False))
    if not isinstance(call.kernel, AdaptiveAvgPool) or any(old % new for old, new in sizes):
        return call
    tile = [old // new for old, new in sizes]
    return replace(call, kernel=AvgPool(sliding("pool", call.operands[0].shape[2:], tile, tile)))


ON_OPS = fold_batch_norm, pool_before_relu, fold_upsampling, index_before_transpose


# Rules on kernel calls


def fuse_relu(first: Call, second: Call) -> list[Call] | None:
    """A kernel can apply a ReLU as it stores its result."""
    can = first.kernel in ("conv", "linear", "max_pool", "add", "batch_norm")
    if not can or second.kernel != "relu" or len(first.outputs[0].shape) < 2:
        return None
    return [replace(first, outputs=[*second.outputs, *first.outputs[1:]], relu=True)]


def fuse_transpose(first: Call, second: Call) -> list[Call] | None:
    """A dense weight's gradient, `grad.T @ x`, can read `grad` as it lies."""
    is_transposed = isinstance(first.kernel, Transpose) and first.kernel.axes == (1, 0)
    if not is_transposed or second.kernel != "matmul" or len(second.outputs[0].shape) > 2:
        return None
    return [Call("linear_weight_grad", [second.operands[1], *first.operands], second.outputs)]


ON_KERNELS = fuse_relu, fuse_transpose
