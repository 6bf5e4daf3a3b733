"""Programs, which are lists of kernel calls, and the loop that runs them."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from minidl.core import FLOAT32, Array, DType, Op, Shape, Window
from minidl.core.checks import arrays_of


@dataclass(eq=False)
class Variable:
    """An array of a program. If it is `per_image`, threads may divide its first axis."""

    shape: Shape
    per_image: bool = False
    name: str = ""
    dtype: DType = FLOAT32
    requires_grad: bool = False
    constant: Array = None  # its elements, if they are the same in every run

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)


@dataclass(eq=False)
class Call:
    """`outputs = kernel(*operands, *settings)`. The first output may then pass a ReLU.

    `kernel` is a name from the vocabulary, an Op, or a function.
    """

    kernel: Any
    operands: Sequence[Any]  # Variables, and None for an optional one that is left out
    outputs: Sequence[Variable]
    settings: Sequence[Any] = ()
    relu: bool = False

    @property
    def inputs(self) -> list[Variable]:
        """The variables that it reads."""
        return [x for x in self.operands if x is not None]

    @property
    def per_image(self) -> bool:
        """Whether it reads the batch. Each thread can then run it on a chunk of the images."""
        return any(x.per_image for x in self.inputs)

    @property
    def window(self) -> Window | None:
        """The geometry among its settings."""
        return next((x for x in self.settings if isinstance(x, Window)), None)

    @property
    def multiply_adds(self) -> int:
        """Those of a convolution, a dense layer, or one of their gradients."""
        if not self.kernel.startswith(("conv", "linear", "matmul")):
            return 0
        if self.kernel == "matmul":
            return self.outputs[0].size * self.inputs[0].shape[-1]
        arrays = [*self.inputs[:2], self.outputs[0]]
        weight = next(x for x in arrays if not x.per_image)
        windows = math.prod(self.window.output_size if self.window else ())
        return weight.size * arrays[0].shape[0] * windows

    @property
    def name(self) -> str:
        """What a printed plan calls its kernel."""
        if isinstance(self.kernel, str):
            return self.kernel
        return getattr(self.kernel, "__name__", type(self.kernel).__name__)

    def __str__(self) -> str:
        formulas = [type(x).__name__ for x in self.settings if isinstance(x, Op)]
        names = [x.name for x in self.operands if x is not None] + formulas
        value = f"{self.name}({', '.join(names)})"
        results = ", ".join(y.name for y in self.outputs)
        return f"{results} = relu({value})" if self.relu else f"{results} = {value}"


@dataclass
class Program:
    """The `calls` that turn `inputs` into `outputs`.

    The variables in `private` go only from one program to the next, in the backend's own form.
    `chunks` is the number of parts into which the threads cut the `batch` of images. A program that
    `is_compiled` may round a little more, to be faster. In one that `is_inference`, the weights are
    likely to be the same at the next call.
    """

    calls: Sequence[Call]
    inputs: Sequence[Variable]
    outputs: Sequence[Variable]
    chunks: int = 1
    private: Collection[Variable] = ()
    batch: int = 1
    is_compiled: bool = False
    is_inference: bool = False


def program_of(calls: Sequence[Call], needed: Collection[Any]) -> Program:
    """The program whose inputs are what `calls` read from outside, and that gives the `needed`."""
    made = dict.fromkeys(y for call in calls for y in call.outputs)
    read = dict.fromkeys(x for call in calls for x in call.inputs if x not in made)
    return Program(calls, list(read), [y for y in made if y in needed])


class Linked(Protocol):
    """A program that is ready to run."""

    program: Program
    nbytes: int  # that it keeps between calls

    def __call__(self, *inputs: Any) -> list[Any]:
        """The program's outputs."""


class Runner:
    """Runs a program on a backend, one call after the other. An array goes after its last use."""

    def __init__(self, program: Program, backend: Any) -> None:
        self.program, self.nbytes, self._steps = program, 0, list[Any]()
        made = [y for call in program.calls for y in call.outputs]
        read = [*program.outputs, *(x for call in program.calls for x in call.inputs)]
        others = [*made, *{x for x in read if x.constant is not None}, None]
        places = {x: place for place, x in enumerate([*program.inputs, *others])}
        self._others = [x and x.constant for x in others]
        self._outputs = [places[y] for y in program.outputs]
        needed = set(self._outputs)
        for call in reversed(program.calls):
            sources, targets = [places[x] for x in call.operands], [places[y] for y in call.outputs]
            finished = {*sources, *targets} - needed
            self._steps.insert(0, (_function(call, backend), sources, targets, finished))
            needed.update(sources)

    def __call__(self, *inputs: Any) -> list[Any]:
        arrays = [*inputs, *self._others]
        fetch = arrays.__getitem__
        for function, sources, targets, finished in self._steps:
            results = function(*map(fetch, sources))
            if isinstance(results, (tuple, list)):
                arrays[targets[0] : targets[-1] + 1] = results
            else:
                arrays[targets[0]] = results
            for place in finished:
                arrays[place] = None
        return list(map(fetch, self._outputs))


def _function(call: Call, backend: Any) -> Callable[..., Any]:
    """`call` as a function of its operands' arrays."""
    kernel, settings = call.kernel, call.settings
    if isinstance(kernel, Op):
        return lambda *arrays: arrays_of(kernel, kernel.forward(*arrays))
    if call.relu:
        return lambda *arrays: backend.with_relu(kernel, *arrays, *settings)
    if isinstance(kernel, str):
        kernel = getattr(backend, kernel, None) or getattr(backend.xp, kernel)
    return (lambda *arrays: kernel(*arrays, *settings)) if settings else kernel
