"""One forward pass as a tree of calls, each with what its ops cost."""

import functools
import inspect
import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import NDArray

from minidl._support.containers import WeakIdDict
from minidl.backend.base import Backend
from minidl.compiler.tracer import users_line
from minidl.core import dtypes
from minidl.core.backends import is_device_array
from minidl.core.checks import owner_of, seed
from minidl.core.engine import BackwardPass, Node, Op, Record
from minidl.core.kernels import Array
from minidl.core.observers import BackwardStep, Observer
from minidl.core.ops import activations, arithmetic, convolution, elementwise, movement
from minidl.core.shapes import Shape
from minidl.core.tensor import Tensor
from minidl.explain.receptive import ReceptiveFields
from minidl.nn.activations import ReLU
from minidl.nn.module import Layer, Module

_FUNCTION_MODULES = "minidl.core.tensor", "minidl.core.functions", "minidl.nn.functional"
# These pass one function's call on to another.
_IN_BETWEEN = Op.__module__, "minidl.core.dtypes", "minidl.core.torch_hints"


@dataclass(eq=False)
class Call:
    """A call of a `module`, or of a function such as `F.relu` or `+`, which runs the ops."""

    name: str
    module: Module | None = None
    children: list["Call"] = field(default_factory=list)
    output_shapes: list[Shape] = field(default_factory=list)
    receptive_field: Shape | None = ()
    parameters: int = 0  # those that no earlier call has used
    shares_parameters: bool = False
    multiply_adds: int = 0
    im2col_shape: Shape = ()
    im2col_bytes: int = 0
    saved_bytes: int = 0
    forward_seconds: float = 0
    backward_seconds: float = 0


class CallTree(Observer):
    """Hooks into `model` for good, so use it inside a `snapshot`."""

    def __init__(self, model: Module, backend: Backend) -> None:
        self.open_calls = [Call("")]  # the first only holds the model's own call
        self._backend = backend
        self._first_use: dict[int, Call | None] = dict.fromkeys(map(id, model.parameters()))
        self._call_of: dict[Record, Call] = {}
        self._function: FrameType | None = None
        self._fields = ReceptiveFields()
        self._memory = Memory()  # the model's own tensors are there with or without backward
        self._memory.add(x.data for _, x in [*model.named_parameters(), *model.named_buffers()])
        for name, module in model.named_modules():
            module.register_forward_pre_hook(functools.partial(self._enter_module, name, module))
            module.register_forward_hook(functools.partial(self._leave_module, module))
        self._last_lap = time.perf_counter()

    def _enter_module(self, name: str, module: Module, *_: object) -> None:
        call = Call(name, module)
        self.open_calls[-1].children.append(call)
        self.open_calls.append(call)
        self._lap()

    def _leave_module(self, module: Module, _: object, __: object, output: object) -> None:
        while (call := self.open_calls.pop()).module is not module:
            pass  # an inner module raised an error, and this one caught it
        self._describe(call, tensors_in(output))
        self._lap()

    def on_forward(self, record: Record, inputs: Sequence[Tensor], result: Tensor) -> None:
        assert record.op is not None
        seconds = self._lap()
        call = self._call_of[record] = self._function_call(record)
        call.forward_seconds += seconds
        call.multiply_adds += _multiply_adds(record.op, inputs, result)
        call.saved_bytes += self._memory.add(saved_arrays(record, result))
        if shape := _im2col_shape(record.op, inputs[0], result):
            call.im2col_shape, call.im2col_bytes = shape, math.prod(shape) * result.dtype.itemsize
        for tensor in inputs:
            if id(tensor) in self._first_use:
                self._count_parameter(call, tensor)
        self._fields.follow(record.op, inputs, result)
        self._describe(call, [result])
        self._lap()  # this bookkeeping is not the model's time

    def time_backward(self, output: object) -> None:
        """Run backward from every tensor in `output`, and time each call's part of it."""
        grads: dict[Node, Tensor] = {}
        for tensor in tensors_in(output):
            if tensor.requires_grad:
                grads |= seed(tensor, Tensor.wrap(tensor.backend.xp.ones_like(tensor.data)))
        self._lap()
        with self:
            BackwardPass(grads, retain_graph=True).run()  # it may reach records that are not ours

    def on_backward(self, step: BackwardStep) -> None:
        seconds = self._lap()
        if step.record in self._call_of:
            self._call_of[step.record].backward_seconds += seconds

    def _function_call(self, record: Record) -> Call:
        """The call that this op is part of. One function, such as `F.gelu`, may run many ops."""
        siblings, frame = self.open_calls[-1].children, _outermost_function()
        if frame is not self._function or not siblings or siblings[-1].module is not None:
            name = frame.f_code.co_name.strip("_")
            siblings.append(Call(record.name if name in ("apply", "<genexpr>") else name))
            self._function = frame
        return siblings[-1]

    def _count_parameter(self, call: Call, parameter: Tensor) -> None:
        first = self._first_use[id(parameter)]
        if first is None:
            self._first_use[id(parameter)] = call
            call.parameters += parameter.size
        elif first is not call:
            call.shares_parameters = True

    def _describe(self, call: Call, outputs: list[Tensor]) -> None:
        call.output_shapes = [tensor.shape for tensor in outputs]
        call.receptive_field = self._fields.of(outputs[0]) if outputs else ()

    def _lap(self) -> float:
        """The seconds since the last lap, once the device has finished its work."""
        self._backend.synchronize()
        previous, self._last_lap = self._last_lap, time.perf_counter()
        return self._last_lap - previous


