"""Fusion: passes that rewrite a call together with the call that makes its input.

Each rule is handed such a pair, where nothing else uses the value between them. It returns the
calls that take their place, or None.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

from minidl.backend.program import Call, Variable

Rule: TypeAlias = Callable[[Call, Call], list[Call] | None]


def fold_batch_norm(first: Call, second: Call) -> list[Call] | None:
    """With fixed statistics BatchNorm scales and shifts, and the layer's own weights can do that."""
    if first.kernel not in ("conv", "linear") or second.kernel != "batch_norm":
        return None
    x, weight, *bias = first.inputs
    folded = [Variable(weight.shape, False), Variable(weight.shape[:1], False)]
    return [
        Call("fold_batch_norm", [weight, *second.inputs[1:], *bias], folded),
        replace(first, inputs=[x, *folded], outputs=second.outputs),
    ]


def pool_before_relu(first: Call, second: Call) -> list[Call] | None:
    """ReLU keeps the order of its inputs, so it can wait until pooling has left fewer of them."""
    if (first.kernel, second.kernel) != ("relu", "max_pool"):
        return None
    y, argmax = second.outputs
    maxima = Variable(y.shape, True)
    return [
        replace(second, inputs=first.inputs, outputs=[maxima, argmax]),
        Call("relu", [maxima], [y]),
    ]


def pool_before_bias(first: Call, second: Call) -> list[Call] | None:
    """So can a convolution's bias."""
    if (first.kernel, len(first.inputs), second.kernel) != ("conv", 3, "max_pool"):
        return None
    *inputs, bias = first.inputs
    return [replace(first, inputs=inputs), replace(second, inputs=[*second.inputs, bias])]


def fuse_relu(first: Call, second: Call) -> list[Call] | None:
    """A kernel can apply a ReLU as it stores its result."""
    can = first.kernel in ("conv", "linear", "max_pool", "add", "add_bias", "batch_norm")
    if not can or second.kernel != "relu":
        return None
    outputs = [*second.outputs, *first.outputs[1:]]
    return [replace(first, outputs=outputs, settings=first.settings | {"relu": True})]


def rules(needs_gradients: bool) -> list[Rule]:
    """The passes, in their order. Backward would need the weights as they were before folding."""
    return [
        *([] if needs_gradients else [fold_batch_norm]),
        pool_before_relu,
        pool_before_bias,
        fuse_relu,
    ]


def rewrite(calls: Sequence[Call], outputs: Sequence[Variable], rule: Rule) -> list[Call]:
    """One pass: apply `rule` wherever it fits."""
    uses = Counter([*outputs, *(x for call in calls for x in call.inputs)])
    done: list[Call] = []
    for call in calls:
        x = call.inputs[0]
        maker = next((other for other in reversed(done) if other.outputs[0] is x), None)
        if maker and uses[x] == 1 and (fused := rule(maker, call)):
            done.remove(maker)
            done += fused
        else:
            done.append(call)
    return done
