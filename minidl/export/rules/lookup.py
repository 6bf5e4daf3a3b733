"""Rules for the ops that work along one axis: picking, sorting, and running totals."""

from collections.abc import Callable

from minidl.core.ops import elementwise, movement, reduction
from minidl.export.graph import Graph
from minidl.export.rules.arithmetic import unchanged
from minidl.export.steps import Step, length_of


def take(graph: Graph, step: Step, op: movement.Take, x: str, indices: str) -> str:
    others = [axis for axis in range(step.rank) if axis != op.axis]
    if all(set(step.inputs[1].lengths_of(axis)) == {1} for axis in others):  # as in an embedding
        flat = graph.node("Reshape", indices, graph.integers([-1]))
        return graph.node("Gather", x, flat, axis=op.axis)
    indices = graph.node("Expand", indices, graph.integers(step.shape()))
    return graph.node("GatherElements", x, indices, axis=op.axis)


def put(graph: Graph, step: Step, op: movement.Put, values: str, indices: str) -> str:
    zeros = graph.node("Expand", graph.constant(0, like=values), graph.integers(step.shape()))
    indices = graph.node("Expand", indices, graph.node("Shape", values))
    return graph.node("ScatterElements", zeros, indices, values, axis=op.axis, reduction="add")


def argsort(graph: Graph, step: Step, op: movement.ArgSort, x: str) -> str:
    length = graph.node("Shape", x, start=op.axis, end=op.axis + 1)
    return graph.node("TopK", x, length, axis=op.axis, largest=0)


def cumsum(graph: Graph, step: Step, op: reduction.CumSum, x: str) -> str:
    return graph.node("CumSum", x, graph.scalar(op.axis))


def cumprod(graph: Graph, step: Step, op: reduction.CumProd, x: str) -> str:
    """ONNX has none. Multiply by a copy moved on by 1, then by 2, by 4 and so on."""
    reach, length = 1, step.fixed(length_of(op.axis))
    axes, one = graph.integers([op.axis]), graph.constant(1, like=x)
    while reach < length:
        head = graph.node("Slice", x, graph.integers([0]), graph.integers([-reach]), axes)
        x = graph.node("Mul", x, graph.node("Pad", head, graph.integers([reach, 0]), one, axes))
        reach *= 2
    return x


RULES: dict[type, Callable[..., str]] = {
    elementwise.Bounded: unchanged,  # a file cannot raise our error
    movement.Take: take,
    movement.Put: put,
    movement.ArgSort: argsort,
    reduction.CumSum: cumsum,
    reduction.CumProd: cumprod,
}
FOLLOW_FREE_AXES = {elementwise.Bounded, movement.Put}
