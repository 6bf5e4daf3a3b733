"""`summary`: a table of a model's layers and what each costs."""

import numbers
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from minidl.compiler.snapshot import snapshot
from minidl.core.engine import enable_grad
from minidl.core.shapes import Shape
from minidl.core.tensor import Tensor
from minidl.explain.recorder import Call, CallTree, check_model, dtype_and_device
from minidl.explain.tables import Report, Table, in_bytes
from minidl.nn.module import Layer, Module

_TIMED_RUNS = 5


@dataclass(frozen=True)
class Row:
    """One call of a layer or a function. A row with others under it has no costs of its own."""

    name: str  # the module's dotted name; empty for a function
    kind: str  # the module's class, or the function's name
    depth: int
    output_shape: Shape | tuple[Shape, ...]
    receptive_field: Shape | None  # `()` before the first window op; None if it is unknown
    parameters: int
    shares_parameters: bool
    multiply_adds: int
    im2col_shape: Shape
    im2col_bytes: int
    saved_bytes: int
    forward_seconds: float | None
    backward_seconds: float | None


@dataclass(frozen=True, repr=False)
class Summary(Report):
    """The `rows` of a model's table, and their totals."""

    rows: list[Row]
    parameters: int
    trainable_parameters: int
    parameter_bytes: int
    _run: str

    @property
    def multiply_adds(self) -> int:
        """Those of convolutions and matrix products, in one forward pass of the whole batch."""
        return sum(row.multiply_adds for row in self.rows)

    @property
    def saved_bytes(self) -> int:
        """What the forward pass keeps for backward, besides the model's own tensors."""
        return sum(row.saved_bytes for row in self.rows)

    def _table(self) -> Table:
        header = ["layer", "output", "parameters", "multiply-adds", "field", "im2col", "saved"]
        lines = [_cells(row) for row in self.rows]
        if unused := self.parameters - sum(row.parameters for row in self.rows):
            lines.append(["not used in this pass", "", f"{unused:,}", "", "", "", ""])
        totals = f"{self.parameters:,}", f"{self.multiply_adds:,}"
        lines.append(["total", "", *totals, "", "", in_bytes(self.saved_bytes)])

        if self.rows[0].forward_seconds is not None:
            header += ["forward ms", "backward ms"]
            times = [(row.forward_seconds or 0, row.backward_seconds or 0) for row in self.rows]
            times += [(0, 0)] * bool(unused) + [tuple(np.sum(times, axis=0))]
            for line, pair in zip(lines, times, strict=True):
                line += [f"{1000 * seconds:.3f}" if seconds else "" for seconds in pair]

        sizes = f"{self.trainable_parameters:,} trainable, {in_bytes(self.parameter_bytes)}"
        footer = [f"{self.parameters:,} parameters ({sizes}). {self._run}."]
        return Table(header, lines, header[2:], footer)


def summary(
    model: Module,
    input_shape: Sequence[int] | Sequence[Sequence[int]],
    *,
    dtype: DTypeLike | None = None,
    timed: bool = False,
) -> Summary:
    """Run `model` on an input of `input_shape`, batch axis included, and tabulate its layers.

    A model of several inputs takes a list of shapes. `dtype` is the input's, by default that of
    the weights. `timed` adds each layer's forward and backward time. The model stays as it was.

    >>> report = minidl.summary(nn.Conv2D(1, 8, 3), (1, 1, 28, 28))
    >>> report.rows[0].output_shape, report.parameters, report.multiply_adds
    ((1, 8, 26, 26), 80, 48672)
    """
    check_model("summary", model)
    weights_dtype, device = dtype_and_device(model)
    dtype = weights_dtype if dtype is None else dtype
    generator = np.random.default_rng(0)  # floats from 0 to 1, and so zeros as integers
    inputs = [Tensor(generator.random(s), dtype, device=device) for s in _shapes(input_shape)]

    mode, force_eval = "training mode" if model.training else "eval mode", False
    try:
        rows = _run(model, inputs, force_eval, timed)
    except ValueError:
        if inputs[0].shape[0] > 1 or not any(module.training for module in model.modules()):
            raise
        mode, force_eval = "eval mode, as it cannot train on a batch of one", True
    if force_eval:  # outside the handler, so that a wrong shape is reported once
        rows = _run(model, inputs, force_eval, timed)
    if timed:  # the first run was the warm-up
        runs = [_run(model, inputs, force_eval, timed) for _ in range(_TIMED_RUNS)]
        rows = [_with_median_times(same_row) for same_row in zip(*runs, strict=False)]

    parameters = model.parameters()
    return Summary(
        rows,
        sum(parameter.size for parameter in parameters),
        sum(parameter.size for parameter in parameters if parameter.requires_grad),
        sum(parameter.data.nbytes for parameter in parameters),
        f"Input {' and '.join(str(x.shape) for x in inputs)}, {inputs[0].dtype}, {mode}",
    )


