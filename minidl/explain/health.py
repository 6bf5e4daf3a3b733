"""`health`: what one batch shows about a model's activations, units and gradients."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from minidl._support.extras import MissingExtraError
from minidl.compiler.tracer import Value
from minidl.core import BackwardPass, Node, Operand, Tensor, seed
from minidl.core.ops import activations, arithmetic, convolution, elementwise, movement
from minidl.core.ops.losses import CrossEntropy
from minidl.explain.drawing import bar_chart
from minidl.explain.recorder import Recorder, dtype_and_device, multiply_adds, trial
from minidl.explain.tables import Report, Table
from minidl.nn.functional import cross_entropy
from minidl.nn.module import Layer, Module

_ADVICE = {
    "not finite": "Run the batch inside minidl.detect_anomaly() to find the first op.",
    "unscaled input": "This layer gets large numbers. Divide pixels by 255, or standardise them.",
    "faint input": "What this layer gets hardly varies. Were the pixels divided by 255 twice?",
    "one class": "The whole batch has the same label. Shuffle the data.",
    "softmax before the loss": "cross_entropy has its own softmax. Give it the raw scores.",
    "activation before the loss": "It limits the scores. End the model with its last weights.",
    "no activation": "Weighted layers in a row are one linear map. Put a ReLU between them.",
    "identical filters": "Equal filters or units compute the same. Start from random weights.",
    "high loss": "Far worse than guessing. Check the size of the input and of the weights.",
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
_CAUSES = {"unscaled input", "faint input", "identical filters"}
_CAUSES |= {"weights too small", "weights too large"}
_SCALE_PROBLEMS = {"saturated", "vanishing", "vanishing signal", "exploding", "exploding signal"}
# Around the layers' default of 0.58, Xavier's 1 and Kaiming's 1.41.
_LEAST_GAIN, _MOST_GAIN = 0.35, 3
_HUGE_WEIGHT = 0.5  # the root mean square is 1 after randn, and 0.58 after rand
_FAINT_INPUT, _LARGE_INPUT = 0.005, 10  # pixels from 0 to 1 vary by 0.1 to 0.3
_LOSS_MARGIN = 2  # above ln(classes): the right class gets a seventh of a guess's probability
_FLAT = 0.99  # beyond this part of its range, tanh or sigmoid has 2% of its steepest slope
_ACTIVATIONS = elementwise.ReLU, elementwise.Tanh, elementwise.Sigmoid, activations.Activation


class Signal(NamedTuple):
    """One layer's output: its `mean` and `std`, and the `grad_norm` of the loss's gradient there.

    `variation` is its standard deviation from sample to sample, to which a bias adds nothing.
    `saturated` is the fraction on the flat ends of a tanh or a sigmoid, and otherwise None.
    """

    name: str
    is_weighted: bool
    mean: float
    std: float
    variation: float
    saturated: float | None
    grad_norm: float | None = None


class Units(NamedTuple):
    """One use of a ReLU: of its `total` channels or features, the `dead` were zero throughout."""

    name: str
    total: int
    dead: list[int]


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
    classes: int | None = None  # if the loss is a cross-entropy

    def plot(self) -> Any:
        """Each layer's output and the gradient there: a Matplotlib figure, or without it an SVG."""
        from minidl.explain import plots

        try:
            return plots.signals(self.signals)
        except MissingExtraError:
            rows = [(x.name, x.std, x.grad_norm or 0) for x in self.signals]
            return bar_chart(rows, "Standard deviation of the output", "Norm of the gradient there")

    def _table(self) -> Table:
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
            row.append(", ".join(x.kind for x in self.problems if x.name == row[0]))
        header = ["name", "weight rms", "gradient rms", "mean", "std", "gradient norm"]
        header += ["dead or flat", "problem"]
        loss = f"loss {self.loss:.4g}"
        if self.classes:
            loss += f" (guessing among {self.classes} classes gives {math.log(self.classes):.4g})"
        return Table(header, rows, header[1:-1], [loss, *self._advice()])

    def _advice(self) -> list[str]:
        kinds = {problem.kind for problem in self.problems}
        if kinds & _CAUSES:  # the rest follows from these, so other cures mislead
            kinds -= {*_SCALE_PROBLEMS, "high loss"}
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

    It names the classic slips, such as unscaled pixels or a softmax before the cross-entropy.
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
    are_fractions = 0 < dead <= 1 and 0 <= vanishing < 1 and 0 < saturated <= 1
    if not (are_fractions and exploding > 0 and drift > 1):
        raise ValueError(
            "health: dead, vanishing and saturated must be fractions, exploding positive and drift "
            f"above 1, got {dead=}, {vanishing=}, {saturated=}, {exploding=} and {drift=}"
        )
    batch = _private_copy(x, model)
    with trial(model, keeps_arrays=True) as recorder:
        output = model(batch)
        names = _layer_names(recorder)  # before the loss adds its ops
        value = loss(output, y)
        if not isinstance(value, Tensor) or value.size != 1:
            got = f"shape {value.shape}" if isinstance(value, Tensor) else type(value).__name__
            raise ValueError(f"health: the loss must return a Tensor of one element, got {got}")
        nodes: dict[Value, Node] = {z: (z.record, 0) for z in names if z.record}
        start = seed(value) if value.requires_grad else {}
        grads = BackwardPass(start, [*model.parameters(), *nodes.values()], True).run()
        signals = [_signal(z, name, grads.get(nodes[z])) for z, name in names.items()]
        gradients = [
            Gradient(name, _rms(p), _rms(grads[p]) if p in grads else None, not p.requires_grad)
            for name, p in model.named_parameters()
        ]

    units = list(_units(recorder, names))
    weighted = [z for z in names if multiply_adds(z)]
    gains = {z.inputs[1].name: _gain(z) for z in weighted if z.inputs[1] in recorder.parameters}
    entropy = next((z for z in recorder.values if isinstance(z.op, CrossEntropy)), None)
    problems = [] if math.isfinite(value.item()) else [Problem("not finite", "loss")]
    problems += _layer_problems(weighted, names)
    problems += _loss_problems(entropy, names) if entropy else []
    problems += _gradient_problems(gradients, gains, vanishing, exploding)
    problems += _signal_problems(signals, saturated, drift)
    has_learnt = entropy is not None and _above_guessing(entropy) < -0.5
    problems += _weight_problems(gradients, gains, {x.kind for x in problems}, has_learnt)
    problems += [Problem("dead units", u.name) for u in units if len(u.dead) >= dead * u.total]
    classes = entropy.inputs[0].shape[1] if entropy else None
    return Health(value.item(), gradients, units, problems, signals, classes)


