"""From the calls of a program to instructions: a function for each kernel that a call can name.

Each is handed the Assembler, the call's outputs, its arguments, and its epilogue if it has one.
"""

from minidl.backend.numba.instructions import Assembler, Instruction
from minidl.backend.numba.lowering import convolution, dense, flat, normalization, pooling
from minidl.backend.program import Program

_FAMILIES = convolution, dense, flat, normalization, pooling


def lower(program: Program) -> list[Instruction]:
    """The instructions that do the work of `program`."""
    assembler = Assembler(program.batch, program.chunks)
    for call in program.calls:
        rule = next(getattr(x, call.kernel) for x in _FAMILIES if hasattr(x, call.kernel))
        epilogue = {name: x for name, x in [("bias", call.bias), ("relu", call.relu)] if x}
        rule(assembler, *call.outputs, *call.operands, *call.settings, **epilogue)
    return assembler.instructions
