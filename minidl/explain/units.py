"""Counts the dead units of each ReLU in one forward pass."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from minidl.graph.notes import Notes
from minidl.graph.source import users_line
from minidl.nn.activations import ReLU
from minidl.nn.module import Module
from minidl.ops import convolution, elementwise, linear, movement
from minidl.tape import Observer, Record
from minidl.tensor import Tensor


class Units(NamedTuple):
    """One use of a ReLU: of its `total` channels or features, the `dead` were zero throughout."""

    name: str
    total: int
    dead: list[int]


class UnitCounter(Observer):
    """Hooks into `model` for good, so use it inside a `snapshot`."""

    def __init__(self, model: Module) -> None:
        self.units: list[Units] = []
        self._unit_axes: Notes[int] = Notes()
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
            case linear.Linear() | linear.MatMul():
                return -1
            case movement.Transpose(axes=order) if axis is not None:
                return order.index(normalize_axis_index(axis, len(order))) - len(order)
        return axis
