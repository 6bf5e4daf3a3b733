"""Solution 7: the backward pass."""

from minidl.backend import Array
from minidl.course.engine import Value


def backpropagate(loss: Value, grad: Array) -> dict[Value, Array]:
    """The gradient of each leaf, given `grad`, that of `loss`. Other values may be listed too.

    `value.inputs` lists the values that a value was made from, and is empty for a leaf.
    `value.vjp(grad)` takes a value's gradient, and returns a contribution for each of its inputs.
    """
    order: list[Value] = []  # each value after its inputs
    seen: set[Value] = set()

    def visit(value: Value) -> None:
        if value not in seen:
            seen.add(value)
            for source in value.inputs:
                visit(source)
            order.append(value)

    visit(loss)
    grads = {loss: grad}
    for value in reversed(order):
        for source, contribution in zip(value.inputs, value.vjp(grads[value]), strict=True):
            grads[source] = grads.get(source, 0) + contribution
    return grads
