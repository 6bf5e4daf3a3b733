"""The exercise in which the learner writes the backward pass."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from minidl.core import Array, Record, Tensor, no_grad
from minidl.course.exercise import Check, Exercise, Mistake, refusal


@dataclass(eq=False)
class Value:
    """A vertex of the graph. `vjp` maps its gradient to one for each input. A leaf has none."""

    inputs: Sequence["Value"] = ()
    vjp: Callable[[Array], Sequence[Array]] = field(default=lambda grad: [], repr=False)


Node = Value  # released answers import it by this name


@dataclass(frozen=True)
class Graph:
    """Value 0 is the leaf x. Each later one is a weighted sum of the values that it lists."""

    sums: Sequence[tuple[int, ...]]
    is_weighted: bool = True  # or else each weight is 1

    def terms(self) -> list[list[tuple[int, int]]]:
        """For each sum, its `(weight, value)` pairs."""
        weights = itertools.count(2) if self.is_weighted else itertools.repeat(1)
        return [[(next(weights), value) for value in values] for values in self.sums]

    def __str__(self) -> str:
        names = ["x", *(f"t{index}" for index in range(1, len(self.sums))), "loss"]
        sides = [" + ".join(f"{w} * {names[x]}" for w, x in terms) for terms in self.terms()]
        return "\n".join(f"{name} = {side}" for name, side in zip(names[1:], sides, strict=True))


def small_graphs(is_weighted: bool) -> list[Graph]:
    """Every graph of up to four sums in which each value is used, the smallest first."""
    earlier = [range(n) for n in range(1, 5)]  # the values that each sum can read
    choices = [[*itertools.product(x), *itertools.product(x, x)] for x in earlier]
    graphs = [sums for size in range(1, 5) for sums in itertools.product(*choices[:size])]
    whole = [sums for sums in graphs if len(set(itertools.chain(*sums))) == len(sums)]
    whole.sort(key=lambda sums: sum(map(len, sums)))
    return [Graph(sums, is_weighted) for sums in whole]


def derivative(graph: Graph, grad: float) -> Array:
    """`grad` times that of the loss by x, carried forward through the sums."""
    slopes = [grad]
    for terms in graph.terms():
        slopes.append(sum(weight * slopes[value] for weight, value in terms))
    return np.array(slopes[-1])


def run(answer: Any, graph: Graph, grad: float, once: bool = False) -> Array:
    values, called = [Value()], set()

    def vjp_of(index: int, weights: list[int]) -> Callable[[Array], Sequence[Array]]:
        def vjp(grad: Array) -> Sequence[Array]:
            if once and index in called:
                raise Mistake(
                    "A value's vjp ran twice. The result is right, but the work doubles with each "
                    "fork in the graph. Let a value wait until its gradient is complete."
                )
            called.add(index)
            grad = np.asarray(grad)
            return [grad if weight == 1 else np.array(weight * grad) for weight in weights]

        return vjp

    for index, terms in enumerate(graph.terms()):
        values.append(Value([values[x] for _, x in terms], vjp_of(index, [w for w, _ in terms])))
    grads = answer(values[-1], np.array(grad))
    if not (isinstance(grads, dict) and values[0] in grads):
        raise refusal(grads, "a dict that has each leaf as a key")
    return np.asarray(grads[values[0]], float)


def backward_with(answer: Any, loss: Tensor) -> None:
    """Hand the tape's records to `answer` as Values, and store the gradients that it returns."""
    values: dict[Any, Value] = {}

    def value_of(source: Any) -> Value:
        if source not in values:
            values[source] = Value() if isinstance(source, Tensor) else result_of(source[0])
        return values[source]

    def result_of(record: Record) -> Value:
        wanted = [source is not None for source in record.sources]

        def vjp(grad: Array) -> list[Array]:
            grads = record.vjp([Tensor.wrap(np.asarray(grad))], wanted)
            return [x.data for x in itertools.compress(grads, wanted) if x is not None]

        return Value([value_of(x) for x in itertools.compress(record.sources, wanted)], vjp)

    root = value_of(loss.node)
    with no_grad():
        grads = answer(root, np.ones_like(loss.data))
    for source, node in values.items():
        if isinstance(source, Tensor):
            source.grad = Tensor(grads[node])


def graph_check(title: str, rule: str, is_weighted: bool = True, once: bool = False) -> Check:
    choices = {"graph": small_graphs(is_weighted), "grad": (1.0, 10.0)}
    hints = {"grad": "It is right while grad is 1. The loss's gradient is the grad that you get."}
    return Check(title, rule, choices, dict, derivative, partial(run, once=once), hints)


RULE = "A value that was used several times gets the sum, and only then passes its gradient on."
SHARING = "Add with a + b. With += you change an array that another value holds too."
BACKPROPAGATE = Exercise(
    "backpropagate",
    [
        graph_check("the gradient for x", RULE),
        graph_check("additions, which hand one array to both inputs", SHARING, is_weighted=False),
        graph_check("one turn for each value", RULE, once=True),
    ],
    lambda answer: {"backward": partial(backward_with, answer)},
)
