"""Exercise 7: the backward pass.

Check it with: python examples/course/check.py backpropagate
"""

from minidl.backend import Array
from minidl.course.engine import Node


def backpropagate(loss: Node, grad: Array) -> dict[Node, Array]:
    """The gradient of each leaf, given `grad`, that of `loss`. Other nodes may be listed too.

    `node.inputs` lists the nodes that a node was made from, and is empty for a leaf.
    `node.vjp(grad)` takes a node's gradient, and returns a contribution for each of its inputs.
    """
    raise NotImplementedError
