"""Gradients as values: `grad` for reverse mode, and `jvp` for forward mode."""

from collections.abc import Callable, Sequence

import numpy as np

from minidl.core import engine
from minidl.core.checks import seed
from minidl.core.functions.creation import zeros_like
from minidl.core.tensor import Operand, Tensor, as_float


def grad(
    y: Tensor,
    inputs: Tensor | Sequence[Tensor],
    create_graph: bool = False,
    *,
    gradient: Operand | None = None,
    retain_graph: bool = False,
) -> tuple[Tensor, ...]:
    """The gradients of `y` with respect to `inputs`, each of its input's shape. `.grad` is left.

    With `create_graph` they are on the tape, and can be differentiated in turn. `gradient` has the
    shape of `y`, and may be left out if that holds one element. An unused input gets zeros.

    This is the vector-Jacobian product. `retain_graph` keeps what the records saved, for another
    pass.

    >>> x = minidl.tensor(2.0, requires_grad=True)
    >>> (first,) = minidl.grad(x**3, [x], create_graph=True)
    >>> first.item(), minidl.grad(first, [x])[0].item()
    (12.0, 12.0)
    """
    if not isinstance(y, Tensor):
        raise TypeError(f"grad: y must be one Tensor, got {type(y).__name__}")
    inputs = [inputs] if isinstance(inputs, Tensor) else list(inputs)
    nodes = []
    for position, x in enumerate(inputs):
        if not isinstance(x, Tensor) or x.node is None:
            raise RuntimeError(f"grad: input {position} is not a Tensor with requires_grad=True")
        nodes.append(x.node)

    start = seed(y, gradient)
    grads = engine.BackwardPass(start, nodes, retain_graph, create_graph).run() if nodes else {}

    results = []
    for x, node in zip(inputs, nodes, strict=True):
        with engine.enable_grad() if create_graph else engine.no_grad():
            result = grads[node].copy() if node in grads else zeros_like(x)
        # A constant gradient can be differentiated too. The answer is zero.
        result.requires_grad = create_graph
        results.append(result)
    return tuple(results)


def jvp(
    f: Callable[..., Tensor], inputs: Sequence[Operand], tangents: Sequence[Operand]
) -> tuple[Tensor, Tensor]:
    """`f(*inputs)`, and its Jacobian-vector product with `tangents`: `(f(x), J v)`.

    Each tangent has its input's shape. Both results have the shape of `f(x)`, and are off the tape.
    """
    if isinstance(inputs, Tensor) or isinstance(tangents, Tensor):
        raise TypeError("jvp: pass the inputs and the tangents as tuples: jvp(f, (x,), (v,))")
    xs = [as_float(x).detach() for x in inputs]
    if not xs or [x.shape for x in xs] != [np.shape(v) for v in tangents]:
        raise ValueError(
            f"jvp: the tangents have shapes {[np.shape(v) for v in tangents]}, "
            f"but the inputs have {[x.shape for x in xs]}"
        )
    with engine.enable_grad():
        for x in xs:
            x.requires_grad = True
        y = f(*xs)
        if not isinstance(y, Tensor):
            raise TypeError(f"jvp: f must return one Tensor, got {type(y).__name__}")
        if not y.requires_grad:
            return y, zeros_like(y)
        # Backward gives u J for any u. That is linear in u, so the gradient of u J v in u is J v.
        u = zeros_like(y)
        u.requires_grad = True
        rows = grad(y, xs, create_graph=True, gradient=u)
        products = [(row * v).sum() for row, v in zip(rows, tangents, strict=True)]
        (tangent,) = grad(sum(products[1:], products[0]), [u])
    return y.detach(), tangent