def tensors_in(output: object) -> list[Tensor]:
    """The tensors in what a module returned."""
    return [item for item in unpacked(output) if isinstance(item, Tensor)]


def _outermost_function() -> FrameType:
    """The frame of the Tensor method or the function that a `forward` is calling."""
    frame, outermost = inspect.currentframe(), None
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module.startswith(_FUNCTION_MODULES):
            outermost = frame
        elif outermost is not None and not module.startswith(_IN_BETWEEN):
            break
        frame = frame.f_back
    assert outermost is not None  # every op runs in Tensor.apply
    return outermost


def _multiply_adds(op: Op, inputs: Sequence[Tensor], result: Tensor) -> int:
    match op:
        case convolution.Conv():
            return result.size * math.prod(inputs[1].shape[1:])
        case convolution.ConvTranspose():
            return inputs[0].size * math.prod(inputs[1].shape[1:])
        case arithmetic.Linear() | arithmetic.MatMul():
            return result.size * inputs[0].shape[-1]
    return 0


def _im2col_shape(op: Op, x: Tensor, result: Tensor) -> Shape:
    """`(N, C*K, L)`. A transposed convolution makes such a matrix too, and hands it to col2im."""
    if not isinstance(op, convolution.Conv | convolution.Im2Col | convolution.ConvTranspose):
        return ()
    batch, channels = (result if isinstance(op, convolution.ConvTranspose) else x).shape[:2]
    return batch, channels * op.window.cells, math.prod(op.window.output_size)


def check_model(caller: str, model: object) -> None:
    """Refuse anything but a Module."""
    if not isinstance(model, Module):
        raise TypeError(f"{caller}: expected an instance of nn.Module, got {model!r}")


def dtype_and_device(model: Module) -> tuple[dtypes.DType, str | None]:
    """Those of the model's first float tensor; if it has none, float32 on the active device."""
    for _, tensor in [*model.named_parameters(), *model.named_buffers()]:
        if tensor.dtype.kind == "f":
            return tensor.dtype, tensor.device
    return dtypes.FLOAT32, None


def saved_arrays(record: Record, result: Tensor) -> list[Array]:
    """The arrays of a new record's saved Tensors, and those that `forward` left on its op."""
    if result.record is not record:  # no gradient flows here, so nothing outlives the op
        return []
    held = unpacked([record.saved, vars(record.op)])
    kept = [x.data if isinstance(x, Tensor) else x for x in held]
    return [x for x in kept if isinstance(x, np.ndarray) or is_device_array(x)]


def unpacked(value: object) -> list[object]:
    """`value` itself, or all that it holds in lists, tuples and dicts at any depth."""
    if not isinstance(value, list | tuple | dict):
        return [value]
    items = value.values() if isinstance(value, dict) else value
    return [inner for item in items for inner in unpacked(item)]


class Memory:
    """Counts bytes. An array that is saved again, even reshaped or transposed, adds none."""

    def __init__(self) -> None:
        self._regions: WeakIdDict[set[tuple[int, int]]] = (
            WeakIdDict()
        )  # by the array that owns the memory

    def add(self, arrays: Iterable[Array]) -> int:
        """The bytes of `arrays` that have not been counted before."""
        added = 0
        for array in arrays:
            owner = owner_of(array)
            start = array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr
            size = min(array.nbytes, owner.nbytes)  # a broadcast view looks larger than it is
            regions = self._regions.get(owner) or set()
            if (start, size) not in regions:
                self._regions[owner] = regions | {(start, size)}
                added += size
        return added


_WEIGHTED = convolution.Conv, convolution.ConvTranspose, arithmetic.Linear, arithmetic.MatMul
_ACTIVATIONS = elementwise.ReLU, elementwise.Tanh, elementwise.Sigmoid, activations.Activation
_FLAT = 0.99  # beyond this part of its range, tanh or sigmoid has 2% of its steepest slope


