"""`health`: what one batch shows about a model's units and gradients."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from minidl.explain.arguments import check_model, dtype_and_device
from minidl.explain.tables import Report, Table
from minidl.explain.units import UnitCounter, Units
from minidl.graph import snapshot
from minidl.nn.functional import cross_entropy
from minidl.nn.module import Module
from minidl.tape import BackwardPass, enable_grad
from minidl.tape.validation import seed
from minidl.tensor import Operand, Tensor

_ADVICE = {
    "not finite": "Run the batch inside minidl.detect_anomaly() to find the first op.",
    "no gradient": "The loss does not depend on these, or a detach or no_grad cuts them off.",
    "zero gradient": "Look for dead units or zero weights next to these.",
    "vanishing": "Try ReLU for sigmoid or tanh, normalisation, or skip connections.",
    "exploding": "Scale the data, use smaller weights, or clip with optim.clip_grad_norm.",
    "dead units": "Try a lower learning rate, normalisation, or LeakyReLU.",
}


class Gradient(NamedTuple):
    """The root mean square of a parameter and of its gradient, which is None if it got none."""

    name: str
    weight_rms: float
    grad_rms: float | None
    is_frozen: bool


class Problem(NamedTuple):
    """A `kind` of trouble, such as "vanishing", at the parameter or the ReLU called `name`."""

    kind: str
    name: str


@dataclass(frozen=True, repr=False)
class Health(Report):
    """The `problems` that one batch showed, and the measurements behind them."""

    loss: float
    gradients: list[Gradient]
    units: list[Units]
    problems: list[Problem]

    def _table(self) -> Table:
        kinds = {problem.name: problem.kind for problem in self.problems}
        rows = []
        for name, weight_rms, grad_rms, is_frozen in self.gradients:
            gradient = "frozen" if is_frozen else "none" if grad_rms is None else f"{grad_rms:.1e}"
            rows.append([name, f"{weight_rms:.1e}", gradient, "", kinds.get(name, "")])
        for name, total, dead in self.units:
            rows.append([name, "", "", f"{len(dead)} of {total}", kinds.get(name, "")])
        advice = [f"{kind}: {text}" for kind, text in _ADVICE.items() if kind in kinds.values()]
        header = ["name", "weight rms", "gradient rms", "dead units", "problem"]
        footer = [f"loss {self.loss:.4g}", *(advice or ["No problems found."])]
        return Table(header, rows, header[1:4], footer)


def health(
    model: Module,
    x: Operand,
    y: Any,
    loss: Callable[[Any, Any], Tensor] = cross_entropy,
    *,
    dead: float = 0.5,
    vanishing: float = 1e-5,
    exploding: float = 100.0,
) -> Health:
    """Run `loss(model(x), y)` forward and backward once, and report what looks wrong.

    A ReLU has a problem if the fraction `dead` of its units, or more, are zero on the whole batch.
    Gradients go by their root mean square: a layer's vanish below `vanishing` times the model's
    largest, and a parameter's explodes above `exploding`. The model stays as it was.

    >>> model = nn.Sequential(nn.Linear(2, 4), nn.ReLU(), nn.Linear(4, 3))
    >>> model[0].bias.data -= 100
    >>> minidl.explain.health(model, minidl.ones(1, 2), [0]).problems[-1]
    Problem(kind='dead units', name='1: ReLU')
    """
    check_model("health", model)
    if not (0 < dead <= 1 and 0 <= vanishing < 1 and exploding > 0):
        raise ValueError(
            "health: dead and vanishing must be fractions and exploding must be positive, "
            f"got dead={dead}, vanishing={vanishing} and exploding={exploding}"
        )
    batch = _private_copy(x, model)
    with snapshot(model), enable_grad(), np.errstate(all="ignore"):
        with UnitCounter(model) as counter:
            output = model(batch)
        value = loss(output, y)
        if not isinstance(value, Tensor) or value.size != 1:
            got = f"shape {value.shape}" if isinstance(value, Tensor) else type(value).__name__
            raise ValueError(f"health: the loss must return a Tensor of one element, got {got}")
        gradients = _gradients(model, value)

    units = _numbered(counter.units)
    problems = [] if math.isfinite(value.item()) else [Problem("not finite", "loss")]
    problems += _gradient_problems(gradients, vanishing, exploding)
    problems += [Problem("dead units", u.name) for u in units if len(u.dead) >= dead * u.total]
    return Health(value.item(), gradients, units, problems)


def _private_copy(x: Operand, model: Module) -> Tensor:
    """A Tensor's copy as it is; an array's on the model's device, floats in the model's dtype."""
    dtype, device = dtype_and_device(model)
    batch = Tensor(x, device=x.device if isinstance(x, Tensor) else device)
    if batch.size == 0:
        raise ValueError(f"health: the batch is empty, with shape {batch.shape}")
    return batch if isinstance(x, Tensor) or batch.dtype.kind != "f" else batch.astype(dtype)


def _gradients(model: Module, loss: Tensor) -> list[Gradient]:
    start = seed(loss) if loss.requires_grad else {}
    grads = BackwardPass(start, model.parameters(), retain_graph=True).run()
    return [
        Gradient(name, _rms(p), _rms(grads[p]) if p in grads else None, not p.requires_grad)
        for name, p in model.named_parameters()
    ]


def _rms(tensor: Tensor) -> float:
    return math.sqrt(np.square(tensor.numpy(), dtype=np.float64).sum() / max(tensor.size, 1))


def _numbered(units: list[Units]) -> list[Units]:
    """`units` with names that tell the uses of one ReLU apart."""
    names = [use.name for use in units]
    return [
        use._replace(name=f"{use.name} (use {names[: index + 1].count(use.name)})")
        if names.count(use.name) > 1
        else use
        for index, use in enumerate(units)
    ]


def _gradient_problems(
    gradients: list[Gradient], vanishing: float, exploding: float
) -> Iterator[Problem]:
    # A bias in front of BatchNorm has next to no gradient in a sound model. So a small gradient
    # is a problem only if the others of its layer are small too.
    layer_peaks: dict[str, float] = {}
    for name, _, rms, _ in gradients:
        layer = name.rpartition(".")[0]
        finite_rms = rms if rms is not None and math.isfinite(rms) else 0
        layer_peaks[layer] = max(layer_peaks.get(layer, 0), finite_rms)

    for name, _, rms, is_frozen in gradients:
        peak = layer_peaks[name.rpartition(".")[0]]
        if is_frozen:
            continue
        if rms is None:
            yield Problem("no gradient", name)
        elif not math.isfinite(rms):
            yield Problem("not finite", name)
        elif rms > exploding:
            yield Problem("exploding", name)
        elif rms == 0 and (peak == 0 or not name.endswith("bias")):
            yield Problem("zero gradient", name)
        elif peak < vanishing * max(layer_peaks.values()):
            yield Problem("vanishing", name)
