"""One rule per op. `rule(graph, step, op, *inputs)` adds nodes and returns the result's name.

Inputs arrive as float32 or int64, and the result is cast to the op's own dtype afterwards.
"""

import dataclasses
from collections.abc import Callable, Sequence

from minidl.core.ops.elementwise import Dropout
from minidl.export.graph import Graph
from minidl.export.rules import activations, arithmetic, lookup, movement, resizing, windows
from minidl.export.steps import Step

RULES: dict[type, Callable[..., str]] = (
    activations.RULES
    | arithmetic.RULES
    | lookup.RULES
    | movement.RULES
    | resizing.RULES
    | windows.RULES
)
# Their rules read all the traces, and write what changes between them as formulas.
_FOLLOW_FREE_AXES = movement.FOLLOW_FREE_AXES | lookup.FOLLOW_FREE_AXES | resizing.FOLLOW_FREE_AXES


def translate(graph: Graph, step: Step, inputs: Sequence[str]) -> str:
    """Add the nodes of one op."""
    op = step.value.op
    if isinstance(op, Dropout):
        step.refuse("it changes at random. Pass training=self.training to F.dropout")
    if type(op) not in RULES:  # by the exact class, since a subclass may compute anything
        step.refuse("this op has no ONNX rule. Write it with minidl's Tensor operations")
    rule = RULES[type(op)]
    if dataclasses.is_dataclass(op) and type(op) not in _FOLLOW_FREE_AXES:
        if step.has_free_size and step.varies(lambda value: value.op):
            # A convolution's op holds the image's size, but its node is the same for every size.
            step.fixed(lambda value: graph.trial(lambda new: rule(new, step, value.op, *inputs)))
        else:
            step.fixed(lambda value: value.op)
    return rule(graph, step, op, *inputs)
