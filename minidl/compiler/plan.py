"""A plan: the stages of a trace, and the other ops between them, ready to run on new tensors."""

from collections.abc import Sequence
from typing import Any

from minidl.backend.program import Linker
from minidl.compiler import report
from minidl.compiler.guards import describe
from minidl.compiler.nesting import unflatten
from minidl.compiler.stage_op import CompiledStage
from minidl.compiler.stages import Stage, group
from minidl.compiler.tracing import Node, Obstacle, Trace
from minidl.core import engine
from minidl.core.engine import enable_grad, no_grad
from minidl.core.ops.elementwise import Dropout
from minidl.core.tensor import Tensor


class Plan:
    """How a compiled model ran a call. Print it to see the stages, what was fused, and the bytes.

    `reason` says why the whole call ran op by op, and is empty if it did not.
    """

    def __init__(self, reason: str) -> None:
        self.reason, self.nbytes = reason, 0

    def __repr__(self) -> str:
        return f"op by op, because {self.reason}"

    def passes(self) -> str:
        """Each stage's kernel calls after each of the compiler's passes."""
        return str(self)


class StagedPlan(Plan):
    """The plan of a forward pass that could be traced. `holds` keeps its key's objects alive."""

    def __init__(self, trace: Trace, backend: Linker, holds: object) -> None:
        super().__init__("")
        self.trace, self.backend, self._holds = trace, backend, holds
        unnamed = [value for node in trace.nodes for value in node.results if not value.name]
        for number, value in enumerate(unnamed):
            value.name = f"t{number}"

        self.steps: list[Node | Stage] = []
        needed = {*trace.outputs, *(x for effect in trace.effects for x in effect.inputs)}
        self._last_uses: list[set[Any]] = []  # of each step, so that inference can let go of them
        for step in reversed(group(trace.nodes)):
            self.steps.insert(0, Stage(step, needed, backend) if isinstance(step, list) else step)
            self._last_uses.insert(0, set(self.steps[0].inputs) - needed)
            needed.update(self.steps[0].inputs)

        stages = [step for step in self.steps if isinstance(step, Stage)]
        programs = [x for stage in stages for x in (stage.run_forward, stage.run_backward) if x]
        self.draws = any(isinstance(node.function, Dropout) for node in trace.nodes)
        self._others = [x for value, x in trace.held.items() if not value.name]  # not the model's
        self._other_types = list(map(describe, self._others))
        self.nbytes = sum(x.nbytes for x in [*programs, *(x._data for x in self._others)])

    def __repr__(self) -> str:
        return report.overview(self.trace, self.steps, self.backend.name, self.nbytes)

    def passes(self) -> str:
        return report.passes(self.steps)

    def run(self, arguments: Sequence[Tensor]) -> Any:
        """What `forward` would return. An Obstacle comes before any change to the model."""
        if list(map(describe, self._others)) != self._other_types:
            raise Obstacle("a tensor from outside the model has changed its shape or its type")
        tensors = self.trace.held | dict(zip(self.trace.arguments, arguments, strict=True))
        for step, last_uses in zip(self.steps, self._last_uses, strict=True):
            inputs = [tensors[value] for value in step.inputs]
            tensors.update(zip(step.results, _run(step, inputs), strict=False))
            for value in last_uses:
                del tensors[value]
        for effect in self.trace.effects:
            effect.function(*[tensors[value] for value in effect.inputs])
        return unflatten(self.trace.structure, map(tensors.__getitem__, self.trace.outputs))


def _run(step: Node | Stage, inputs: list[Tensor]) -> Sequence[Tensor]:
    if step.is_recorded != engine.grad_mode.is_enabled:
        with enable_grad() if step.is_recorded else no_grad():
            return _run(step, inputs)
    output = (CompiledStage(step) if isinstance(step, Stage) else step.function)(*inputs)
    results = output if isinstance(output, tuple) else (output,)
    if isinstance(step, Node) and _types(results) != _types(step.results):
        raise Obstacle(f"the shape of {step.name}'s result depends on its input's values")
    return results


def _types(values: Sequence[Any]) -> list[Any]:
    return [(value.shape, value.dtype) for value in values]
