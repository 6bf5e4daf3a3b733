"""What a plan takes for granted about a model, as a key that changes when any of it does."""

import itertools
import operator
import types
from collections.abc import Hashable
from random import Random
from typing import Any

import numpy as np

from minidl.core.tensor import Tensor
from minidl.nn import Module

DEPTH = 2  # of the attributes that are watched inside other objects, such as a configuration
LARGEST_ARRAY = 1 << 20  # bytes of a NumPy attribute, all of which are compared at every call

describe = operator.attrgetter("_data.shape", "_data.dtype", "_data.__class__", "_requires_grad")
_OPAQUE = type, types.ModuleType, types.FunctionType
_CONTAINERS = list, tuple, set, dict


class Attributes:
    """Every value that a model holds, at the time that this was made. They count by identity."""

    def __init__(self, model: Module) -> None:
        self.tensors: list[Tensor] = []
        self.obstacle = ""  # why no plan can stand for this model
        self._arrays: list[Any] = []
        self._boxes: dict[int, Any] = {}  # lists, sets and the values of dicts, as they now are
        self._collect(model, DEPTH, is_foreign=False)
        self._values = list(itertools.chain(*self._boxes.values()))  # kept, so that no id is reused
        self._ids = self._current_ids()

    def _collect(self, value: Any, depth: int, is_foreign: bool) -> None:
        if isinstance(value, Tensor):
            self.tensors.append(value)
        elif isinstance(value, np.ndarray | np.random.Generator | np.random.RandomState | Random):
            if getattr(value, "nbytes", np.inf) <= LARGEST_ARRAY:
                self._arrays.append(value)
            else:
                self.obstacle = f"the model holds a {type(value).__name__}, which may change unseen"
        elif id(value) not in self._boxes and depth and not isinstance(value, _OPAQUE):
            if isinstance(value, Module):
                depth, is_foreign = DEPTH, False
                if value._hooks:
                    self.obstacle = f"{type(value).__name__} has a hook, which must see every call"
            elif not isinstance(value, _CONTAINERS):
                is_foreign = True
            box = value if isinstance(value, _CONTAINERS) else getattr(value, "__dict__", ())
            items = box.values() if isinstance(box, dict) else box
            if isinstance(box, list | set | dict):
                self._boxes[id(value)] = items
            for item in list(items):
                self._collect(item, depth - is_foreign, is_foreign)

    def _current_ids(self) -> tuple[int, ...]:
        boxes = self._boxes.values()
        return *map(len, boxes), *map(id, itertools.chain.from_iterable(boxes))

    def are_current(self) -> bool:
        """Whether the model still holds the very same values."""
        return self._current_ids() == self._ids

    def key(self) -> Hashable:
        """Those values, with the tensors' types and the arrays' contents."""
        return self._ids, *map(describe, self.tensors), *[x.tobytes() for x in self._arrays]
