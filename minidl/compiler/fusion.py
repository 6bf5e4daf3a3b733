"""Fusion: passes that rewrite a call together with the call that makes its input.

Each rule is handed such a pair, where nothing else uses the value between them. It returns the
calls that take their place, or None.
"""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from minidl.backend.program import Call, Variable
from minidl.core.window import Window

Rule: TypeAlias = Callable[[Call, Call], list[Call] | None]


def fold_batch_norm(first: Call, second: Call) -> list[Call] | None:
    """With fixed statistics BatchNorm scales and shifts, which the layer's weights can do."""
    if first.kernel not in ("conv", "linear") or second.kernel != "batch_norm":
        return None
    x, weight, *bias = first.inputs
    folded = [Variable(weight.shape, False), Variable(weight.shape[:1], False)]
    return [
        Call("fold_batch_norm", [weight, *second.inputs[1:], *bias], folded),
        replace(first, inputs=[x, *folded], outputs=second.outputs),
    ]


def pool_before_relu(first: Call, second: Call) -> list[Call] | None:
    """ReLU keeps the order of its inputs, so it can wait until pooling has left fewer of them."""
    if (first.kernel, second.kernel) != ("relu", "max_pool"):
        return None
    y, argmax = second.outputs
    maxima = Variable(y.shape, True)
    return [
        replace(second, inputs=first.inputs, outputs=[maxima, argmax]),
        Call("relu", [maxima], [y]),
    ]


def pool_before_bias(first: Call, second: Call) -> list[Call] | None:
    """So can a convolution's bias."""
    if (first.kernel, len(first.inputs), second.kernel) != ("conv", 3, "max_pool"):
        return None
    *inputs, bias = first.inputs
    return [replace(first, inputs=inputs), replace(second, inputs=[*second.inputs, bias])]


def fold_upsampling(first: Call, second: Call) -> list[Call] | None:
    """After upsampling, several of a kernel's offsets read copies of one pixel. Add their weights.

    What is left is a transposed convolution of the small image: at a factor of 2, a kernel of
    3 x 3 for each of 4 outputs becomes one of 4 x 4, which takes 16 products in place of 36.
    """
    if (first.kernel, second.kernel) != ("spread", "conv") or second.settings["groups"] > 1:
        return None
    tiles, window = first.settings["window"], second.settings["window"]
    padding = [
        (k - 1 - a, k - 1 - b) for k, (a, b) in zip(window.kernel_size, window.padding, strict=True)
    ]
    if max(*window.stride, *window.dilation) > 1 or min(map(min, padding)) < 0:
        return None
    # Offset j of the new kernel gathers the old offsets i with 0 <= i + j - (k - 1) < factor.
    sums = [
        np.add.outer(range(k), range(k + factor - 1)) - (k - 1)
        for k, factor in zip(window.kernel_size, tiles.stride, strict=True)
    ]
    matrices = [(s >= 0) & (s < factor) for s, factor in zip(sums, tiles.stride, strict=True)]
    size = tuple(matrix.shape[1] for matrix in matrices)
    wide = Window(
        window.output_size, size, tiles.stride, tuple(padding), window.dilation, tiles.output_size
    )

    _, weight, *bias = second.inputs
    merged = Variable((weight.shape[1], weight.shape[0], *size), False)
    y = Variable(second.outputs[0].shape, True) if bias else second.outputs[0]
    mixing = {"matrix": functools.reduce(np.kron, matrices), "shape": merged.shape}
    return [
        Call("mix_offsets", [weight], [merged], mixing),
        Call("conv_input_grad", [first.inputs[0], merged], [y], {"window": wide, "groups": 1}),
        *([Call("add_bias", [y, *bias], second.outputs)] if bias else []),
    ]


def fuse_relu(first: Call, second: Call) -> list[Call] | None:
    """A kernel can apply a ReLU as it stores its result."""
    can = first.kernel in ("conv", "linear", "max_pool", "add", "add_bias", "batch_norm")
    if not can or second.kernel != "relu":
        return None
    outputs = [*second.outputs, *first.outputs[1:]]
    return [replace(first, outputs=outputs, settings=first.settings | {"relu": True})]


def rules(needs_gradients: bool) -> list[Rule]:
    """The passes, in their order. Backward would need the weights as they were before folding."""
    return [
        *([] if needs_gradients else [fold_batch_norm]),
        pool_before_relu,
        pool_before_bias,
        fold_upsampling,
        fuse_relu,
    ]


def rewrite(calls: Sequence[Call], outputs: Sequence[Variable], rule: Rule) -> list[Call]:
    """One pass: apply `rule` wherever it fits."""
    uses = Counter([*outputs, *(x for call in calls for x in call.inputs)])
    done: list[Call] = []
    for call in calls:
        x = call.inputs[0]
        maker = next((other for other in reversed(done) if other.outputs[0] is x), None)
        if maker and uses[x] == 1 and (fused := rule(maker, call)):
            done.remove(maker)
            done += fused
        else:
            done.append(call)
    return done
