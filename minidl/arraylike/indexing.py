# mypy: disable-error-code="misc"
"""Reading parts of a Tensor with NumPy's keys: integers, slices, None, `...`, arrays and masks."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from minidl import dtypes
from minidl.ops.movement import Index
from minidl.tape.validation import is_tensor

if TYPE_CHECKING:
    from minidl.tensor import Tensor


class Indexing:
    """The part of Tensor that makes it a sequence."""

    def __getitem__(self: Tensor, key: Any) -> Tensor:
        return self.apply(Index(self._key(key)))

    def __len__(self: Tensor) -> int:
        return len(self._data)

    def __iter__(self: Tensor) -> Iterator[Tensor]:
        return (self[index] for index in range(len(self)))

    def _key(self: Tensor, key: Any) -> tuple[Any, ...]:
        """`key` as a tuple, in which each list or array is a private copy on our device."""
        parts = []
        for part in key if isinstance(key, tuple) else (key,):
            part = part.data if is_tensor(part) else part
            if dtypes.is_device_array(part):
                part = dtypes.new_array(part, None, self.device)
            elif isinstance(part, list | tuple | range | np.ndarray):
                indices = dtypes.new_array(part, None, "cpu")
                is_typed = indices.size or indices.dtype == bool  # NumPy takes [] for floats
                part = self.backend.asarray(indices if is_typed else indices.astype(int))
            parts.append(part)
        return tuple(parts)
