"""Instructions for the softmax of `(rows, length)`, and cross-entropy of `(classes, samples)`."""

import numpy as np

from minidl.backend.numba.instructions import Assembler, At, Each
from minidl.backend.numba.kernels import softmax as kernels
from minidl.backend.numba.lowering.flat import BLOCK
from minidl.backend.program import Variable
from minidl.core.shapes import ceil_div

KERNELS = "softmax", "cross_entropy"
_NUMBERS = np.array(kernels.EXP_NUMBERS)


def softmax(code: Assembler, y: Variable, x: Variable) -> None:
    code.emit(kernels.softmax, Each(1), x.shape[1], _NUMBERS, x, y, writes=[y])


def cross_entropy(
    code: Assembler,
    out: Variable,
    logits: Variable,
    targets: Variable,
    grad: Variable | None = None,
) -> None:
    classes, samples = logits.shape
    blocks = [array and At(array, step=BLOCK) for array in (logits, targets, grad, out)]
    code.emit(
        kernels.cross_entropy,
        *(Each(BLOCK, samples), classes, samples, _NUMBERS, *blocks),
        writes=[out],
        items=ceil_div(samples, BLOCK),
        work=4 * logits.size,
    )
