"""An ONNX graph under construction. Its values are known by name."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from minidl._support.extras import require
from minidl.core.dtypes import FLOAT32, DType
from minidl.export.alignment import Aligned, FreeNumber
from minidl.export.probing import ExportError

OPSET = 19  # the first in which AveragePool takes a dilation
MAX_BYTES = 2**31 - 2**20  # a protobuf message ends at 2 GiB, and the nodes need some room

_GIVE_BOOL = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"}
_GIVE_INT64 = {"Shape", "ArgMax", "ArgMin", "TopK"}

Dimensions = Sequence[int | str | None]  # a length, the name of a free one, or unknown


class Graph:
    """Collects nodes and constants. `reserved` names are kept for inputs, outputs and weights."""

    def __init__(self, reserved: Iterable[str]) -> None:
        self.onnx = require("onnx", "onnx", "ONNX export")
        self.dtypes: dict[str, DType] = {}
        self.names: dict[Aligned, str] = {}  # of the values so far
        self._taken = set(reserved)
        self._nodes: list[Any] = []
        self._constants: dict[str, NDArray[Any]] = {}
        self._inputs: list[Any] = []
        self._outputs: list[Any] = []
        self._before_widening: dict[str, str] = {}

    def input(self, name: str, dtype: DType, shape: Dimensions) -> str:
        """Declare an input. The first one's first axis is the batch."""
        self.dtypes[name] = _stored(dtype)
        self._inputs.append(self._declaration(name, shape))
        return name

    def output(self, name: str, x: str, shape: Dimensions) -> None:
        """Declare `x` an output called `name`."""
        self._nodes.append(self.onnx.helper.make_node("Identity", [x], [name], name))
        self.dtypes[name] = self.dtypes[x]
        self._outputs.append(self._declaration(name, shape))

    def constant(self, value: ArrayLike, like: str | None = None, name: str | None = None) -> str:
        """A constant, in the dtype of the value called `like` if that is given."""
        array = np.asarray(value)
        name = name or self._new_name("constant")
        self.dtypes[name] = self.dtypes[like] if like else _stored(array.dtype)
        self._constants[name] = array.astype(self.dtypes[name], copy=False)
        return name

    def node(self, kind: str, *inputs: str, **attributes: Any) -> str:
        """Add one ONNX operator, and return its result."""
        name = self._new_name(kind)
        outputs = [f"{name}_values", name] if kind == "TopK" else [name]  # we want its indices
        self._nodes.append(self.onnx.helper.make_node(kind, inputs, outputs, name, **attributes))
        if kind in _GIVE_BOOL | _GIVE_INT64:
            self.dtypes[name] = np.dtype(bool if kind in _GIVE_BOOL else np.int64)
        else:
            self.dtypes[name] = self.dtypes[inputs[1 if kind == "Where" else 0]]
        return name

    def cast(self, x: str, dtype: DTypeLike) -> str:
        """`x` in `dtype`, or in float32 for any float."""
        dtype = _stored(np.dtype(dtype))
        for candidate in (x, self._before_widening.get(x, x)):
            if self.dtypes[candidate] == dtype:
                return candidate
        result = self.node("Cast", x, to=self.onnx.helper.np_dtype_to_tensor_dtype(dtype))
        self.dtypes[result] = dtype
        return result

    def widen(self, x: str) -> str:
        """`x` in float32 or int64, the two dtypes for which runtimes have all operators."""
        if self.is_float(x):
            return x
        wide = self.cast(x, np.int64)
        self._before_widening.setdefault(wide, x)
        return wide

    def is_float(self, x: str) -> bool:
        """Whether `x` holds floats."""
        return self.dtypes[x] == FLOAT32

    def integers(self, numbers: Iterable[int | FreeNumber]) -> str:
        """An int64 vector, such as a shape. What follows a free axis is computed at run time."""
        numbers = list(numbers)
        if not any(isinstance(number, FreeNumber) for number in numbers):
            return self.constant(np.array(numbers, np.int64))
        parts = [
            self._computed(n) if isinstance(n, FreeNumber) else self.integers([n]) for n in numbers
        ]
        return self.node("Concat", *parts, axis=0)

    def _computed(self, number: FreeNumber) -> str:
        product = self.integers([number.slope])
        for aligned, axis in number.factors:
            length = self.node("Shape", self.names[aligned], start=axis, end=axis + 1)
            product = self.node("Mul", product, length)
        return self.node("Add", product, self.integers([number.offset]))

    def scalar(self, number: int | FreeNumber) -> str:
        """One int64 without axes."""
        if isinstance(number, FreeNumber):
            return self.node("Squeeze", self._computed(number))
        return self.constant(np.int64(number))

    def trial(self, add_nodes: Callable[["Graph"], str]) -> list[Any]:
        """The nodes and constants that `add_nodes` would add, in a form that can be compared."""
        scratch = Graph(self._taken)
        scratch.dtypes, scratch.names = dict(self.dtypes), self.names
        add_nodes(scratch)
        nodes = [node.SerializeToString() for node in scratch._nodes]
        return [*nodes, *scratch._constants.values()]

    def reduce(self, kind: str, x: str, axes: Sequence[int], keepdims: bool = False) -> str:
        """The "Sum", "Mean", "Max" or "Min" along `axes`."""
        if not axes:  # which to ONNX would mean all
            return x
        return self.node(f"Reduce{kind}", x, self.integers(axes), keepdims=int(keepdims))

    def pad(self, x: str, widths: Sequence[tuple[int, int]], fill: ArrayLike = 0) -> str:
        """`x` with `fill` around it. `widths` has a `(before, after)` for each axis."""
        # Unless a Pad lists its axes, ONNX Runtime before 1.31 moves its zeros into a pool's own
        # padding, which the pool ignores. If it lists only some, a Transpose before it fails.
        pads, axes = self.integers(np.transpose(widths).ravel()), self.integers(range(len(widths)))
        return self.node("Pad", x, pads, self.constant(fill, like=x), axes)

    def serialize(self, name: str, metadata: Mapping[str, str]) -> bytes:
        """The checked file, without the nodes and constants that no output needs."""
        helper = self.onnx.helper
        needed = {output.name for output in self._outputs}
        for node in reversed(self._nodes):
            if node.name in needed:
                needed.update(node.input)
        nodes = [node for node in self._nodes if node.name in needed]
        arrays = {key: array for key, array in self._constants.items() if key in needed}
        if sum(array.nbytes for array in arrays.values()) > MAX_BYTES:
            raise ExportError("to_onnx: the weights exceed the 2 GiB that one ONNX file can hold")
        constants = [self.onnx.numpy_helper.from_array(array, key) for key, array in arrays.items()]
        model = helper.make_model_gen_version(
            helper.make_graph(nodes, name, self._inputs, self._outputs, constants),
            opset_imports=[helper.make_opsetid("", OPSET)],
            producer_name="minidl",
        )
        helper.set_model_props(model, dict(metadata))
        content: bytes = model.SerializeToString()
        self.onnx.checker.check_model(content, full_check=True)
        return content

    def _new_name(self, stem: str) -> str:
        name = f"{stem}_{len(self.dtypes)}"
        while name in self._taken:
            name += "_"
        return name

    def _declaration(self, name: str, shape: Dimensions) -> Any:
        element = self.onnx.helper.np_dtype_to_tensor_dtype(self.dtypes[name])
        return self.onnx.helper.make_tensor_value_info(name, element, shape)


def _stored(dtype: DType) -> DType:
    """Every float becomes float32: ONNX Runtime has no float64 convolution."""
    return FLOAT32 if dtype.kind == "f" else dtype
