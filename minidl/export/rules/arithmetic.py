"""Rules for arithmetic, activations, losses, reductions and normalisation."""

from collections.abc import Callable
from typing import Any, cast

from minidl.backend.symbols import Symbol, operation
from minidl.core import Op
from minidl.core.formulas import Math
from minidl.core.ops import activations, arithmetic, elementwise, losses, reduction
from minidl.core.ops.normalization import BatchNorm, FixedBatchNorm, GroupNorm
from minidl.export.alignment import Aligned, length_of
from minidl.export.graph import Graph

_COMPARISONS = {"equal", "less", "less_equal", "greater", "greater_equal"}
_BITWISE = {"bitwise_and": "And", "bitwise_or": "Or", "invert": "Not"}
_SAME_NAME = "Abs", "Exp", "Log", "Sqrt", "Sin", "Cos", "Tanh", "Erf", "Sigmoid"  # here and in ONNX


def native(kind: str, **attributes: Any) -> Callable[..., str]:
    """The rule for an op that ONNX has as it is."""
    return lambda graph, aligned, op, *inputs: graph.node(kind, *inputs, **attributes)


def unchanged(graph: Graph, aligned: Aligned, op: Op, x: str) -> str:
    return x


def remainder(graph: Graph, aligned: Aligned, op: Op, a: str, b: str) -> str:
    if not graph.is_float(a):
        return graph.node("Mod", a, b)
    # For floats, ONNX has only the remainder with the sign of `a`. Ours has the sign of `b`.
    rest = graph.node("Mod", a, b, fmod=1)
    signs = graph.node("Mul", rest, graph.node("Sign", b))
    is_opposite = graph.node("Less", signs, graph.constant(0, like=a))
    return graph.node("Where", is_opposite, graph.node("Add", rest, b), rest)


def floor_divide(graph: Graph, aligned: Aligned, op: Op, a: str, b: str) -> str:
    multiple = graph.node("Sub", a, remainder(graph, aligned, op, a, b))
    quotient = graph.node("Div", multiple, b)
    return graph.node("Round", quotient) if graph.is_float(a) else quotient


def fixed_power(graph: Graph, aligned: Aligned, op: elementwise.FixedPower, x: str) -> str:
    return graph.node("Pow", x, graph.constant(op.exponent, like=x))


def log1p(graph: Graph, aligned: Aligned, op: Op, x: str) -> str:
    """`1 + x` is rounded. For a small `x`, scaling by `x / ((1 + x) - 1)` makes up for that."""
    one = graph.constant(1, like=x)
    total = graph.node("Add", x, one)
    ratio = graph.node("Div", x, graph.node("Sub", total, one))
    ratio = graph.node("Where", graph.node("Less", x, one), ratio, one)
    logarithm = graph.node("Mul", graph.node("Log", total), ratio)
    return graph.node("Where", graph.node("Equal", total, one), x, logarithm)


def staircase(graph: Graph, aligned: Aligned, op: elementwise.Staircase, x: str) -> str:
    return graph.node("Round" if op.function == "rint" else op.function.title(), x)


def where(graph: Graph, aligned: Aligned, op: Op, a: str, b: str, condition: str) -> str:
    return graph.node("Where", graph.cast(condition, bool), a, b)


def logic(graph: Graph, aligned: Aligned, op: arithmetic.Logic, *operands: str) -> str:
    if op.function == "not_equal":
        return graph.node("Not", graph.node("Equal", *operands))
    if op.function in _COMPARISONS:
        return graph.node(op.function.title().replace("_", "Or"), *operands)  # as in LessOrEqual
    if op.function not in _BITWISE:
        aligned.refuse(f"{op.function} has no ONNX rule")
    if aligned.value.dtype == bool:
        return graph.node(_BITWISE[op.function], *(graph.cast(x, bool) for x in operands))
    return graph.node("Bitwise" + _BITWISE[op.function], *operands)


def relu(graph: Graph, aligned: Aligned, op: Op, x: str) -> str:
    if graph.is_float(x):
        return graph.node("Relu", x)
    return graph.node("Max", x, graph.constant(0, like=x))


def activation(graph: Graph, aligned: Aligned, op: activations.Activation, x: str) -> str:
    """For an activation that ONNX lacks: the nodes of its formula."""

    def emit(kind: str, *operands: str | float) -> str:
        names = [a if isinstance(a, str) else graph.constant(a, like=x) for a in operands]
        return log1p(graph, aligned, op, *names) if kind == "Log1p" else graph.node(kind, *names)

    functions = Math(*map(operation, ["Exp", "Log1p", "Erf", "Sigmoid", "Where"]))
    return cast(str, op.value(functions, Symbol(x, emit)).value)


def arg_extreme(graph: Graph, aligned: Aligned, op: reduction.ArgExtreme, x: str) -> str:
    return graph.node("Arg" + op.kind.title(), x, axis=op.axis, keepdims=0)


