"""Trial runs: the tracer writes down their ops as a graph, and a snapshot undoes their effects."""

from __future__ import annotations

import contextlib
import inspect
import linecache
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from minidl._support.containers import WeakIdDict
from minidl.core import DType, Observer, Op, Record, Shape, Tensor, checks, rng


@dataclass(eq=False, repr=False)
class Value:
    """One tensor of a trace: result number `position` of `op(*inputs)`, or one from outside."""

    shape: Shape
    dtype: DType
    requires_grad: bool
    time: int  # on the tape's clock
    name: str = ""
    array: NDArray[Any] | None = None  # a copy of the elements, if the tracer keeps those
    overwrites: Value | None = None  # the same tensor before a write in place
    op: Op | None = None
    inputs: Sequence[Value] = ()
    position: int = 0
    record: Record | None = None
    source: SourceLine | None = None


class Tracer(Observer):
    """Lists the `values` of the ops in its `with` block, each after its inputs.

    It keeps no tensor alive. With `keeps_arrays` it copies their elements, and a tensor that was
    changed in place becomes a new value.
    """

    def __init__(self, keeps_arrays: bool = False) -> None:
        self.values: list[Value] = []
        self._keeps_arrays = keeps_arrays
        self._known = WeakIdDict[Value]()  # by tensor and, with `keeps_arrays`, by array

    def on_call(self, record: Record, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        operands, source = [self.value_of(x) for x in inputs], users_line()
        for position, result in enumerate(results):
            value = self.add(result)
            value.op, value.inputs, value.position = record.op, operands, position
            value.record, value.source = record, source

    def add(self, tensor: Tensor, name: str = "") -> Value:
        """A new value, which stands for `tensor` from now on."""
        value = Value(tensor.shape, tensor.dtype, tensor.requires_grad, next(checks.clock), name)
        self._known[tensor] = value
        if self._keeps_arrays:
            value.array = tensor.numpy()
            if self._known.get(tensor._data) is None:  # `detach` hands the array on
                self._known[tensor._data] = value
        self.values.append(value)
        return value

    def value_of(self, tensor: Tensor) -> Value:
        """The value that stands for `tensor`, or else a new one."""
        known = self._known.get(tensor) or self._known.get(tensor._data)
        if known is None or self._has_changed(tensor, known):
            value = self.add(tensor)
            value.overwrites = known
            return value
        return known

    def _has_changed(self, tensor: Tensor, known: Value) -> bool:
        # The tape knows of writes that happened to change nothing; only a copy shows raw ones.
        is_written = checks.written_since(tensor._data, known.time)
        return self._keeps_arrays and (is_written or not equal(tensor.numpy(), known.array))


def needed_for(outputs: Iterable[Value], values: Sequence[Value]) -> list[Value]:
    """Those of `values` on which the `outputs` depend, in order."""
    needed = set(outputs)
    for value in reversed(values):
        if value in needed:
            needed.update(value.inputs)
    return [value for value in values if value in needed]


def equal(a: Any, b: Any) -> bool:
    """Whether two arrays or numbers are the same. NaN is the same as NaN."""
    return np.array_equal(a, b, equal_nan=True)


# contextlib's frame lies between two of ours wherever `no_grad` is a decorator.
_NOT_THE_USERS = (str(Path(__file__).parents[1]) + os.sep, contextlib.__file__)


class SourceLine(NamedTuple):
    """A line of code. `code` is empty where Python keeps no text, as for `python -c`."""

    file: str
    line: int
    code: str

    @property
    def cell(self) -> str:
        """In a notebook the cell's name, as in "In[3]", and otherwise ""."""
        shell = ipython_shell()
        kind_and_name = None if shell is None else shell.compile.format_code_name(self.file)
        return str(kind_and_name[1]) if kind_and_name else ""

    @property
    def place(self) -> str:
        """The file's or the cell's name and the line's number, as in "train.py:12"."""
        return f"{self.cell or Path(self.file).name}:{self.line}"

    def __str__(self) -> str:
        return f"{self.place}  {self.code}".rstrip()


def ipython_shell() -> Any:
    """The IPython shell that runs the user's code, or None. This never imports IPython."""
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def users_line() -> SourceLine:
    """The innermost line that is running outside the minidl package."""
    frame = inspect.currentframe()
    assert frame is not None
    while frame.f_back and frame.f_code.co_filename.startswith(_NOT_THE_USERS):
        frame = frame.f_back
    file, line = frame.f_code.co_filename, frame.f_lineno
    return SourceLine(file, line, linecache.getline(file, line).strip())


@contextlib.contextmanager
def snapshot(*subjects: Any, tensors: bool = True) -> Iterator[None]:
    """After the block, put back the random state and the attributes of modules and tensors.

    The tensors hold copies meanwhile. Writing old values back instead would look like an in-place
    change to a backward pass that is pending. Without `tensors`, they are left alone.
    """
    found: dict[int, Any] = {}
    _collect(subjects, found, tensors)
    contents = [(box, box.copy()) for box in found.values() if isinstance(box, list | dict)]
    random_state = rng.get_rng_state()
    try:
        for tensor in found.values():
            if isinstance(tensor, Tensor) and tensor.record is None:
                tensor.adopt(tensor.data.copy())
                tensor.grad = None
        yield
    finally:
        rng.set_rng_state(random_state)
        for box, content in contents:
            if _ids(box) != _ids(content):
                box.clear()
                (box.extend if isinstance(box, list) else box.update)(content)


def _ids(box: list[Any] | dict[Any, Any]) -> list[int]:
    return list(map(id, box if isinstance(box, list) else [*box, *box.values()]))


def _collect(value: Any, found: dict[int, Any], tensors: bool) -> None:
    """Gather the modules, tensors and containers in `value`, with their attribute dicts."""
    is_module = hasattr(type(value), "named_parameters")
    has_attributes = is_module or (tensors and isinstance(value, Tensor))
    if id(value) in found or not (has_attributes or isinstance(value, list | tuple | dict)):
        return
    found[id(value)] = value
    if has_attributes:
        _collect(vars(value), found, tensors)
    else:
        for item in value.values() if isinstance(value, dict) else value:
            _collect(item, found, tensors)
