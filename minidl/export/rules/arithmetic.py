"""Rules for arithmetic, losses, reductions and normalisation."""

from collections.abc import Callable
from typing import Any

from minidl.core.engine import Op
from minidl.core.ops import arithmetic, elementwise, losses, normalization, reduction
from minidl.export.graph import Graph
from minidl.export.steps import Step

_COMPARISONS = {
    "equal": "Equal",
    "less": "Less",
    "less_equal": "LessOrEqual",
    "greater": "Greater",
    "greater_equal": "GreaterOrEqual",
}
_BITWISE = {"bitwise_and": "And", "bitwise_or": "Or", "invert": "Not"}


def native(kind: str, **attributes: Any) -> Callable[..., str]:
    """The rule for an op that ONNX has as it is."""
    return lambda graph, step, op, *inputs: graph.node(kind, *inputs, **attributes)


def unchanged(graph: Graph, step: Step, op: Op, x: str) -> str:
    return x


def remainder(graph: Graph, step: Step, op: Op, a: str, b: str) -> str:
    if not graph.is_float(a):
        return graph.node("Mod", a, b)
    # For floats, ONNX has only the remainder with the sign of `a`. Ours has the sign of `b`.
    rest = graph.node("Mod", a, b, fmod=1)
    signs = graph.node("Mul", rest, graph.node("Sign", b))
    is_opposite = graph.node("Less", signs, graph.constant(0, like=a))
    return graph.node("Where", is_opposite, graph.node("Add", rest, b), rest)


def floor_divide(graph: Graph, step: Step, op: Op, a: str, b: str) -> str:
    multiple = graph.node("Sub", a, remainder(graph, step, op, a, b))
    quotient = graph.node("Div", multiple, b)
    return graph.node("Round", quotient) if graph.is_float(a) else quotient


def fixed_power(graph: Graph, step: Step, op: elementwise.FixedPower, x: str) -> str:
    return graph.node("Pow", x, graph.constant(op.exponent, like=x))


def log1p(graph: Graph, step: Step, op: Op, x: str) -> str:
    """`1 + x` is rounded. For a small `x`, scaling by `x / ((1 + x) - 1)` makes up for that."""
    one = graph.constant(1, like=x)
    total = graph.node("Add", x, one)
    ratio = graph.node("Div", x, graph.node("Sub", total, one))
    ratio = graph.node("Where", graph.node("Less", x, one), ratio, one)
    logarithm = graph.node("Mul", graph.node("Log", total), ratio)
    return graph.node("Where", graph.node("Equal", total, one), x, logarithm)


def staircase(graph: Graph, step: Step, op: elementwise.Staircase, x: str) -> str:
    return graph.node("Round" if op.function == "rint" else op.function.title(), x)


def where(graph: Graph, step: Step, op: Op, a: str, b: str, condition: str) -> str:
    return graph.node("Where", graph.cast(condition, bool), a, b)


def logic(graph: Graph, step: Step, op: arithmetic.Logic, *operands: str) -> str:
    if op.function == "not_equal":
        return graph.node("Not", graph.node("Equal", *operands))
    if op.function in _COMPARISONS:
        return graph.node(_COMPARISONS[op.function], *operands)
    if op.function not in _BITWISE:
        step.refuse(f"{op.function} has no ONNX rule")
    if step.value.dtype == bool:
        return graph.node(_BITWISE[op.function], *(graph.cast(x, bool) for x in operands))
    return graph.node("Bitwise" + _BITWISE[op.function], *operands)


def relu(graph: Graph, step: Step, op: Op, x: str) -> str:
    if graph.is_float(x):
        return graph.node("Relu", x)
    return graph.node("Max", x, graph.constant(0, like=x))


def total(graph: Graph, step: Step, op: reduction.Sum, x: str) -> str:
    return graph.reduce("Sum", x, op.axes)


def extreme(graph: Graph, step: Step, op: reduction.Extreme, x: str) -> str:
    return graph.reduce(op.kind.title(), x, op.axes)


def arg_extreme(graph: Graph, step: Step, op: reduction.ArgExtreme, x: str) -> str:
    return graph.node("Arg" + op.kind.title(), x, axis=op.axis, keepdims=0)


def softmax(graph: Graph, step: Step, op: reduction.Softmax | reduction.LogSoftmax, x: str) -> str:
    return graph.node(type(op).__name__, x, axis=op.axis)


def cross_entropy(graph: Graph, step: Step, op: Op, logits: str, targets: str) -> str:
    zero = graph.constant(0, like=logits)
    terms = graph.node("Mul", targets, graph.node("LogSoftmax", logits, axis=1))
    terms = graph.node("Where", graph.node("Equal", targets, zero), zero, terms)
    return graph.node("Neg", graph.reduce("Sum", terms, [1]))


