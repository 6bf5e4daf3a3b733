"""Functions that see, and may replace, a tensor's gradient during a backward pass."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from minidl.tape import observers
from minidl.tape.validation import is_tensor

if TYPE_CHECKING:
    from minidl.tape.engine import Node
    from minidl.tensor import Tensor


@dataclass(eq=False)
class Hook:
    """A hook on a gradient. `remove` takes it off, and so does leaving a `with` block."""

    function: Callable[[Tensor], Any] | None = None
    retains: weakref.ref[Tensor] | None = None  # a tensor that wants this gradient as its `.grad`

    def remove(self) -> None:
        """Stop calling this hook."""
        self.function = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def add(tensor: Tensor, hook: Hook) -> Hook:
    """Attach `hook` to the leaf or the record, either of which may outlive a recorded `tensor`."""
    if tensor.node is None:
        raise RuntimeError("this tensor gets no gradient: it has requires_grad=False")
    observers.access(tensor)
    holder = vars(tensor.record or tensor).setdefault("_hooks", {})
    holder[tensor._position] = [*(h for h in on(tensor.node) if h.function or h.retains), hook]
    return hook


def on(node: Node) -> list[Hook]:
    """The hooks of `node`, oldest first."""
    holder, position = node if isinstance(node, tuple) else (node, 0)
    return holder._hooks.get(position, []) if hasattr(holder, "_hooks") else []


def call(hooks: list[Hook], grad: Tensor) -> Tensor:
    """`grad` after the hooks have seen it."""
    for function in [hook.function for hook in hooks if hook.function]:
        own = grad.copy()  # other tensors may have been handed the same gradient
        changed = function(own)
        if changed is not None and not (is_tensor(changed) and changed.shape == grad.shape):
            got = f"shape {changed.shape}" if is_tensor(changed) else type(changed).__name__
            raise TypeError(f"a hook must return None or a Tensor of shape {grad.shape}, got {got}")
        grad = own if changed is None else changed.astype(grad.dtype)
    return grad
