"""A call that would only ask for the same ops again goes straight to their plan."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from minidl.compiler.dependencies import Dependencies, is_plain_tensor
from minidl.compiler.placeholders import Effect, Recorder
from minidl.compiler.plan import StagedPlan
from minidl.core import Tensor
from minidl.core.checks import owner_of
from minidl.core.ops.elementwise import Dropout


def take_effect(effects: Sequence[Effect], results: dict[int, Tensor]) -> None:
    """Let the effects that were put off happen, now that the `results` are there."""
    for effect, arguments in effects:
        effect(*[results[x] if isinstance(x, int) else x for x in arguments])


class Shortcut(NamedTuple):
    """A call of a model, ready to be repeated on another input."""

    plan: StagedPlan
    inputs: list[Tensor | None]  # with None for the argument, and for dropout's masks
    masks: dict[int, Any]  # by each one's place among the inputs: the Signature of its dropout
    effects: Sequence[Effect]
    slot: int

    @classmethod
    def of(
        cls, recorder: Recorder, known: Dependencies, x: Tensor, y: Tensor, slot: int
    ) -> Self | None:
        """The call from `x` to `y`, which had that `slot`. None if it cannot be repeated."""
        plan, given = recorder.plans[0], {id(x): x, **known.tensors}
        used = [*recorder.inputs, *(t for _, some in recorder.effects for t in some)]
        # What `forward` has made is used again as a constant, so nobody else may write to it.
        made = [t for t in used if isinstance(t, Tensor) and id(t) not in given]
        writable = {id(owner_of(t._data)) for t in [y, *given.values()]}
        if any(t.requires_grad or id(owner_of(t._data)) in writable for t in made):
            return None
        if not (isinstance(plan, StagedPlan) and is_plain_tensor(x) and known.are_unchanged()):
            return None
        masks = {-1 - slots[1]: each for each, slots in recorder.ops if type(each.op) is Dropout}
        inputs = [None if t is x or i in masks else t for i, t in enumerate(recorder.inputs)]
        return cls(plan, inputs, masks, recorder.effects, slot)

    def run(self, x: Tensor) -> Tensor:
        inputs = [x if y is None else y for y in self.inputs]
        for place, signature in self.masks.items():
            inputs[place] = signature.op.draw_mask(*signature.inputs[0][:2], x)
        results = self.plan.run(inputs)
        take_effect(self.effects, results)
        return results[self.slot]
