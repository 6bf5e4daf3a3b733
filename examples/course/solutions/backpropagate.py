"""Solution 7: the backward pass."""

from minidl.backend import Array
from minidl.course.engine import Node


def backpropagate(loss: Node, grad: Array) -> dict[Node, Array]:
    """The gradient of each leaf, given `grad`, that of `loss`. Other nodes may be listed too.

    `node.inputs` lists the nodes that a node was made from, and is empty for a leaf.
    `node.vjp(grad)` takes a node's gradient, and returns a contribution for each of its inputs.
    """
    order: list[Node] = []  # each node after its inputs
    seen: set[Node] = set()

    def visit(node: Node) -> None:
        if node not in seen:
            seen.add(node)
            for source in node.inputs:
                visit(source)
            order.append(node)

    visit(loss)
    grads = {loss: grad}
    for node in reversed(order):
        for source, contribution in zip(node.inputs, node.vjp(grads[node]), strict=True):
            grads[source] = grads.get(source, 0) + contribution
    return grads
