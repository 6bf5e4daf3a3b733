"""minidl's own layers ask for the same ops each time, so their `forward` can be skipped."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from minidl.compiler.placeholders import Effect, Placeholder, Recorder, Type, is_ours
from minidl.compiler.plan import StagedPlan
from minidl.core import Tensor
from minidl.core.ops.elementwise import Dropout
from minidl.nn import Module


def take_effect(effects: Sequence[Effect], results: dict[int, Tensor]) -> None:
    """Let the effects that were put off happen, now that the `results` are there."""
    for effect, arguments in effects:
        effect(*[results[x] if isinstance(x, int) else x for x in arguments])


class Shortcut(NamedTuple):
    """A call of our own layers, ready to be repeated on another input."""

    plan: StagedPlan
    inputs: list[Tensor | None]  # with None for the argument, and for dropout's masks
    masks: dict[int, Any]  # by each one's place among the inputs: the Signature of its dropout
    effects: Sequence[Effect]
    slot: int

    @classmethod
    def of(cls, recorder: Recorder, plan: StagedPlan, x: Any, slot: int) -> Self:
        masks = {-1 - slots[1]: each for each, slots in recorder.ops if type(each.op) is Dropout}
        inputs = [None if y is x or i in masks else y for i, y in enumerate(recorder.inputs)]
        return cls(plan, inputs, masks, recorder.effects, slot)

    def run(self, x: Tensor) -> Tensor:
        inputs = [x if y is None else y for y in self.inputs]
        for place, signature in self.masks.items():
            inputs[place] = signature.op.draw_mask(*signature.inputs[0][:2], x)
        results = self.plan.run(inputs)
        take_effect(self.effects, results)
        return results[self.slot]


describe = operator.attrgetter("_data.shape", "_data.dtype", "_data.__class__", "_requires_grad")
_inherited = operator.attrgetter("__class__.forward", "training")
_PLAIN = type(None), bool, int, float, str, frozenset, np.generic


class OurLayers:
    """Whether a model holds only minidl's layers and plain values, and whether any has changed."""

    def __init__(self, model: Module) -> None:
        self._modules: list[Module] = []
        self._tensors: list[Tensor] = []
        self._boxes: dict[int, Any] = {}  # the lists, and the values of each layer's attributes
        self.are_all = self._collect(model)
        self.tensor_ids = set(map(id, self._tensors))
        self._values = list(itertools.chain(*self._boxes.values()))
        self._state = self._current_state()

    def _collect(self, value: Any) -> bool:
        if isinstance(value, Tensor):
            self._tensors.append(value)
            return type(value) is not Placeholder
        if id(value) in self._boxes or isinstance(value, _PLAIN):
            return True
        if hasattr(type(value), "_planner"):  # a compiled module
            return self._collect(value._planner.model)
        if type(value).__module__.startswith("minidl.") and isinstance(value, Module):
            self._modules.append(value)
            self._boxes[id(value)] = vars(value).values()
            return is_ours(value.forward) and all(map(self._collect, vars(value).values()))
        if type(value) is list:
            self._boxes[id(value)] = value
        return type(value) in (list, tuple) and all(map(self._collect, value))

    def _current_state(self) -> list[Any]:
        lengths = map(len, self._boxes.values())
        return [*lengths, *map(_inherited, self._modules), *map(describe, self._tensors)]

    def are_unchanged(self) -> bool:
        """Whether they still hold the very same values, and their tensors have the same types."""
        values = itertools.chain.from_iterable(self._boxes.values())
        return all(map(operator.is_, values, self._values)) and self._current_state() == self._state


class Excerpt(NamedTuple):
    """What a call of such layers has added to a recording, to add it again at the same place."""

    layers: OurLayers
    ops: list[Any]
    inputs: list[Tensor]
    results: list[Any]
    effects: list[Effect]
    output: tuple[int, Type, bool]  # its slot, its type, and whether it is a view

    @classmethod
    def record(cls, recorder: Recorder, layer: Module, x: Placeholder) -> tuple[Any, Self | None]:
        """Call `layer`. It has no excerpt if it reads a value, draws a mask or shares a weight."""
        lists: list[Any] = [recorder.ops, recorder.inputs, recorder.results, recorder.effects]
        layers, starts = OurLayers(layer), list(map(len, lists))
        if not layers.are_all:
            return None, None
        y = layer.forward(x)
        ops, inputs, results, effects = (each[n:] for each, n in zip(lists, starts, strict=True))
        is_whole = recorder.is_pure and type(y) is Placeholder and y._slot >= starts[2]
        if not is_whole or any(isinstance(signature.op, Dropout) for signature, _ in ops):
            return y, None
        if any(-starts[1] <= slot < 0 for _, slots in ops for slot in slots):
            return y, None
        output = y._slot, y._type, y._is_shared
        return y, cls(layers, ops, inputs, [lambda: None] * len(results), effects, output)

    def replay(self, recorder: Recorder, x: Placeholder) -> Placeholder | None:
        """The layer's result, or None if the excerpt does not apply."""
        if not (self.layers.are_unchanged() and recorder.take_inputs(self.inputs)):
            return None
        recorder.ops += self.ops
        recorder.results += self.results
        for effect, arguments in self.effects:
            recorder.add_effect(effect, arguments)
        slot, kind, is_view = self.output
        y = recorder.placeholder(kind, slot)
        if is_view:
            x._is_shared = y._is_shared = True
        return y
