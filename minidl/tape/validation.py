"""Checks on what goes into and comes out of an op, so that a mistake gets a clear message."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from minidl.dtypes import is_device_array
from minidl.shapes import Shape, broadcasts

if TYPE_CHECKING:
    from typing_extensions import TypeIs

    from minidl.tape.engine import Grads, Node, Record
    from minidl.tape.op import Op
    from minidl.tensor import Operand, Tensor


def is_tensor(value: object) -> TypeIs[Tensor]:
    """`isinstance(value, Tensor)`, for the files on which Tensor itself is built."""
    return hasattr(value, "note_write")


def check_devices(op_name: str, tensors: Sequence[Tensor]) -> None:
    """Refuse tensors that live on different devices."""
    first = tensors[0]
    for other in tensors[1:]:
        if type(other._data) is not type(first._data) and other.device != first.device:
            raise RuntimeError(
                f"{op_name}: got tensors on both {first.device} and {other.device}. "
                f'Move one with .to("{other.device}"), or the model with model.to(...)'
            )


def forward(op: Op, inputs: Sequence[Tensor]) -> Tensor | tuple[Tensor, ...]:
    """`op.forward` on the inputs' arrays, with each array that it returns as a Tensor."""
    check_devices(type(op).__name__, inputs)
    try:
        output = op.forward(*[x._data for x in inputs])
    except (ValueError, IndexError) as error:
        if type(error) not in (ValueError, IndexError):
            raise
        shapes = " and ".join(str(x.shape) for x in inputs)
        raise type(error)(f"{type(op).__name__} of shape {shapes}: {error}") from error
    if isinstance(output, tuple) and output:
        return tuple([inputs[0].wrap(_as_array(op, array)) for array in output])
    return inputs[0].wrap(_as_array(op, output))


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