def _private_copy(x: Operand, model: Module) -> Tensor:
    """A Tensor's copy as it is; an array's on the model's device, floats in the model's dtype."""
    dtype, device = dtype_and_device("health", model)
    batch = Tensor(x, device=x.device if isinstance(x, Tensor) else device)
    if batch.size == 0:
        raise ValueError(f"health: the batch is empty, with shape {batch.shape}")
    return batch if isinstance(x, Tensor) or batch.dtype.kind != "f" else batch.astype(dtype)


# Measuring


def _layer_names(recorder: Recorder) -> dict[Value, str]:
    """The results of the weighted ops and of the activations, each with a name of its own."""
    names = {}
    for y, callers in recorder.callers.items():
        if multiply_adds(y) or (isinstance(y.op, _ACTIVATIONS) and math.prod(y.shape)):
            assert y.source is not None
            layers = [call for call in callers if call.name and isinstance(call.module, Layer)]
            names[y] = f"{type(y.op).__name__.lower()} at {y.source.place}"
            if layers:
                names[y] = f"{layers[-1].name}: {type(layers[-1].module).__name__}"
    uses = list(names.values())
    for index, (y, name) in enumerate(names.items()):
        if uses.count(name) > 1:
            names[y] += f" (use {uses[: index + 1].count(name)})"
    return names


def _signal(result: Value, name: str, grad: Tensor | None) -> Signal:
    y = np.atleast_1d(np.asarray(result.array, np.float64))
    saturated = None
    if isinstance(result.op, elementwise.Tanh | elementwise.Sigmoid):
        centred = y if isinstance(result.op, elementwise.Tanh) else 2 * y - 1
        saturated = float(np.mean(abs(centred) > _FLAT))
    spread = float(y.mean()), float(y.std()), math.sqrt(y.var(axis=0).mean())
    grad_norm = None if grad is None else _rms(grad) * math.sqrt(grad.size)
    return Signal(name, multiply_adds(result) > 0, *spread, saturated, grad_norm)


def _gain(result: Value) -> float:
    """The factor by which a weighted op scales noise."""
    fan_in = multiply_adds(result) / math.prod(result.shape)
    return _rms(result.inputs[1].array) * math.sqrt(fan_in)


