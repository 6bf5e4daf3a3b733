"""From ops to kernel calls. An op that is not listed here runs by itself, between the stages."""

from collections.abc import Callable
from typing import TypeAlias

from minidl.backend.program import Call, Variable
from minidl.compiler.tracer import Value
from minidl.compiler.tracing import Node
from minidl.core.ops import (
    activations,
    arithmetic,
    convolution,
    elementwise,
    movement,
    normalization,
    pooling,
    reduction,
)
from minidl.core.window import sliding

Find: TypeAlias = Callable[[Value, bool], Variable]  # a value's variable, per image or not

# By themselves these are only worth a kernel call if their input is in a stage already.
LIGHT = (
    *(arithmetic.Add, elementwise.ReLU, activations.Activation),
    *(movement.Reshape, movement.Concatenate, reduction.Sum),
)


def image_inputs(node: Node) -> int:
    """How many of the node's inputs hold the batch, with weights after them. 0 if it is unknown."""
    op, (x, *others), y = node.function, node.inputs, node.results[0]
    is_float = x.dtype.char in "fd" and all(other.dtype == x.dtype for other in others)
    if not (is_float and len(x.shape) > 1 and len(y.shape) > 1 and 0 not in (*x.shape, *y.shape)):
        return 0
    if type(op) is arithmetic.Add:
        is_bias = others[0].shape == (x.shape[1], *[1] * (len(x.shape) - 2))
        return 2 if others[0].shape == x.shape else int(is_bias)
    if type(op) is movement.Reshape:
        return int(x.shape[0] == y.shape[0])
    if type(op) is movement.Concatenate:
        return len(node.inputs) if op.axis == 1 and all(0 not in x.shape for x in others) else 0
    if type(op) is reduction.Sum:
        return int(len(x.shape) > 2 and op.axes == tuple(range(2, len(x.shape))))
    if type(op) is pooling.AvgPool:
        return int(op.divisor is not None or not op.window.is_padded)  # one divisor for all
    if type(op) is pooling.AdaptiveAvgPool:  # whose windows then tile the image
        return int(all(old % new == 0 for old, new in zip(x.shape, y.shape, strict=True)))
    return int(type(op) in _ALWAYS)  # by the exact class, since a subclass may compute anything


_ALWAYS = {
    *(convolution.Conv, convolution.ConvTranspose, arithmetic.Linear, elementwise.ReLU),
    *(pooling.MaxPool, pooling.Upsample, normalization.BatchNorm, normalization.FixedBatchNorm),
    *(normalization.GroupNorm, *activations.Activation.__subclasses__()),
}


def lower(node: Node, find: Find) -> list[Call]:
    """The calls that compute the results of `node`."""
    count = image_inputs(node)
    inputs = [find(value, index < count) for index, value in enumerate(node.inputs)]
    x, y = inputs[0], find(node.results[0], True)
    match op := node.function:
        case convolution.Conv():
            return [Call("conv", inputs, [y], {"window": op.window, "groups": op.groups})]
        case convolution.ConvTranspose():
            settings = {"window": op.window, "groups": op.groups}
            return [Call("conv_input_grad", inputs, [y], settings)]
        case arithmetic.Linear():
            return [Call("linear", inputs, [y])]
        case elementwise.ReLU():
            return [Call("relu", inputs, [y])]
        case activations.Activation():
            return [Call("activation", inputs, [y], {"formula": op})]
        case movement.Concatenate():
            return [Call("concatenate", inputs, [y])]
        case normalization.GroupNorm():
            return [Call("group_norm", inputs, [y], {"groups": op.groups, "eps": op.eps})]
        case arithmetic.Add():
            return [Call("add" if count == 2 else "add_bias", inputs, [y])]
        case movement.Reshape():
            return [Call("reshape", inputs, [y], {"shape": y.shape})]
        case pooling.MaxPool():
            return [Call("max_pool", inputs, [y, Variable(y.shape, True)], {"window": op.window})]
        case pooling.AvgPool():
            scale = 1 / (op.divisor or op.window.cells)
            return [Call("sum_pool", inputs, [y], {"window": op.window, "scale": scale})]
        case pooling.AdaptiveAvgPool():
            tile = [old // new for old, new in zip(x.shape[2:], y.shape[2:], strict=True)]
            window = sliding("adaptive_avg_pool", x.shape[2:], tile, tile)
            return [Call("sum_pool", inputs, [y], {"window": window, "scale": 1 / window.cells})]
        case pooling.Upsample():
            return [Call("spread", inputs, [y], {"window": op.window})]
        case reduction.Sum():
            window = sliding("sum", x.shape[2:], x.shape[2:])
            sums = Variable((*y.shape, *window.output_size), True)
            return [
                Call("sum_pool", inputs, [sums], {"window": window}),
                Call("reshape", [sums], [y], {"shape": y.shape}),
            ]
        case normalization.FixedBatchNorm():
            return _batch_norm(y, op.eps, *inputs)
        case normalization.BatchNorm():
            moments = [find(value, False) for value in node.results[1:]]
            return [
                Call("channel_moments", [x], moments),
                *_batch_norm(y, op.eps, *inputs, *moments),
            ]
    raise AssertionError(f"{node.name} has no kernel calls")


def _batch_norm(y: Variable, eps: float, *inputs: Variable) -> list[Call]:
    x, weight, bias, mean, variance = inputs
    inverse_std, scale = Variable(mean.shape, False), Variable(mean.shape, False)
    return [
        Call("norm_scale", [variance, weight], [inverse_std, scale], {"eps": eps}),
        Call("batch_norm", [x, mean, scale, bias], [y]),
    ]
