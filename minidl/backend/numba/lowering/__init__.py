"""From the calls of a program to instructions: a function for each kernel that a call can name.

A general kernel's function is handed the Assembler and the call's arguments, which may lie in
memory in any order, and returns the result. A layer's function is handed the Assembler, the call's
outputs, its arguments with the channels last in memory, and its epilogue if it has one.
"""

from collections import Counter
from typing import Any

from minidl.backend.numba.instructions import Assembler
from minidl.backend.numba.lowering import convolution, dense, elementwise, normalization, pooling
from minidl.backend.numba.lowering import weights as on_weights
from minidl.backend.numba.lowering.elementwise import FORMULAS, computed, copy, expression
from minidl.backend.numba.views import View, channels_last
from minidl.backend.program import Call, Program, Variable
from minidl.backend.vocabulary import LAYERS, VOCABULARY

_FAMILIES = convolution, dense, elementwise, normalization, pooling, on_weights
_AFFINE: Any = {
    "batch_norm": normalization.scaled,
    "batch_norm_input_grad": normalization.scaled_grad,
}


def lower(code: Assembler, program: Program, inputs: list[View]) -> list[View]:
    """Add the instructions that do the work of `program`, and return its outputs."""
    values: dict[Variable | None, Any] = dict(zip(program.inputs, inputs, strict=True))
    uses = Counter([*program.outputs, *(x for call in program.calls for x in call.inputs)])
    for call in program.calls:
        results = _lower(code, call, list(map(values.get, call.operands)), values.get(call.bias))
        for y, result in zip(call.outputs, results, strict=True):
            values[y] = computed(code, result) if uses[y] > 1 else result
    outputs = [computed(code, values[y]) for y in program.outputs]
    given = {x.base for x in inputs}  # an output lies in new memory
    return [copy(code, y, y.order) if y.base in given or y.is_repeated else y for y in outputs]


def _lower(code: Assembler, call: Call, operands: list[Any], bias: View | None) -> list[Any]:
    kernel, settings = call.kernel, call.settings
    epilogue: dict[str, Any] = {name: x for name, x in [("bias", bias), ("relu", call.relu)] if x}
    if kernel in FORMULAS or kernel in _AFFINE:
        if kernel in FORMULAS:
            y = expression(code, FORMULAS[kernel], *operands, settings=settings)
        else:
            y = _AFFINE[kernel](code, *operands, *settings)
        return [expression(code, FORMULAS["relu"], y) if call.relu else y]
    rule = next(getattr(x, kernel) for x in _FAMILIES if hasattr(x, kernel))
    if kernel in VOCABULARY and kernel not in LAYERS:
        return [rule(code, *operands, *settings, **epilogue)]
    for i, x in enumerate(call.operands):
        if x is not None and x.per_image:
            operands[i] = computed(code, operands[i], channels_last(x))
    outputs = [code.new(y.shape, channels_last(y) if y.per_image else None) for y in call.outputs]
    rule(code, *outputs, *operands, *settings, **epilogue)
    return outputs
