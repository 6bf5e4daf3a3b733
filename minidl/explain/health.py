"""`health`: what one batch shows about a model's activations, units and gradients."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np

from minidl.compiler.snapshot import snapshot
from minidl.core.checks import seed
from minidl.core.engine import BackwardPass, enable_grad
from minidl.core.tensor import Operand, Tensor
from minidl.explain.recorder import (
    Signal,
    SignalRecorder,
    UnitCounter,
    Units,
    check_model,
    dtype_and_device,
)
from minidl.explain.tables import Report, Table
from minidl.nn.functional import cross_entropy
from minidl.nn.module import Module

_ADVICE = {
    "not finite": "Run the batch inside minidl.detect_anomaly() to find the first op.",
    "no gradient": "The loss does not depend on these, or a detach or no_grad cuts them off.",
    "zero gradient": "Look for dead units or zero weights next to these.",
    "weights too small": "The initialisation shrinks the signal. Try nn.init.kaiming_normal_.",
    "weights too large": "The initialisation blows the signal up. Try nn.init.kaiming_normal_.",
    "saturated": "These units sit where their slope is nearly zero. Shrink what goes into them.",
    "vanishing signal": "These outputs hardly depend on the input any more.",
    "exploding signal": "These outputs have grown from layer to layer.",
    "vanishing": "Try normalisation, skip connections, or ReLU where there is a sigmoid or a tanh.",
    "exploding": "Scale the data, use smaller weights, or clip with optim.clip_grad_norm.",
    "dead units": "Try a lower learning rate, normalisation, or LeakyReLU.",
}
_CAUSES = {"weights too small", "weights too large"}
_SCALE_PROBLEMS = {"saturated", "vanishing", "vanishing signal", "exploding", "exploding signal"}
# Around the layers' default of 0.58, Xavier's 1 and Kaiming's 1.41.
_LEAST_GAIN, _MOST_GAIN = 0.35, 3

Named = TypeVar("Named", Units, Signal)


class Gradient(NamedTuple):
    """The root mean square of a parameter and of its gradient, which is None if it got none."""

    name: str
    weight_rms: float
    grad_rms: float | None
    is_frozen: bool


class Problem(NamedTuple):
    """A `kind` of trouble, such as "vanishing", at the parameter or the layer called `name`."""

    kind: str
    name: str


@dataclass(frozen=True, repr=False)
class Health(Report):
    """The `problems` that one batch showed, and the measurements behind them."""

    loss: float
    gradients: list[Gradient]
    units: list[Units]
    problems: list[Problem]
    signals: list[Signal] = field(default_factory=list)

    def plot(self) -> Any:
        """A Matplotlib figure of each layer's output, and of the gradient there."""
        from minidl.explain import plots

        return plots.signals(self.signals)

    def _table(self) -> Table:
        kinds: dict[str, list[str]] = {}
        for kind, name in self.problems:
            kinds.setdefault(name, []).append(kind)
        rows = []
        for name, weight_rms, grad_rms, is_frozen in self.gradients:
            gradient = "frozen" if is_frozen else "none" if grad_rms is None else f"{grad_rms:.1e}"
            rows.append([name, f"{weight_rms:.1e}", gradient, "", "", "", ""])
        dead = {name: f"{len(units)} of {total}" for name, total, units in self.units}
        for x in self.signals:
            off = dead.get(x.name, "" if x.saturated is None else f"{x.saturated:.0%}")
            norm = "" if x.grad_norm is None else f"{x.grad_norm:.1e}"
            rows.append([x.name, "", "", f"{x.mean:.1e}", f"{x.std:.1e}", norm, off])
        for row in rows:
            row.append(", ".join(kinds.get(row[0], [])))
        header = ["name", "weight rms", "gradient rms", "mean", "std", "gradient norm"]
        header += ["dead or flat", "problem"]
        return Table(header, rows, header[1:-1], [f"loss {self.loss:.4g}", *self._advice()])

    def _advice(self) -> list[str]:
        kinds = {problem.kind for problem in self.problems}
        if kinds & _CAUSES:  # the rest follows from the initialisation, so other cures mislead
            kinds -= _SCALE_PROBLEMS
        advice = [f"{kind}: {text}" for kind, text in _ADVICE.items() if kind in kinds]
        return advice or ["No problems found."]


