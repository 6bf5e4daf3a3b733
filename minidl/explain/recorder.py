"""One forward pass as a tree of calls. `summary`, `health` and the model page all read it."""

import contextlib
import functools
import inspect
import math
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from types import FrameType

import numpy as np

from minidl._support.containers import leaves
from minidl.compiler.tracer import Tracer, Value, snapshot
from minidl.core import BackwardStep, Op, Record, Tensor, dtypes, enable_grad
from minidl.core.ops import arithmetic, convolution
from minidl.nn.module import Module

_FUNCTION_MODULES = "minidl.core.tensor", "minidl.core.functions", "minidl.nn.functional"
# These pass one function's call on to another.
_IN_BETWEEN = Op.__module__, "minidl.core.dtypes", "minidl.core.torch_hints"


@dataclass(eq=False)
class ForwardCall:
    """A call of a `module`, or of a function such as `F.relu` or `+`, whose ops make `values`."""

    name: str
    module: Module | None = None
    children: list["ForwardCall"] = field(default_factory=list)
    values: list[Value] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)  # what a module returned


class Recorder(Tracer):
    """Traces `model`, and knows which call ran each op and for how long. Get one from `trial`."""

    def __init__(self, model: Module, keeps_arrays: bool) -> None:
        super().__init__(keeps_arrays)
        self.parameters = {self.add(x, name) for name, x in model.named_parameters()}
        self.open_calls = [ForwardCall("")]  # the first only holds the model's own call
        self.module_calls: list[ForwardCall] = []  # in the order in which they returned
        self.callers: dict[Value, list[ForwardCall]] = {}  # of each op's result, outermost first
        self.forward_seconds: dict[Record | None, float] = {}
        self.backward_seconds: dict[Record | None, float] = defaultdict(float)
        self._function: FrameType | None = None
        self._last_lap = time.perf_counter()
        for name, module in model.named_modules():
            module.register_forward_pre_hook(functools.partial(self._enter_module, name))
            module.register_forward_hook(self._leave_module)

    def _enter_module(self, name: str, module: Module, _: object) -> None:
        call = ForwardCall(name, module)
        self.open_calls[-1].children.append(call)
        self.open_calls.append(call)
        self.lap()

    def _leave_module(self, module: Module, _: object, output: object) -> None:
        while (call := self.open_calls.pop()).module is not module:
            pass  # an inner module raised an error, and this one caught it
        call.outputs = [x for _, x in leaves(output) if isinstance(x, Tensor)]
        self.module_calls.append(call)

    def on_call(self, record: Record, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        self.forward_seconds[record] = self.lap(record.op)
        super().on_call(record, inputs, results)
        made = self.values[-len(results) :][: len(record.result_types)]  # none that is auxiliary
        self._function_call(record).values += made
        self.callers |= dict.fromkeys(made, self.open_calls.copy())
        self.lap()  # this bookkeeping is not the model's time

    def on_access(self, tensor: Tensor, update: Tensor | None) -> None:
        if update is not None:  # after `y += x`, y stands for the sum
            self._known[tensor] = self.value_of(update)

    def on_backward(self, step: BackwardStep) -> None:
        self.backward_seconds[step.record] += self.lap(step.record.op)

    def lap(self, op: Op | None = None) -> float:
        """The seconds since the last lap, once the device has finished its work on `op`."""
        if op is not None:
            op.backend.synchronize()
        previous, self._last_lap = self._last_lap, time.perf_counter()
        return self._last_lap - previous

    def _function_call(self, record: Record) -> ForwardCall:
        """The call that this op is part of. One function, such as `F.gelu`, may run many ops."""
        siblings, frame = self.open_calls[-1].children, _outermost_function()
        if frame is not self._function or not siblings or siblings[-1].module is not None:
            name = frame.f_code.co_name.strip("_")
            siblings.append(ForwardCall(record.name if name in ("apply", "<genexpr>") else name))
            self._function = frame
        return siblings[-1]


@contextlib.contextmanager
def trial(model: Module, keeps_arrays: bool = False) -> Iterator[Recorder]:
    """Record what the block runs, with gradients. Afterwards the model is as it was before."""
    quiet = np.errstate(all="ignore")
    with snapshot(model), enable_grad(), quiet, Recorder(model, keeps_arrays) as recorder:
        yield recorder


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


def multiply_adds(result: Value) -> int:
    """How many products a convolution or a matrix product sums. For any other op, 0."""
    match result.op:
        case convolution.Conv() | convolution.ConvTranspose():
            x, weight = result.inputs[:2]
            windows = x if isinstance(result.op, convolution.ConvTranspose) else result
            return math.prod(windows.shape) * math.prod(weight.shape[1:])
        case arithmetic.Linear() | arithmetic.MatMul():
            return math.prod(result.shape) * result.inputs[0].shape[-1]
    return 0


def dtype_and_device(caller: str, model: Module) -> tuple[dtypes.DType, str | None]:
    """Those of the model's first float tensor; if it has none, float32 on the active device."""
    if not isinstance(model, Module):
        raise TypeError(f"{caller}: expected an instance of nn.Module, got {model!r}")
    for _, tensor in [*model.named_parameters(), *model.named_buffers()]:
        if tensor.dtype.kind == "f":
            return tensor.dtype, tensor.device
    return dtypes.FLOAT32, None
