"""From the calls of a program to instructions: a function for each kernel that a call can name.

Each is handed the Assembler, the call's outputs, its inputs and its settings.
"""

from collections.abc import Callable

from minidl.backend.numba.instructions import Assembler, Instruction
from minidl.backend.numba.lowering import (
    convolution,
    dense,
    flat,
    groups,
    normalization,
    pooling,
    softmax,
)
from minidl.backend.program import Program

_FAMILIES = convolution, dense, flat, groups, normalization, pooling, softmax


def lower(program: Program, batch: int) -> list[Instruction]:
    """The instructions that do the work of `program`."""
    assembler = Assembler(batch, program.chunks)
    for call in program.calls:
        rule: Callable[..., None] = next(
            getattr(family, call.kernel) for family in _FAMILIES if call.kernel in family.KERNELS
        )
        rule(assembler, *call.outputs, *call.inputs, **call.settings)
    return assembler.instructions
