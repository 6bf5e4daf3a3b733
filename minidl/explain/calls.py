"""One forward pass as a tree of calls, each with what its ops cost."""

import functools
import inspect
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import FrameType

from minidl.backend import Backend
from minidl.explain.memory import Memory, saved_arrays, unpacked
from minidl.explain.receptive import ReceptiveFields
from minidl.nn.module import Module
from minidl.ops import convolution, linear
from minidl.shapes import Shape
from minidl.tape import BackwardPass, Node, Observer, Op, Record, Step
from minidl.tape.validation import seed
from minidl.tensor import Tensor

_FUNCTION_MODULES = "minidl.tensor", "minidl.arraylike", "minidl.functions", "minidl.nn.functional"
_IN_BETWEEN = Op.__module__, "minidl.habits"  # which pass one function's call on to another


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

    def on_backward(self, step: Step) -> None:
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
        case linear.Linear() | linear.MatMul():
            return result.size * inputs[0].shape[-1]
    return 0


def _im2col_shape(op: Op, x: Tensor, result: Tensor) -> Shape:
    """`(N, C*K, L)`. A transposed convolution makes such a matrix too, and hands it to col2im."""
    if not isinstance(op, convolution.Conv | convolution.Im2Col | convolution.ConvTranspose):
        return ()
    batch, channels = (result if isinstance(op, convolution.ConvTranspose) else x).shape[:2]
    return batch, channels * op.window.cells, math.prod(op.window.output_size)