def health(
    model: Module,
    x: Operand,
    y: Any,
    loss: Callable[[Any, Any], Tensor] = cross_entropy,
    *,
    dead: float = 0.5,
    vanishing: float = 1e-5,
    exploding: float = 100.0,
    saturated: float = 0.5,
    drift: float = 1000.0,
) -> Health:
    """Run `loss(model(x), y)` forward and backward once, and report what looks wrong.

    A ReLU has a problem if the fraction `dead` of its units, or more, are zero on the whole batch.
    Gradients go by their root mean square: a layer's vanish below `vanishing` times the model's
    largest, and a parameter's explodes above `exploding`. A tanh or a sigmoid has a problem if the
    fraction `saturated` of its outputs lie on its flat ends. A layer's output, or the gradient
    there, may shrink or grow by the factor `drift` on its way. The model stays as it was.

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
    if not (0 < saturated <= 1 and drift > 1):
        raise ValueError(
            "health: saturated must be a fraction and drift must be above 1, "
            f"got saturated={saturated} and drift={drift}"
        )
    batch = _private_copy(x, model)
    with snapshot(model), enable_grad(), np.errstate(all="ignore"):
        with UnitCounter(model) as counter, SignalRecorder(model) as recorder:
            output = model(batch)
        value = loss(output, y)
        if not isinstance(value, Tensor) or value.size != 1:
            got = f"shape {value.shape}" if isinstance(value, Tensor) else type(value).__name__
            raise ValueError(f"health: the loss must return a Tensor of one element, got {got}")
        records = list(recorder.signals)  # the backward pass runs ops too
        with recorder:
            gradients = _gradients(model, value)

    units = _numbered(counter.units)
    gains = {name: recorder.gains.get(id(p)) for name, p in model.named_parameters()}
    signals = _numbered([recorder.signals[record] for record in records])
    problems = [] if math.isfinite(value.item()) else [Problem("not finite", "loss")]
    problems += _gradient_problems(gradients, gains, vanishing, exploding)
    problems += _signal_problems(signals, saturated, drift)
    if any(problem.kind in _SCALE_PROBLEMS for problem in problems):
        problems += _initialisation_problems(gains)
    problems += [Problem("dead units", u.name) for u in units if len(u.dead) >= dead * u.total]
    return Health(value.item(), gradients, units, problems, signals)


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


def _numbered(units: list[Named]) -> list[Named]:
    """`units` with names that tell the uses of one layer apart."""
    names = [use.name for use in units]
    return [
        use._replace(name=f"{use.name} (use {names[: index + 1].count(use.name)})")
        if names.count(use.name) > 1
        else use
        for index, use in enumerate(units)
    ]


def _gradient_problems(
    gradients: list[Gradient], gains: dict[str, float | None], vanishing: float, exploding: float
) -> Iterator[Problem]:
    # A bias in front of BatchNorm has next to no gradient in a sound model. So outside a
    # weight matrix, a small gradient is a problem only if the others of its layer are small too.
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
        elif (rms if gains[name] else peak) < vanishing * max(layer_peaks.values()):
            yield Problem("vanishing", name)


def _signal_problems(signals: list[Signal], saturated: float, drift: float) -> Iterator[Problem]:
    layers = [x for x in signals if x.is_weighted]
    if not layers:
        return
    # A last sigmoid that is sure of its answer is no fault.
    for x in signals[: signals.index(layers[-1])]:
        if x.saturated is not None and x.saturated >= saturated:
            yield Problem("saturated", x.name)
    first, largest_gradient = layers[0], max(x.grad_norm or 0 for x in layers)
    for x in layers:
        if x.std > drift * first.std > 0:
            yield Problem("exploding signal", x.name)
        elif 0 < x.variation < first.variation / drift:
            yield Problem("vanishing signal", x.name)
        if x.grad_norm and x.grad_norm < largest_gradient / drift:
            yield Problem("vanishing", x.name)


def _initialisation_problems(gains: dict[str, float | None]) -> Iterator[Problem]:
    for name, gain in gains.items():
        if gain and gain < _LEAST_GAIN:
            yield Problem("weights too small", name)
        elif gain and gain > _MOST_GAIN:
            yield Problem("weights too large", name)
