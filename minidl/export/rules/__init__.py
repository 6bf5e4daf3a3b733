"""One rule per op. `rule(graph, aligned, op, *inputs)` adds nodes and returns the result's name.

Inputs arrive as float32 or int64, and the result is cast to the op's own dtype afterwards.
"""

import dataclasses
from collections.abc import Sequence

from minidl.core.ops.elementwise import Bounded, Dropout
from minidl.core.ops.movement import BroadcastTo, Index, Put, Reshape
from minidl.core.ops.pooling import Interpolate, Upsample
from minidl.export.alignment import Aligned
from minidl.export.graph import Graph
from minidl.export.rules import arithmetic, movement, windows

RULES = arithmetic.RULES | movement.RULES | windows.RULES
# The settings of these ops may differ between passes: their rules allow for that.
_FOLLOW_FREE_AXES = {Reshape, BroadcastTo, Index, Put, Bounded, Upsample, Interpolate}


def translate(graph: Graph, aligned: Aligned, inputs: Sequence[str]) -> str:
    """Add the nodes of one op."""
    op = aligned.value.op
    if isinstance(op, Dropout):
        aligned.refuse("it changes at random. Pass training=self.training to F.dropout")
    if type(op) not in RULES:  # by the exact class, since a subclass may compute anything
        aligned.refuse("this op has no ONNX rule. Write it with minidl's Tensor operations")
    rule = RULES[type(op)]
    if dataclasses.is_dataclass(op) and type(op) not in _FOLLOW_FREE_AXES:
        if aligned.has_free_size and aligned.varies(lambda value: value.op):
            # A convolution's op holds the image's size, but its node is the same for every size.
            aligned.fixed(lambda x: graph.trial(lambda new: rule(new, aligned, x.op, *inputs)))
        else:
            aligned.fixed(lambda value: value.op)
    return rule(graph, aligned, op, *inputs)