def _units(recorder: Recorder, names: dict[Value, str]) -> Iterator[Units]:
    """Each ReLU's units. They lie along the axis of the last convolution or matrix product."""
    axes: dict[Value | None, int] = {}
    for y in recorder.values:
        axis = next((axes[x] for x in [*y.inputs, y.overwrites] if x in axes), None)
        match y.op:
            case convolution.Conv() | convolution.ConvTranspose():
                axis = 1
            case arithmetic.Linear() | arithmetic.MatMul():
                axis = -1
            case movement.Transpose(axes=order) if axis is not None:
                axis = order.index(axis % len(order)) - len(order)
        if axis is not None and -len(y.shape) <= axis < len(y.shape):
            axes[y] = axis
        is_gate = y.shape[2:] == (1, 1)  # in squeeze-and-excitation, many sound units are off
        if isinstance(y.op, elementwise.ReLU) and y in names and not is_gate:
            by_unit = np.moveaxis(np.atleast_2d(np.asarray(y.array)), axes.get(y, 1), 0)
            dead = [unit for unit, elements in enumerate(by_unit) if not elements.any()]
            yield Units(names[y], len(by_unit), dead)


def _rms(x: Any) -> float:
    array = x.numpy() if isinstance(x, Tensor) else x
    return math.sqrt(np.square(array, dtype=np.float64).sum() / max(array.size, 1))


def _above_guessing(entropy: Value) -> float:
    """The cross-entropy of a sample less ln(classes), whatever the reduction and class weights."""
    losses, targets = np.asarray(entropy.array), np.asarray(entropy.inputs[1].array)
    return float(losses.sum() / (targets.sum() or 1)) - math.log(targets.shape[1])


def _origin(value: Value) -> Value:
    """The value of which this one is only a rearrangement."""
    is_moved = isinstance(value.op, movement.Reshape | movement.Transpose)
    return _origin(value.inputs[0]) if is_moved else value


# Judging


def _layer_problems(weighted: list[Value], names: dict[Value, str]) -> Iterator[Problem]:
    for first in weighted[:1]:  # by now the model has done any scaling of its own
        x = np.atleast_1d(np.asarray(first.inputs[0].array, np.float64))
        if _rms(x) > _LARGE_INPUT:
            yield Problem("unscaled input", names[first])
        elif np.ptp(x, axis=0).any() and math.sqrt(x.var(axis=0).mean()) < _FAINT_INPUT:
            yield Problem("faint input", names[first])
    for y in weighted:
        # In a model that has activations, two weighted layers in a row are a deliberate bottleneck.
        if len(weighted) == len(names) and _origin(y.inputs[0]) in names:
            yield Problem("no activation", names[y])
        weight = y.inputs[1]
        # The labels tell the last layer's units apart, so that one may start at zero.
        if weight.name and weight.requires_grad and y is not weighted[-1]:
            axis = 1 if isinstance(y.op, convolution.ConvTranspose) else 0
            axis = -1 if isinstance(y.op, arithmetic.MatMul) else axis
            filters = np.moveaxis(np.asarray(weight.array), axis, 0)
            if len({one.tobytes() for one in filters}) <= 0.75 * len(filters):
                yield Problem("identical filters", weight.name)


def _loss_problems(entropy: Value, names: dict[Value, str]) -> Iterator[Problem]:
    scores, targets = (np.asarray(x.array) for x in entropy.inputs)  # both (N, classes)
    last = _origin(entropy.inputs[0])
    if scores.min(initial=0) >= 0 and np.allclose(scores.sum(axis=1), 1, atol=1e-3):
        yield Problem("softmax before the loss", "loss")
    elif last in names and not multiply_adds(last):
        yield Problem("activation before the loss", names[last])
    if _above_guessing(entropy) > _LOSS_MARGIN:
        yield Problem("high loss", "loss")
    if len(targets) >= 16 and (targets == targets[0]).all():  # fewer may be alike by chance
        yield Problem("one class", "loss")


def _weight_problems(
    gradients: list[Gradient], gains: dict[str, float], found: set[str], has_learnt: bool
) -> Iterator[Problem]:
    # Training makes sound weights large or small, so size alone counts only before it.
    is_suspect = bool(found & _SCALE_PROBLEMS) and not found & _CAUSES
    for name, rms, *_ in gradients:
        gain = gains.get(name, 1)
        if is_suspect and 0 < gain < _LEAST_GAIN:
            yield Problem("weights too small", name)
        elif gain > _MOST_GAIN and (is_suspect or (rms > _HUGE_WEIGHT and not has_learnt)):
            yield Problem("weights too large", name)


def _gradient_problems(
    gradients: list[Gradient], gains: dict[str, float], vanishing: float, exploding: float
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
        elif (rms if gains.get(name) else peak) < vanishing * max(layer_peaks.values()):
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
    for index, x in enumerate(layers):
        if x.std > drift * first.std > 0:
            yield Problem("exploding signal", x.name)
        elif 0 < x.variation < first.variation / drift:
            yield Problem("vanishing signal", x.name)
        # A gradient that reaches an earlier layer has not vanished, as beside a side branch.
        reaching = max(earlier.grad_norm or 0 for earlier in layers[: index + 1])
        if x.grad_norm and reaching < largest_gradient / drift:
            yield Problem("vanishing", x.name)