class Signal(NamedTuple):
    """One layer's output: its `mean` and `std`, and the `grad_norm` of the loss's gradient there.

    `variation` is its standard deviation from sample to sample, to which a bias adds nothing.
    `saturated` is the fraction on the flat ends of a tanh or a sigmoid, and otherwise None.
    """

    name: str
    is_weighted: bool
    mean: float
    std: float
    variation: float
    saturated: float | None
    grad_norm: float | None = None


class SignalRecorder(Observer):
    """Hooks into `model` for good, so use it inside a `snapshot`."""

    def __init__(self, model: Module) -> None:
        self.signals: dict[Record, Signal] = {}
        self.gains: dict[int, float] = {}  # by a weight's id: the factor by which it scales noise
        self._layer = ""
        for name, module in model.named_modules():
            if name and isinstance(module, Layer):
                title = f"{name}: {type(module).__name__}"
                module.register_forward_pre_hook(lambda *_, title=title: self._enter(title))
                module.register_forward_hook(lambda *_: self._enter(""))

    def _enter(self, title: str) -> None:
        self._layer = title

    def on_forward(self, record: Record, inputs: Sequence[Tensor], result: Tensor) -> None:
        if not (isinstance(record.op, _WEIGHTED + _ACTIVATIONS) and result.size):
            return
        y = np.atleast_1d(result.numpy()).astype(np.float64)
        self.signals[record] = Signal(
            self._layer or f"{record.name.lower()} at {users_line().place}",
            isinstance(record.op, _WEIGHTED),
            float(y.mean()),
            float(y.std()),
            math.sqrt(y.var(axis=0).mean()),
            _saturated(record, y),
        )
        if isinstance(record.op, _WEIGHTED):
            weight = inputs[1].numpy().astype(np.float64)
            self.gains[id(inputs[1])] = math.sqrt(np.mean(weight**2) * _fan_in(record, inputs, y))

    def on_backward(self, step: BackwardStep) -> None:
        if step.record in self.signals and (grad := step.result_grads[0]) is not None:
            norm = float(np.linalg.norm(grad.numpy().astype(np.float64)))
            self.signals[step.record] = self.signals[step.record]._replace(grad_norm=norm)


def _saturated(record: Record, y: NDArray[Any]) -> float | None:
    match record.op:
        case elementwise.Tanh():
            return float(np.mean(abs(y) > _FLAT))
        case elementwise.Sigmoid():
            return float(np.mean(abs(2 * y - 1) > _FLAT))
    return None


def _fan_in(record: Record, inputs: Sequence[Tensor], y: NDArray[Any]) -> float:
    """How many products each element of the result sums, on average."""
    x, weight = inputs[:2]
    match record.op:
        case convolution.Conv():
            return math.prod(weight.shape[1:])
        case convolution.ConvTranspose():
            return x.size * math.prod(weight.shape[1:]) / y.size
    return x.shape[-1]


class Units(NamedTuple):
    """One use of a ReLU: of its `total` channels or features, the `dead` were zero throughout."""

    name: str
    total: int
    dead: list[int]


class UnitCounter(Observer):
    """Hooks into `model` for good, so use it inside a `snapshot`."""

    def __init__(self, model: Module) -> None:
        self.units: list[Units] = []
        self._unit_axes: WeakIdDict[int] = WeakIdDict()
        self._layer = ""  # the name of the ReLU layer that is running, if one is
        for name, module in model.named_modules():
            if isinstance(module, ReLU):
                module.register_forward_pre_hook(lambda *_, name=name: self._enter(name))

    def _enter(self, name: str) -> None:
        self._layer = name

    def on_forward(self, record: Record, inputs: Sequence[Tensor], result: Tensor) -> None:
        axis = self._unit_axis(record, inputs)
        if axis is not None and -result.ndim <= axis < result.ndim:
            self._unit_axes[result] = axis
        if isinstance(record.op, elementwise.ReLU) and result.size:
            is_on = np.atleast_2d(result.numpy() != 0)
            by_unit = np.moveaxis(is_on, self._unit_axes.get(result) or 1, 0)
            dead = [unit for unit, elements in enumerate(by_unit) if not elements.any()]
            name = f"{self._layer}: ReLU" if self._layer else f"relu at {users_line().place}"
            self.units.append(Units(name, len(by_unit), dead))
            self._layer = ""

    def _unit_axis(self, record: Record, inputs: Sequence[Tensor]) -> int | None:
        """The result's axis that holds the units of the last convolution or matrix product."""
        axis = next((a for a in map(self._unit_axes.get, inputs) if a is not None), None)
        match record.op:
            case convolution.Conv() | convolution.ConvTranspose():
                return 1
            case arithmetic.Linear() | arithmetic.MatMul():
                return -1
            case movement.Transpose(axes=order) if axis is not None:
                return order.index(normalize_axis_index(axis, len(order))) - len(order)
        return axis
