"""Plans: recorded ops, cut into stages so that the tape sees all that it would have seen."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from minidl.backend.base import TunedBackend
from minidl.backend.cpu.schedule import phases
from minidl.backend.program import Call, Program, Runner, Variable
from minidl.compiler.placeholders import Signature
from minidl.compiler.stages import Stage, replay
from minidl.core import Tensor

Recording = Sequence[tuple[Signature, tuple[int, ...]]]  # each op, with its inputs' slots


class Plan:
    """How a compiled model ran a call. Print it to see the stages, what was fused, and the bytes.

    `reason` says why the call ran op by op, or why a graph break cut it into several `parts`. It is
    empty if neither happened.
    """

    nbytes = property(lambda self: 0)  # that it keeps between calls

    def __init__(self, reason: str = "", parts: Sequence[Plan] = (), title: str = "") -> None:
        self.reason, self.parts, self.title = reason, parts, title

    def __repr__(self) -> str:
        return self._text(repr)

    def passes(self) -> str:
        """Each stage's calls after each of the compiler's passes."""
        return self._text(lambda part: part.passes())

    def _text(self, show: Callable[[Plan], str]) -> str:
        how = "in several parts" if self.parts else "op by op"
        title = f"{how}, because {self.reason}" if self.reason else self.title
        return "\n".join(filter(None, [title, *map(show, self.parts)])) or "nothing to compute"


class OpByOp(Plan):
    """Runs recorded ops one at a time. `wanted` are the slots of the results that are needed."""

    def __init__(self, recording: Recording, wanted: Collection[int], reason: str = "") -> None:
        super().__init__(reason)
        self.ops: list[Call] = []
        self.inputs: list[Variable] = []
        results: list[Variable] = []
        for signature, slots in recording:
            for slot, (shape, dtype, needs_grad) in zip(slots, signature.inputs, strict=True):
                if -slot > len(self.inputs):
                    self.inputs.append(Variable(shape, False, "", dtype, needs_grad))
            operands = [results[slot] if slot >= 0 else self.inputs[-1 - slot] for slot in slots]
            for shape, dtype, needs_grad in signature.results:
                results.append(Variable(shape, False, f"t{len(results)}", dtype, needs_grad))
            self.ops.append(Call(signature.op, operands, results[-len(signature.results) :]))
        self.wanted = {slot: results[slot] for slot in wanted}

    def run(self, inputs: Sequence[Tensor]) -> dict[int, Tensor]:
        """The wanted results, by their slots."""
        tensors = replay(self.ops, dict(zip(self.inputs, inputs, strict=True)))
        return {slot: tensors[y] for slot, y in self.wanted.items()}


class StagedPlan(Plan):
    """The same ops, in stages. `names` has the name of each input that the model owns."""

    def __init__(
        self, ops: OpByOp, names: Sequence[str | None], backend: TunedBackend, is_stock: bool
    ) -> None:
        super().__init__()
        self.inputs, self.wanted, self.backend = ops.inputs, ops.wanted, backend
        self._given: list[Variable] = []
        for x, name in zip(self.inputs, names, strict=True):
            x.name = name or (f"input{len(self._given)}" if x.shape else "number")
            self._given += [x] if x.shape and not name else []

        self.stages: list[Stage] = []
        needed = set(self.wanted.values())
        for group in _groups(ops.ops, needed):
            self.stages.insert(0, Stage(group, needed, backend, is_stock))
            needed.update(self.stages[0].inputs)
        calls = [Call(stage.run, stage.inputs, stage.results) for stage in self.stages]
        self._run = Runner(Program(calls, self.inputs, list(self.wanted.values())), backend)

    @property
    def nbytes(self) -> int:
        return sum(x.kernel.nbytes for stage in self.stages for x in stage.segments)

    def run(self, inputs: Sequence[Tensor]) -> dict[int, Tensor]:
        """The wanted results, by their slots."""
        return dict(zip(self.wanted, self._run(*inputs), strict=True))

    def __repr__(self) -> str:
        inputs = ", ".join(f"{x.dtype} {x.shape}" for x in self._given) or "the weights"
        lines = [f"plan for {inputs} on {self.backend.name}, which holds {self.nbytes:,} bytes"]
        for stage in self.stages:
            kept = sum(x.size * x.dtype.itemsize for x in stage.kept)
            lines.append(f"stage of {', '.join(call.name for call in stage.ops)}")
            lines += [f"  kept for backward: {kept:,} bytes"] if kept else []
            for title, program in zip(("forward", "backward"), stage.programs, strict=True):
                lines += [f"  {title}", *_listed(program, stage.segments)] if program.calls else []
        return "\n".join(lines)

    def passes(self) -> str:
        lines = []
        for number, stage in enumerate(self.stages, start=1):
            for name, calls in stage.passes.items():
                lines += [f"stage {number}, after {name}"] if calls else []
                lines += [f"    {call}" for call in calls]
        return "\n".join(lines)


def _groups(ops: Sequence[Call], wanted: Collection[Variable]) -> list[list[Call]]:
    """The ops of each stage, from the last stage to the first. Unused ops are left out.

    An op ends a stage if anyone holds its result, or if it leads to two stages. So each stage has
    one result, and a gradient, a hook or an unused head behaves as it does op by op.
    """
    groups: dict[Call, list[Call]] = {}  # by their last op
    leads_to: dict[Variable, set[Call]] = {}
    for call in reversed(ops):
        ends = {end for y in call.outputs for end in leads_to.get(y, ())}
        if not (ends or any(y in wanted for y in call.outputs)):
            continue
        end = ends.pop() if len(ends) == 1 and call.outputs[0] not in wanted else call
        groups.setdefault(end, []).insert(0, call)
        for x in call.inputs:
            leads_to.setdefault(x, set()).add(end)
    return list(groups.values())


def _listed(program: Program, segments: Collection[Call]) -> list[str]:
    """The calls, with those of a segment indented, and a line where its threads meet."""
    lines = []
    for call in program.calls:
        if call not in segments:
            lines.append(f"    {call}")
            continue
        chunks, has_images = call.kernel.program.chunks, False
        lines.append(f"    together, with the batch in {chunks} chunk{'s' * (chunks > 1)}:")
        for phase in phases(call.kernel.program.calls):
            if has_images and any(inner.per_image for inner in phase):
                lines.append("      (the threads meet)")
            has_images |= any(inner.per_image for inner in phase)
            lines += [f"      {inner}" for inner in phase]
    return lines
