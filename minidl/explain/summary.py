"""`summary`: a table of a model's layers and what each costs."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from minidl.compiler.tracer import Value
from minidl.core import BackwardPass, Node, Shape, Tensor, is_integer, seed
from minidl.core.functions.creation import ones_like
from minidl.core.ops.convolution import Conv, ConvTranspose, Im2Col
from minidl.explain.receptive import receptive_fields
from minidl.explain.recorder import ForwardCall, Recorder, dtype_and_device, multiply_adds, trial
from minidl.explain.tables import Report, Table, in_bytes
from minidl.explain.tape import Memory, saved_arrays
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
    weights_dtype, device = dtype_and_device("summary", model)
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
        is_sequence = isinstance(shape, tuple | list) and len(shape) > 0
        return is_sequence and all(is_integer(size) and size > 0 for size in shape)

    for shapes in [input_shape], input_shape:
        if isinstance(shapes, tuple | list) and shapes and all(map(is_shape, shapes)):
            return list(map(tuple, shapes))
    is_array = hasattr(input_shape, "shape")
    raise ValueError(
        "summary: input_shape must be positive integers with the batch axis first, such as "
        f"(1, 1, 28, 28), got {'an array. Pass its .shape' if is_array else repr(input_shape)}"
    )


def _run(model: Module, inputs: list[Tensor], force_eval: bool, timed: bool) -> list[Row]:
    copies = [x.copy() for x in inputs]  # a forward may change its input in place
    with trial(model) as recorder:
        try:
            (model.eval() if force_eval else model)(*copies)
        except Exception as error:
            layer = recorder.open_calls[-1].name or type(model).__name__
            shapes = " and ".join(str(x.shape) for x in inputs)
            error.add_note(f"summary: in {layer!r}, on input {shapes} (batch axis first)")
            raise
        if timed:
            grads: dict[Node, Tensor] = {}
            for y in recorder.module_calls[-1].outputs:
                grads |= seed(y, ones_like(y)) if y.requires_grad else {}
            recorder.lap()
            BackwardPass(grads, retain_graph=True).run()  # it may reach records of the user's
        return list(_rows(model, recorder, timed))


def _rows(model: Module, recorder: Recorder, timed: bool) -> Iterator[Row]:
    fields = receptive_fields(list(recorder.callers))
    memory = Memory()  # the model's own tensors are there with or without backward
    memory.add(x.data for _, x in [*model.named_parameters(), *model.named_buffers()])
    unused = set(recorder.parameters)
    for call, depth, values in _listed(recorder.module_calls[-1], 0):
        outputs = call.values[-1:] or list(map(recorder.value_of, call.outputs))
        parameters = recorder.parameters.intersection(x for y in values for x in y.inputs)
        im2col_bytes, im2col_shape = max(map(_im2col, values), default=(0, ()))
        forward, backward = (
            sum(seconds[record] for record in {y.record for y in values}) if timed else None
            for seconds in (recorder.forward_seconds, recorder.backward_seconds)
        )
        yield Row(
            name="" if call.module is None else call.name,
            kind=call.name if call.module is None else type(call.module).__name__,
            depth=depth,
            output_shape=outputs[0].shape if len(outputs) == 1 else tuple(y.shape for y in outputs),
            receptive_field=fields.get(outputs[0], ()) if outputs else (),
            parameters=sum(math.prod(x.shape) for x in parameters & unused),
            shares_parameters=bool(parameters - unused),
            multiply_adds=sum(map(multiply_adds, values)),
            im2col_shape=im2col_shape,
            im2col_bytes=im2col_bytes,
            saved_bytes=sum(memory.add(saved_arrays(y)) for y in values),
            forward_seconds=forward,
            backward_seconds=backward,
        )
        unused -= parameters


def _listed(call: ForwardCall, depth: int) -> Iterator[tuple[ForwardCall, int, list[Value]]]:
    """A Layer, or a module that calls one function, is one row with its ops. Others list calls."""
    only_functions = all(child.module is None for child in call.children)
    if only_functions and (isinstance(call.module, Layer) or len(call.children) <= 1):
        yield call, depth, [y for part in [call, *call.children] for y in part.values]
    else:
        yield call, depth, []
        for child in call.children:
            yield from _listed(child, depth + 1)


def _im2col(y: Value) -> tuple[int, Shape]:
    """The bytes and the shape `(N, C*K, L)` of the matrix. A transposed convolution has one too."""
    if not isinstance(y.op, Conv | Im2Col | ConvTranspose):
        return 0, ()
    batch, channels = (y if isinstance(y.op, ConvTranspose) else y.inputs[0]).shape[:2]
    shape = batch, channels * y.op.window.cells, math.prod(y.op.window.output_size)
    return math.prod(shape) * y.dtype.itemsize, shape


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
