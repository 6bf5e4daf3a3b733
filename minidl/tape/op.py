"""Op: a function on arrays, together with its vector-Jacobian product."""

from typing import Any, ClassVar, Literal

from minidl.backend import Backend
from minidl.tape.validation import is_tensor


class Op:
    """One differentiable step: `forward` on arrays, with its gradient in `backward`.

    An op's attributes are its settings. What it needs of one call, the tape keeps for it: `saves`
    says whether `backward` is handed the "inputs", the "result", the inputs' "shapes" or "nothing".
    The last `num_aux` results are auxiliary: they have no gradient, and `backward` is handed them
    last. `is_elementwise` says that each element of the result depends only on the same element of
    each broadcast input.

    >>> class Square(minidl.Op):
    ...     def forward(self, x):
    ...         return x * x
    ...     def backward(self, grad, x):
    ...         return 2 * x * grad
    >>> x = minidl.tensor(3.0, requires_grad=True)
    >>> Square()(x).backward()
    >>> x.grad.item()
    6.0
    """

    saves: ClassVar[Literal["inputs", "result", "shapes", "nothing"]] = "inputs"
    num_aux = 0
    is_elementwise: ClassVar[bool] = False
    backend: Backend  # set just before `forward` runs

    @property
    def xp(self) -> Any:
        """The array module for `forward`: NumPy or CuPy."""
        return self.backend.xp

    def forward(self, *arrays: Any, **_: Any) -> Any:
        """Compute an array, or a tuple of arrays, from the inputs' arrays without changing them."""
        raise NotImplementedError(f"{type(self).__name__} must define forward")

    def backward(self, *tensors: Any, **_: Any) -> Any:
        """The vector-Jacobian product: from `(grad, *saved)`, a gradient for each input.

        `grad` is the result's gradient, or a tuple of them for several results. Return Tensors,
        None for no gradient, or functions that are called only if their gradient is needed. The
        tape sums away axes that were broadcast. Use Tensor operations, so that the gradient can
        itself be differentiated.
        """
        raise NotImplementedError(f"{type(self).__name__} must define backward to be trained")

    def __call__(self, *inputs: Any) -> Any:
        """Run this op on the tape. Numbers and plain arrays may stand among the Tensors."""
        like = next(filter(is_tensor, inputs), None)
        if like is None:
            raise TypeError(f"{type(self).__name__}: needs a Tensor. Make one with minidl.tensor")
        return like._operand(inputs[0]).apply(self, *inputs[1:])

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a pickle takes the settings, and leaves the backend of the last call."""
        return {name: value for name, value in vars(self).items() if name != "backend"}
