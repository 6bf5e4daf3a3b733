"""Plans as text."""

from collections.abc import Sequence
from typing import Any

from minidl.backend.cpu.schedule import phases
from minidl.backend.program import Call, Program
from minidl.compiler.stages import Stage
from minidl.compiler.tracing import Node, Trace


def overview(trace: Trace, steps: Sequence[Node | Stage], backend: str, nbytes: int) -> str:
    """Each step of a plan, with the calls of each stage."""
    inputs = ", ".join(f"{x.dtype} {x.shape}" for x in trace.arguments)
    lines = [f"plan for {inputs} on {backend}, which holds {nbytes:,} bytes"]
    for step in steps:
        if isinstance(step, Node):
            call = f"{_names(step.results)} = {step.name}({_names(step.inputs)})"
            lines.append(f"by itself, as no stage covers it: {call}")
            continue
        kept = sum(x.size for x in step.kept) * step.inputs[0].dtype.itemsize
        lines.append(f"stage of {', '.join(node.name for node in step.nodes)}")
        lines.append(
            f"  chunks of the batch: {step.forward.chunks}. Kept for backward: {kept:,} bytes"
        )
        lines += _program("forward", step.forward) + _program("backward", step.backward)
    return "\n".join(lines)


def _program(title: str, program: Program) -> list[str]:
    """The calls, with a line where the threads meet between two that work on images."""
    lines, has_images = [f"  {title}"] if program.calls else [], False
    for phase in phases(program.calls):
        if has_images and any(call.per_image for call in phase):
            lines.append("    (the threads meet)")
        has_images |= any(call.per_image for call in phase)
        lines += _listed(phase)
    return lines


def passes(steps: Sequence[Node | Stage]) -> str:
    """The calls of each stage after each pass."""
    lines = []
    for number, stage in enumerate([step for step in steps if isinstance(step, Stage)], start=1):
        for name, calls in stage.passes.items():
            lines += [f"stage {number}, after {name}", *_listed(calls)] if calls else []
    return "\n".join(lines)


def _names(values: Sequence[Any]) -> str:
    return ", ".join(value.name or "constant" for value in values)


def _listed(calls: Sequence[Call]) -> list[str]:
    return [f"    {call}" for call in calls]
