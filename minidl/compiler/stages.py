"""Stages: runs of ops that the planner knows. Each becomes two programs, and one op on the tape."""

import itertools
from collections.abc import Collection, Iterator, Sequence

from minidl.backend.program import Call, Linker, Program, Variable
from minidl.compiler import fusion
from minidl.compiler.gradients import Backward
from minidl.compiler.lowering import LIGHT, image_inputs, lower
from minidl.compiler.tracer import Value
from minidl.compiler.tracing import Node


def group(nodes: Sequence[Node]) -> list[Node | list[Node]]:
    """The nodes in an order that can run, with each stage's in a list."""
    steps: list[Node | list[Node]] = []
    stage: list[Node] = []
    inside: set[Value] = set()
    for node in nodes:
        count, needs_stage = image_inputs(node), not inside.isdisjoint(node.inputs)
        has_its_weights = inside.isdisjoint(node.inputs[count:])  # before the stage begins
        joins = bool(count and stage) and _is_alike(node, stage[0]) and has_its_weights
        if isinstance(node.function, LIGHT) and not (joins and needs_stage):
            count, joins = 0, False
        if stage and not joins and (count or needs_stage):
            steps.append(stage)
            stage, inside = [], set()
        if count:
            stage.append(node)
            inside.update(node.results)
        else:  # if the open stage does not lead to it, it can go first
            steps.append(node)
    return [*steps, stage] if stage else steps


def _is_alike(node: Node, other: Node) -> bool:
    a, b = node.inputs[0], other.inputs[0]
    return (a.shape[0], a.dtype, node.is_recorded) == (b.shape[0], b.dtype, other.is_recorded)


class Stage:
    """The programs that turn `inputs` into `results`, and the results' gradients into theirs.

    `passes` holds the calls after each pass that changed them.
    """

    def __init__(self, nodes: list[Node], needed: Collection[Value], backend: Linker) -> None:
        self.nodes, self.is_recorded = nodes, nodes[0].is_recorded
        variables: dict[tuple[Value, bool], Variable] = {}

        def find(value: Value, per_image: bool) -> Variable:
            new = Variable(value.shape, per_image, value.name)
            return variables.setdefault((value, per_image), new)

        calls = [call for node in nodes for call in lower(node, find)]
        made = {value for node in nodes for value in node.results}
        inputs = {x: value for (value, _), x in variables.items() if value not in made}
        outputs = {
            y: value for (value, _), y in variables.items() if value in made and value in needed
        }
        # The tape takes the results that have a gradient first.
        given = {
            y: Variable(y.shape, True, f"d{y.name}") for y in outputs if outputs[y].requires_grad
        }
        self.outputs = [*given, *(y for y in outputs if y not in given)]
        self.inputs, self.results = list(inputs.values()), [outputs[y] for y in self.outputs]
        self.variables, self.given = list(inputs), list(given.values())

        numbers = itertools.count()
        self.passes = {"lowering": _named(calls, numbers)}
        for rule in fusion.rules(needs_gradients=bool(given)):
            if (fused := fusion.rewrite(calls, self.outputs, rule)) != calls:
                self.passes[rule.__name__] = calls = _named(fused, numbers)
        backward = Backward(calls, [x for x in inputs if inputs[x].requires_grad], given)
        self.passes["gradients"] = _named(backward.calls, numbers)
        self.grads = [backward.grads.get(x) for x in inputs]
        self._link(calls, backward.calls, backend)

    def _link(self, forward: list[Call], backward: list[Call], backend: Linker) -> None:
        computed = {y for call in backward for y in call.outputs}
        read = dict.fromkeys(x for call in backward for x in call.inputs if x not in computed)
        outside = {*self.variables, *self.outputs, *self.given}
        self.kept = [x for x in read if x not in outside]  # from forward for backward
        # Results that backward reads come twice, as the tape watches auxiliary ones for writes.
        self.watched = [y for y in self.outputs[: len(self.given)] if y in read]

        dtype, private = self.inputs[0].dtype, frozenset(self.kept)
        chunks = backend.count_chunks([*forward, *backward], dtype)
        results = [*self.outputs, *self.kept]
        self.forward = Program(forward, self.variables, results, chunks, private)
        grads = list(dict.fromkeys(x for x in self.grads if x in computed))
        self.backward = Program(backward, list(read), grads, chunks, private)
        self.run_forward = backend.link(self.forward, dtype)
        self.run_backward = backend.link(self.backward, dtype) if backward else None


def _named(calls: list[Call], numbers: Iterator[int]) -> list[Call]:
    """Name the results that have no name yet, so that the calls can be printed."""
    for call in calls:
        for y in call.outputs:
            y.name = y.name or f"u{next(numbers)}"
    return calls
