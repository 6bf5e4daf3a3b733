"""A running average of a model's weights."""

import copy
from collections.abc import Mapping
from typing import Any

from minidl.core.checks import check_devices
from minidl.nn import Module, Parameter
from minidl.nn.functional import checks


class EMA:
    """Keeps a frozen copy of `model`, as `.model`, whose weights follow the original's slowly.

    Call `update()` after each optimiser step: `average = decay * average + (1 - decay) * weight`.
    The average starts from the weights as they are now, and forgets them in about `1 / (1 - decay)`
    steps. Buffers, such as running statistics, are copied. Polyak and Juditsky (1992).
    """

    def __init__(self, model: Module, decay: float = 0.999) -> None:
        if not isinstance(model, Module):
            raise TypeError(f"EMA: expected a Module, got {type(model).__name__}")
        self.decay, self._source = checks.fraction("EMA", "decay", decay), model
        self.model = copy.deepcopy(model).freeze().eval()

    def update(self) -> None:
        """Move the average towards the model's current weights."""
        averages = dict(self.model.named_parameters() + self.model.named_buffers())
        sources = dict(self._source.named_parameters() + self._source.named_buffers())
        shapes = [(name, x.shape) for name, x in averages.items()]
        if shapes != [(name, x.shape) for name, x in sources.items()]:
            raise ValueError(
                "EMA: the model's weights have other names or shapes now. Make a new EMA"
            )
        for name, average in averages.items():
            check_devices("EMA", [average, sources[name]])
            values = sources[name].data.astype(average.dtype, copy=False)
            if isinstance(average, Parameter) and average.dtype.kind == "f":
                average.backend.move_towards(average.data, values, 1 - self.decay)
            else:
                average.data[...] = values
            average.note_write()

    def state_dict(self) -> dict[str, Any]:
        """A snapshot of the "decay" and the averaged "model"."""
        return {"decay": self.decay, "model": self.model.state_dict()}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Go back to a `state_dict`."""
        if saved.keys() != {"decay", "model"}:
            raise ValueError('EMA: expected a state with "decay" and "model"')
        self.model.load_state_dict(saved["model"])
        self.decay = float(saved["decay"])
