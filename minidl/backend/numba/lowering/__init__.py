"""From the calls of a program to instructions: a function for each kernel that a call can name.

Most are handed the Assembler and the call's arguments, which may lie in memory in any order, and
return the results. Those in `_ON_PIXELS` are handed the outputs first, and take the channels last.
"""

from collections import Counter
from typing import Any

from minidl.backend.numba.instructions import Assembler
from minidl.backend.numba.lowering import convolution, dense, elementwise, normalization, pooling
from minidl.backend.numba.lowering import weights as on_weights
from minidl.backend.numba.lowering.elementwise import FORMULAS, computed, copy, expression
from minidl.backend.numba.views import View, channels_last
from minidl.backend.program import Call, Program, Variable

_FAMILIES = convolution, dense, elementwise, normalization, pooling, on_weights
_ON_PIXELS = "conv", "max_pool", "sum_pool", "spread", "channel_moments", "batch_norm_sums"


def lower(code: Assembler, program: Program, inputs: list[View]) -> list[View]:
    """Add the instructions that do the work of `program`, and return its outputs."""
    values: dict[Variable | None, Any] = dict(zip(program.inputs, inputs, strict=True))
    uses = Counter([*program.outputs, *(x for call in program.calls for x in call.inputs)])
    for call in program.calls:
        results = _lower(code, call, list(map(values.get, call.operands)))
        for y, result in zip(call.outputs, results, strict=True):
            values[y] = computed(code, result) if uses[y] > 1 else result
    outputs = [computed(code, values[y]) for y in program.outputs]
    given = {x.base for x in inputs}  # an output lies in new memory
    return [copy(code, y, y.order) if y.base in given or y.is_repeated else y for y in outputs]


def _lower(code: Assembler, call: Call, operands: list[Any]) -> list[Any]:
    kernel, is_on_pixels = call.kernel, call.kernel.startswith(_ON_PIXELS)
    for i, x in enumerate(call.operands):
        if x is not None and (is_on_pixels or not x.per_image):
            operands[i] = computed(code, operands[i], channels_last(x) if x.per_image else None)
    rule: Any = next((getattr(x, kernel) for x in _FAMILIES if hasattr(x, kernel)), None)
    epilogue = {"relu": True} if call.relu else {}
    if is_on_pixels:
        new = [code.new(y.shape, channels_last(y) if y.per_image else None) for y in call.outputs]
        rule(code, *new, *operands, *call.settings, **epilogue)
        return new
    if kernel in FORMULAS:
        y: Any = expression(code, FORMULAS[kernel], *operands, settings=call.settings)
    else:
        y = rule(code, *operands, *call.settings, **epilogue if kernel == "linear" else {})
    y = expression(code, FORMULAS["relu"], y) if call.relu and kernel != "linear" else y
    return y if isinstance(y, list) else [y]
