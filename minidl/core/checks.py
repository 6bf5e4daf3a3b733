"""What guards the tape: a mistake in or around an op gets a clear message, not a wrong gradient."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from minidl.core.backends import is_device_array
from minidl.core.kernels import Array
from minidl.core.shapes import Shape, broadcasts

if TYPE_CHECKING:
    from typing_extensions import TypeIs

    from minidl.core.engine import Grads, Node, Op, Record
    from minidl.core.tensor import Operand, Tensor


def is_tensor(value: object) -> TypeIs[Tensor]:
    """`isinstance(value, Tensor)`, for the files on which Tensor itself is built."""
    return hasattr(value, "note_write")


def check_devices(op_name: str, tensors: Sequence[Tensor]) -> None:
    """Refuse tensors that live on different devices."""
    device = tensors[0].device
    for other in tensors[1:]:
        if other.device != device:
            raise RuntimeError(
                f"{op_name}: got tensors on both {device} and {other.device}. "
                f'Move one with .to("{other.device}"), or the model with model.to(...)'
            )


def raise_with_shapes(error: Exception, op: Op, inputs: Sequence[Tensor]) -> NoReturn:
    """Raise NumPy's complaint from inside `op.forward` again, with the op's name and shapes."""
    if type(error) not in (ValueError, IndexError):
        raise error
    shapes = " and ".join(str(x.shape) for x in inputs)
    raise type(error)(f"{type(op).__name__} of shape {shapes}: {error}") from error


def arrays_of(op: Op, output: Any) -> list[Array]:
    """What `op.forward` returned, as a list of arrays."""
    if isinstance(output, tuple) and output:
        return [_as_array(op, value) for value in output]
    return [_as_array(op, output)]


def _as_array(op: Op, value: Any) -> Any:
    if isinstance(value, np.ndarray) or is_device_array(value):
        return value
    if isinstance(value, np.generic | float | int):  # NumPy turns a 0-d result into a scalar
        return op.xp.asarray(value)
    raise TypeError(
        f"{type(op).__name__}.forward must return one array or a tuple of arrays, "
        f"got {type(value).__name__}"
    )


def seed(y: Tensor, gradient: Operand | None = None) -> dict[Node, Tensor]:
    """Where a backward pass starts: the node of `y`, with its checked gradient."""
    if y.node is None:
        raise RuntimeError(
            "backward: this tensor is not on the tape. Compute it outside no_grad, "
            "from a tensor with requires_grad=True"
        )
    if gradient is None:
        if y.size != 1:
            raise RuntimeError(
                f"backward: a tensor of shape {y.shape} is not a scalar. "
                "Pass a gradient of that shape, or reduce it first with .sum() or .mean()"
            )
        return {y.node: y.wrap(y.backend.xp.ones(y.shape, y.dtype))}
    gradient = y._operand(gradient).astype(y.dtype)
    check_devices("backward", [y, gradient])
    if gradient.shape != y.shape:
        raise ValueError(f"backward: the gradient has shape {gradient.shape}, the tensor {y.shape}")
    return {y.node: gradient}


def check_not_freed(record: Record) -> None:
    """Refuse a second backward pass through a record."""
    if record.op is None:
        raise RuntimeError(
            f"backward: an earlier backward pass has freed the record of {record.name}. "
            "Run the forward pass again, or give the earlier pass retain_graph=True"
        )


def incoming(record: Record, result_grads: Grads) -> Any:
    """The `grad` of `op.backward`. Of several results, those that were not used get zeros."""
    if len(result_grads) == 1:
        return result_grads[0]
    like = next(grad for grad in result_grads if grad is not None)
    return tuple(
        like.wrap(like.backend.xp.zeros(shape, dtype)) if grad is None else grad
        for grad, (shape, dtype) in zip(result_grads, record.result_types, strict=True)
    )


def outgoing(record: Record, returned: Any, wanted: Sequence[bool] | None) -> Grads:
    """What `op.backward` returned, as a Tensor for each `wanted` input that has a gradient."""
    grads = list(returned) if isinstance(returned, (tuple, list)) else [returned]
    if len(grads) != len(record.sources):
        raise RuntimeError(
            f"{record.name}.backward returned {len(grads)} gradients for "
            f"{len(record.sources)} inputs"
        )
    for index, grad in enumerate(grads):
        if grad is None or not (wanted[index] if wanted else record.sources[index] is not None):
            grads[index] = None
        else:
            grads[index] = grad() if callable(grad) else grad
            _check_gradient(record.name, grads[index], record.input_types[index][0])
    return grads


def _check_gradient(op_name: str, grad: Any, shape: Shape) -> None:
    if not is_tensor(grad):
        raise TypeError(
            f"{op_name}.backward must return Tensors, got {type(grad).__name__}. "
            "Compute with the Tensors that it is handed, not with their .data"
        )
    if grad.shape != shape and not broadcasts(shape, grad.shape):
        raise RuntimeError(
            f"{op_name}.backward returned a gradient of shape {grad.shape} for an input of shape "
            f"{shape}" + (". Is a transpose missing?" if grad.shape == shape[::-1] else "")
        )


# Writes in place. Records and writes take their times from one clock, so a value that a record
# saved is stale exactly if its memory was written later than the record was made.

clock = itertools.count()
_last_write: dict[int, int] = {}  # by the id of the array that owns the memory


def owner_of(array: Array) -> Array:
    """The array that owns the memory of `array`, which may be a view."""
    return array.base if isinstance(array.base, type(array)) else array


def note_write(array: Array) -> None:
    """Tell pending backward passes that `array`, and every view of its memory, has changed."""
    owner = owner_of(array)
    if id(owner) not in _last_write:
        weakref.finalize(owner, _last_write.pop, id(owner), None)
    _last_write[id(owner)] = next(clock)


def written_since(array: Array, time: int) -> bool:
    """Whether the memory of `array` was changed in place after `time`."""
    return _last_write.get(id(owner_of(array)), -1) > time


def saved_values(record: Record) -> list[Any]:
    """What the record's op is handed after `grad`. A stale value fails if it is read."""
    assert record.op is not None
    saved: list[Any] = [shape for shape, _ in record.input_types if record.op.saves == "shapes"]
    for position, x in enumerate(record.saved):
        if written_since(x._data, record.time):
            x = _stale(x, record.name)
        elif record.op.saves == "result" and position < len(record.result_types):
            x = x.detach()
            x._record_as(record, position)  # so that a second derivative flows through it
        saved.append(x)
    return saved


def refuse_stale(op_name: str) -> NoReturn:
    """Raise the error for a saved value that has been written to."""
    raise RuntimeError(
        f"backward: a value that {op_name} saved was changed in place after the forward "
        "pass. Call backward before the update, or change a copy"
    )


def _stale(tensor: Tensor, op_name: str) -> Any:
    refusal = property(lambda _: refuse_stale(op_name))
    return object.__new__(type("Stale", (type(tensor),), {"_data": refusal}))