def binary_cross_entropy(
    graph: Graph, step: Step, op: losses.BinaryCrossEntropy, p: str, target: str
) -> str:
    one, lowest = graph.constant(1, like=p), graph.constant(op.LOWEST_LOG, like=p)
    logs = graph.node("Log", p), log1p(graph, step, op, graph.node("Neg", p))
    of_p, of_rest = (graph.node("Max", log, lowest) for log in logs)
    negative = graph.node("Mul", graph.node("Sub", target, one), of_rest)
    return graph.node("Sub", negative, graph.node("Mul", target, of_p))


def one_hot(graph: Graph, step: Step, op: losses.OneHot, labels: str) -> str:
    column = graph.node("Unsqueeze", labels, graph.integers([1]))
    return graph.node("Equal", column, graph.integers(range(op.classes)))


def fixed_batch_norm(
    graph: Graph, step: Step, op: normalization.FixedBatchNorm, *inputs: str
) -> str:
    return graph.node("BatchNormalization", *inputs, epsilon=float(op.eps))


def batch_norm(
    graph: Graph, step: Step, op: normalization.BatchNorm, x: str, weight: str, bias: str
) -> str:
    """Without running statistics, inference too uses those of the batch."""
    axes = [0, *range(2, step.rank)]
    mean = graph.reduce("Mean", x, axes, keepdims=True)
    deviation = graph.node("Sub", x, mean)
    variance = graph.reduce("Mean", graph.node("Mul", deviation, deviation), axes)
    moments = graph.node("Squeeze", mean, graph.integers(axes)), variance
    return graph.node("BatchNormalization", x, weight, bias, *moments, epsilon=float(op.eps))


def group_norm(
    graph: Graph, step: Step, op: normalization.GroupNorm, x: str, weight: str, bias: str
) -> str:
    """With each group as one channel, it is ONNX's InstanceNormalization."""
    rows = graph.node("Reshape", x, graph.integers([0, op.groups, -1]))  # 0 keeps a length
    ones, zeros = (graph.constant([number] * op.groups, like=x) for number in (1, 0))
    rows = graph.node("InstanceNormalization", rows, ones, zeros, epsilon=float(op.eps))
    column = graph.integers([-1, *[1] * (step.rank - 2)])
    weight, bias = (graph.node("Reshape", vector, column) for vector in (weight, bias))
    normal = graph.node("Reshape", rows, graph.node("Shape", x))
    return graph.node("Add", graph.node("Mul", normal, weight), bias)


RULES: dict[type, Callable[..., str]] = {
    arithmetic.Add: native("Add"),
    arithmetic.Subtract: native("Sub"),
    arithmetic.Multiply: native("Mul"),
    arithmetic.Divide: native("Div"),
    arithmetic.FloorDivide: floor_divide,
    arithmetic.Remainder: remainder,
    arithmetic.Power: native("Pow"),
    arithmetic.Maximum: native("Max"),
    arithmetic.Minimum: native("Min"),
    arithmetic.Where: where,
    arithmetic.Logic: logic,
    arithmetic.MatMul: native("MatMul"),
    arithmetic.Linear: native("Gemm", transB=1),
    elementwise.Negate: native("Neg"),
    elementwise.Abs: native("Abs"),
    elementwise.FixedPower: fixed_power,
    elementwise.Exp: native("Exp"),
    elementwise.Log: native("Log"),
    elementwise.Sqrt: native("Sqrt"),
    elementwise.Sin: native("Sin"),
    elementwise.Cos: native("Cos"),
    elementwise.Tanh: native("Tanh"),
    elementwise.Erf: native("Erf"),
    elementwise.Sigmoid: native("Sigmoid"),
    elementwise.Log1p: log1p,
    elementwise.Staircase: staircase,
    losses.BinaryCrossEntropy: binary_cross_entropy,
    normalization.GroupNorm: group_norm,
    elementwise.ReLU: relu,
    elementwise.Cast: unchanged,
    elementwise.Move: unchanged,
    reduction.Sum: total,
    reduction.Extreme: extreme,
    reduction.ArgExtreme: arg_extreme,
    reduction.Softmax: softmax,
    reduction.LogSoftmax: softmax,
    losses.OneHot: one_hot,
    losses.CrossEntropy: cross_entropy,
    normalization.FixedBatchNorm: fixed_batch_norm,
    normalization.BatchNorm: batch_norm,
}