def cumprod(graph: Graph, aligned: Aligned, op: reduction.CumProd, x: str) -> str:
    """ONNX has none. Multiply by a copy moved on by 1, then by 2, by 4 and so on."""
    reach, length = 1, aligned.fixed(length_of(op.axis))
    axes = graph.integers([op.axis])
    while reach < length:
        head = graph.node("Slice", x, graph.integers([0]), graph.integers([-reach]), axes)
        widths = [(reach if axis == op.axis else 0, 0) for axis in range(aligned.rank)]
        x = graph.node("Mul", x, graph.pad(head, widths, 1))
        reach *= 2
    return x


def cross_entropy(graph: Graph, aligned: Aligned, op: Op, logits: str, targets: str) -> str:
    zero = graph.constant(0, like=logits)
    terms = graph.node("Mul", targets, graph.node("LogSoftmax", logits, axis=1))
    terms = graph.node("Where", graph.node("Equal", targets, zero), zero, terms)
    return graph.node("Neg", graph.reduce("Sum", terms, [1]))


def binary_cross_entropy(
    graph: Graph, aligned: Aligned, op: losses.BinaryCrossEntropy, p: str, target: str
) -> str:
    one, lowest = graph.constant(1, like=p), graph.constant(op.LOWEST_LOG, like=p)
    logs = graph.node("Log", p), log1p(graph, aligned, op, graph.node("Neg", p))
    of_p, of_rest = (graph.node("Max", log, lowest) for log in logs)
    negative = graph.node("Mul", graph.node("Sub", target, one), of_rest)
    return graph.node("Sub", negative, graph.node("Mul", target, of_p))


def one_hot(graph: Graph, aligned: Aligned, op: losses.OneHot, labels: str) -> str:
    column = graph.node("Unsqueeze", labels, graph.integers([1]))
    return graph.node("Equal", column, graph.integers(range(op.classes)))


def fixed_batch_norm(graph: Graph, aligned: Aligned, op: FixedBatchNorm, *inputs: str) -> str:
    return graph.node("BatchNormalization", *inputs, epsilon=float(op.eps))


def batch_norm(graph: Graph, aligned: Aligned, op: BatchNorm, x: str, *affine: str) -> str:
    """Without running statistics, inference too uses those of the batch."""
    axes = [0, *range(2, aligned.rank)]
    mean = graph.reduce("Mean", x, axes, keepdims=True)
    deviation = graph.node("Sub", x, mean)
    variance = graph.reduce("Mean", graph.node("Mul", deviation, deviation), axes)
    moments = graph.node("Squeeze", mean, graph.integers(axes)), variance
    return graph.node("BatchNormalization", x, *affine, *moments, epsilon=float(op.eps))


def group_norm(graph: Graph, aligned: Aligned, op: GroupNorm, x: str, *affine: str) -> str:
    """With each group as one channel, it is ONNX's InstanceNormalization."""
    rows = graph.node("Reshape", x, graph.integers([0, op.groups, -1]))  # 0 keeps a length
    ones, zeros = (graph.constant([number] * op.groups, like=x) for number in (1, 0))
    rows = graph.node("InstanceNormalization", rows, ones, zeros, epsilon=float(op.eps))
    column = graph.integers([-1, *[1] * (aligned.rank - 2)])
    weight, bias = (graph.node("Reshape", vector, column) for vector in affine)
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
    **{getattr(elementwise, name): native(name) for name in _SAME_NAME},
    elementwise.Negate: native("Neg"),
    elementwise.FixedPower: fixed_power,
    elementwise.Log1p: log1p,
    elementwise.Staircase: staircase,
    elementwise.ReLU: relu,
    **dict.fromkeys(activations.Activation.__subclasses__(), activation),
    activations.LeakyReLU: lambda graph, _, op, x: graph.node("LeakyRelu", x, alpha=op.slope),
    activations.ELU: lambda graph, _, op, x: graph.node("Elu", x, alpha=op.alpha),
    activations.HardSigmoid: native("HardSigmoid", alpha=1 / 6),
    activations.HardSwish: native("HardSwish"),
    elementwise.Cast: unchanged,
    elementwise.Move: unchanged,
    elementwise.Bounded: unchanged,  # a file cannot raise our error
    reduction.Sum: lambda graph, _, op, x: graph.reduce("Sum", x, op.axes),
    reduction.Extreme: lambda graph, _, op, x: graph.reduce(op.kind.title(), x, op.axes),
    reduction.ArgExtreme: arg_extreme,
    reduction.CumSum: lambda graph, _, op, x: graph.node("CumSum", x, graph.scalar(op.axis)),
    reduction.CumProd: cumprod,
    reduction.Softmax: lambda graph, _, op, x: graph.node("Softmax", x, axis=op.axis),
    reduction.LogSoftmax: lambda graph, _, op, x: graph.node("LogSoftmax", x, axis=op.axis),
    losses.OneHot: one_hot,
    losses.CrossEntropy: cross_entropy,
    losses.BinaryCrossEntropy: binary_cross_entropy,
    FixedBatchNorm: fixed_batch_norm,
    BatchNorm: batch_norm,
    GroupNorm: group_norm,
}