def _shapes(input_shape: Any) -> list[Shape]:
    def is_shape(shape: Any) -> bool:
        if not isinstance(shape, tuple | list) or not shape:
            return False
        return all(isinstance(size, numbers.Integral) and int(size) > 0 for size in shape)

    if is_shape(input_shape):
        return [tuple(input_shape)]
    if isinstance(input_shape, tuple | list) and input_shape and all(map(is_shape, input_shape)):
        return list(map(tuple, input_shape))
    is_array = hasattr(input_shape, "shape")
    raise ValueError(
        "summary: input_shape must be positive integers with the batch axis first, such as "
        f"(1, 1, 28, 28), got {'an array. Pass its .shape' if is_array else repr(input_shape)}"
    )


def _run(model: Module, inputs: list[Tensor], force_eval: bool, timed: bool) -> list[Row]:
    with snapshot(model), enable_grad(), np.errstate(all="ignore"):
        if force_eval:
            model.eval()
        copies = [x.copy() for x in inputs]  # a forward may change its input in place
        with CallTree(model, inputs[0].backend) as tree:
            try:
                output = model(*copies)
            except Exception as error:
                layer = tree.open_calls[-1].name or type(model).__name__
                shapes = " and ".join(str(x.shape) for x in inputs)
                error.add_note(f"summary: in {layer!r}, on input {shapes} (batch axis first)")
                raise
        if timed:
            tree.time_backward(output)
    return [row for call in tree.open_calls[0].children for row in _rows(call, 0, timed)]


def _rows(call: Call, depth: int, timed: bool) -> Iterator[Row]:
    """A Layer, or a module that calls one function, is one row. Others list their calls."""
    only_functions = all(child.module is None for child in call.children)
    is_one_row = only_functions and (isinstance(call.module, Layer) or len(call.children) <= 1)
    parts = [call, *call.children] if is_one_row else [call]
    largest = max(parts, key=lambda part: part.im2col_bytes)
    shapes = call.output_shapes
    yield Row(
        name="" if call.module is None else call.name,
        kind=call.name if call.module is None else type(call.module).__name__,
        depth=depth,
        output_shape=shapes[0] if len(shapes) == 1 else tuple(shapes),
        receptive_field=call.receptive_field,
        parameters=sum(part.parameters for part in parts),
        shares_parameters=any(part.shares_parameters for part in parts),
        multiply_adds=sum(part.multiply_adds for part in parts),
        im2col_shape=largest.im2col_shape,
        im2col_bytes=largest.im2col_bytes,
        saved_bytes=sum(part.saved_bytes for part in parts),
        forward_seconds=sum(part.forward_seconds for part in parts) if timed else None,
        backward_seconds=sum(part.backward_seconds for part in parts) if timed else None,
    )
    if not is_one_row:
        for child in call.children:
            yield from _rows(child, depth + 1, timed)


def _with_median_times(runs: Sequence[Row]) -> Row:
    times = [(row.forward_seconds or 0, row.backward_seconds or 0) for row in runs]
    forward, backward = np.median(times, axis=0).tolist()
    return replace(runs[0], forward_seconds=forward, backward_seconds=backward)


def _cells(row: Row) -> list[str]:
    def crossed(shape: Shape) -> str:
        return "x".join(map(str, shape))

    shared = "shared" if row.shares_parameters else ""
    return [
        "  " * row.depth + (f"{row.name}: {row.kind}" if row.name else row.kind),
        str(row.output_shape),
        f"{row.parameters:,}" if row.parameters else shared,
        f"{row.multiply_adds:,}" if row.multiply_adds else "",
        "?" if row.receptive_field is None else crossed(row.receptive_field),
        f"{crossed(row.im2col_shape)}, {in_bytes(row.im2col_bytes)}" if row.im2col_shape else "",
        in_bytes(row.saved_bytes) if row.saved_bytes else "",
    ]
