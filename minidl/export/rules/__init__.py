"""One rule per op. `rule(graph, step, op, *inputs)` adds nodes and returns the result's name.

Inputs arrive as float32 or int64, and the result is cast to the op's own dtype afterwards.
"""

import dataclasses
from collections.abc import Callable, Sequence

from minidl.export.graph import Graph
from minidl.export.rules import arithmetic, movement, resizing, windows
from minidl.export.steps import Step
from minidl.ops.elementwise import Dropout

RULES: dict[type, Callable[..., str]] = (
    arithmetic.RULES | movement.RULES | resizing.RULES | windows.RULES
)


def translate(graph: Graph, step: Step, inputs: Sequence[str]) -> str:
    """Add the nodes of one op."""
    op = step.value.op
    if isinstance(op, Dropout):
        step.refuse("it changes at random. Pass training=self.training to F.dropout")
    if type(op) not in RULES:  # by the exact class, since a subclass may compute anything
        step.refuse("this op has no ONNX rule. Write it with minidl's Tensor operations")
    if dataclasses.is_dataclass(op) and type(op) not in movement.FOLLOW_THE_BATCH:
        step.fixed(lambda value: value.op)
    return RULES[type(op)](graph, step, op, *inputs)
