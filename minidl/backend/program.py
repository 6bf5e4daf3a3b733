"""Programs: lists of kernel calls that a backend can run as a whole.

The compiler writes them, and a backend's `link` turns one into something that can be called.
`numpy/steps.py` defines what each kernel computes.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from minidl.core.shapes import Shape


@dataclass(eq=False)
class Variable:
    """An array of a program. If it is `per_image`, its first axis is the batch."""

    shape: Shape
    per_image: bool
    name: str = ""

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)


@dataclass(eq=False)
class Call:
    """`outputs = kernel(*inputs, **settings)`."""

    kernel: str
    inputs: list[Variable]
    outputs: list[Variable]
    settings: dict[str, Any] = field(default_factory=dict)

    @property
    def per_image(self) -> bool:
        """Whether it reads the batch. Each thread can then run it on a chunk of the images."""
        return any(x.per_image for x in self.inputs)

    @property
    def multiply_adds(self) -> int:
        """Those of a convolution, a dense layer, or one of their gradients."""
        if not self.kernel.startswith(("conv", "linear")):
            return 0
        arrays = [*self.inputs[:2], self.outputs[0]]
        weight = next(x for x in arrays if not x.per_image)
        window = self.settings.get("window")
        return weight.size * arrays[0].shape[0] * math.prod(window.output_size if window else ())

    def __str__(self) -> str:
        flags = [name for name, value in self.settings.items() if value is True]
        if "formula" in self.settings:
            flags.append(type(self.settings["formula"]).__name__)
        inputs, outputs = ([x.name for x in side] for side in (self.inputs, self.outputs))
        return f"{', '.join(outputs)} = {self.kernel}({', '.join([*inputs, *flags])})"


@dataclass
class Program:
    """The `calls` that turn `inputs` into `outputs`.

    The variables in `private` go only from one program to the next, in the backend's own form.
    `chunks` is the number of parts into which the threads cut the batch.
    """

    calls: list[Call]
    inputs: list[Variable]
    outputs: list[Variable]
    chunks: int
    private: frozenset[Variable] = frozenset()


class Linked(Protocol):
    """A program that is ready to run. Its tables take `nbytes`."""

    nbytes: int

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        """The outputs, in memory that nothing else refers to."""


class Linker(Protocol):
    """A backend that runs programs."""

    name: str

    def count_chunks(self, calls: Sequence[Call], dtype: Any) -> int:
        """Into how many chunks the threads should cut the batch of these calls."""

    def link(self, program: Program, dtype: Any) -> Linked:
        """`program`, ready to run on arrays of `dtype`."""
