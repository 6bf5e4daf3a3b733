"""Exercise 7: the backward pass.

Check it with: python examples/course/check.py backpropagate
"""

from minidl.backend import Array
from minidl.course.engine import Value


def backpropagate(loss: Value, grad: Array) -> dict[Value, Array]:
    """The gradient of each leaf, given `grad`, that of `loss`. Other values may be listed too.

    `value.inputs` lists the values that a value was made from, and is empty for a leaf.
    `value.vjp(grad)` takes a value's gradient, and returns a contribution for each of its inputs.
    """
    raise NotImplementedError
