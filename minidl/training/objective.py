"""What training and evaluation share: a model's mode, and the way from a batch to its figures."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from minidl import nn
from minidl._support.containers import map_leaves
from minidl.core import Tensor, backend_for, get_backend, no_grad, use_backend
from minidl.data import DataLoader
from minidl.nn import functional as F
from minidl.training.distributed import World
from minidl.training.metrics import Metrics, Sums, Tally, default_metrics, scores_in, weighted
from minidl.training.progress import progress_bar

Loss: TypeAlias = Callable[[Any, Any], Any]  # of (output, target)
StepFunction: TypeAlias = Callable[[Any, Any], Any]  # of (model, batch): the `step` of `fit`

_RESERVED_NAMES = "epoch", "loss", "seconds", "lr", "step_losses"
VOID_LABEL = 255  # by custom, that of a mask's pixels to ignore


@dataclass
class Objective:
    """`loss(model(x), y)`, or else `step(model, batch)`, and the `metrics` beside it."""

    op: str
    loss: Loss
    step: StepFunction | None
    metrics: Mapping[str, Loss] | None
    _has_checked_targets: bool = False

    def __post_init__(self) -> None:
        if self.step is not None and self.loss is not F.cross_entropy:
            raise ValueError(f"{self.op}: step computes the loss, so pass either step or loss")
        if not callable(self.step or self.loss):
            raise TypeError(f"{self.op}: loss and step are functions, such as F.mse_loss")
        given = {} if self.metrics is None else self.metrics
        if not (isinstance(given, Mapping) and all(map(callable, given.values()))):
            raise TypeError(f'{self.op}: metrics is a dict of functions, such as {{"dice": dice}}')
        for name in given:
            if name in _RESERVED_NAMES or not isinstance(name, str):
                raise ValueError(f"{self.op}: a metric cannot be called {name!r}")

    def __call__(self, model: nn.Module, batch: Any, samples: int) -> tuple[Tensor, Sums]:
        """The batch's mean loss, and the sums to report: none, if all its labels are ignored."""
        if self.step is None:
            x, target = self._pair(batch)
            output = model(x)
            self._check_default_loss(output, target)
            means = {"loss": self.loss(output, target)}
        else:
            means, output, target = self._run_step(self.step, model, batch)
        loss = means["loss"]
        if not isinstance(loss, Tensor):
            raise TypeError(f"{self.op}: the loss must be a Tensor, got {type(loss).__name__}")
        if _has_only_ignored_labels(loss, scores_in(output), batch if target is None else target):
            return loss, {}
        with no_grad():
            means |= {name: metric(output, target) for name, metric in (self.metrics or {}).items()}
        sums = {name: weighted(name, mean, samples) for name, mean in means.items()}
        return loss, default_metrics(self.loss, output, target) | sums

    def measure(
        self, model: nn.Module, loader: DataLoader, world: World, progress: bool
    ) -> Metrics:
        """The means over all of `loader`, in inference mode. The ranks take the batches in turn."""
        seed = world.epoch_seed(loader) if loader.is_random else 0
        plan = loader.plan(seed)[world.rank :: world.size]
        tally, convert = Tally(), converter_for(model)
        bar = progress_bar("evaluate", len(plan), progress and world.rank == 0)
        with running(model, training=False), no_grad(), bar:
            for rows, batch in zip(plan, loader.fetch(plan), strict=True):
                tally.add(self(model, convert(batch), len(rows))[1])
                bar.update()
        return Tally(world.gather(tally.totals())).metrics()

    def _run_step(self, step: StepFunction, model: nn.Module, batch: Any) -> tuple[Sums, Any, Any]:
        """The named means, and the output and the target as far as they are known."""
        result = step(model, batch)
        if isinstance(result, tuple) and len(result) in (2, 3):
            loss, output, *target = result
            last = batch[-1] if isinstance(batch, tuple) else batch
            return {"loss": loss}, output, target[0] if target else last
        means = dict(result) if isinstance(result, Mapping) else {"loss": result}
        if "loss" not in means:
            raise ValueError(f'{self.op}: the dict from step needs a "loss", but has {list(means)}')
        if not self.metrics:
            return means, None, None
        if not (isinstance(batch, tuple) and len(batch) == 2 and batch[1] is not None):
            raise ValueError(f"{self.op}: for metrics, step must return (loss, output, target)")
        with running(model, training=False), no_grad():
            return means, model(batch[0]), batch[1]

    def _pair(self, batch: Any) -> tuple[Any, Any]:
        fix = "pass step=lambda model, batch: loss"
        if not (isinstance(batch, tuple) and len(batch) == 2):
            raise ValueError(f"{self.op}: the samples are no (input, target) pairs, so {fix}")
        if batch[1] is None:
            raise ValueError(f"{self.op}: the data has no labels. To do without, {fix}")
        return batch

    def _check_default_loss(self, output: Any, target: Any) -> None:
        """Cross-entropy would take the targets of a regression for probabilities."""
        if self.loss is not F.cross_entropy or self._has_checked_targets:
            return
        if not (isinstance(output, Tensor) and isinstance(target, Tensor)):
            raise TypeError(
                f"{self.op}: with several outputs or targets, say how they make a loss, as in "
                "loss=lambda output, y: F.cross_entropy(output[0], y)"
            )
        self._has_checked_targets = True
        advice = (
            f"{self.op}: the default loss is for one class among several. For a regression pass "
            "loss=F.mse_loss, and for yes-or-no labels loss=F.binary_cross_entropy_with_logits"
        )
        is_float = target.dtype.kind == "f"
        if output.shape[1:2] in ((), (1,)) or is_float != (output.shape == target.shape):
            if is_float or output.shape == target.shape or target.any():
                raise ValueError(f"{advice}. Class labels must be integers")
        elif is_float and not np.allclose(target.sum(1).numpy(), 1, atol=1e-2):
            warnings.warn(advice, stacklevel=2)


def _has_only_ignored_labels(loss: Tensor, scores: Any, target: Any) -> bool:
    """Whether `loss` is NaN only because it is a mean over no label, and not by a fault."""
    labels = target[-1] if isinstance(target, tuple) else target
    if not (isinstance(labels, Tensor) and labels.dtype.kind in "iu"):
        return False
    has_scores = isinstance(scores, Tensor) and scores.ndim > 1
    classes = scores.shape[1] if has_scores else VOID_LABEL
    if labels.device != "cpu" and labels.backend.all_within(labels.data, 0, classes - 1):
        return False  # reading the loss would make every step wait for the GPU
    if not np.isnan(loss.numpy()).all() or len(found := np.unique(labels.numpy())) > 1:
        return False
    return bool(np.isfinite(scores.numpy()).all() if has_scores else not 0 <= found[0] < classes)


@contextlib.contextmanager
def running(model: nn.Module, training: bool) -> Iterator[None]:
    """Put `model` in one mode, and make new batches appear on its device.

    A part that is in inference mode and has only frozen weights is meant to stay as it is.
    """
    modes = [(module, module.training) for module in model.modules()]
    kept_in_inference = [x for x in model.modules() if training and _stays_in_inference(x)]
    backend = backend_for(next((parameter.device for parameter in model.parameters()), None))
    try:
        # To choose the active backend again would keep a compiled model from choosing Numba.
        with contextlib.nullcontext() if backend is get_backend() else use_backend(backend):
            model.train(training)
            for module in kept_in_inference:
                module.eval()
            yield
    finally:
        for module, mode in modes:
            module.training = mode


def _stays_in_inference(module: nn.Module) -> bool:
    return not module.training and {x.requires_grad for x in module.parameters()} == {False}


def converter_for(model: nn.Module) -> Callable[[Any], Any]:
    """A function that narrows a batch's float64, which NumPy makes easily, for a float32 model."""
    if {parameter.dtype.name for parameter in model.parameters()} != {"float32"}:
        return lambda batch: batch

    def narrowed(x: Any) -> Any:
        return x.astype("float32") if isinstance(x, Tensor) and x.dtype == "float64" else x

    return lambda batch: map_leaves(narrowed, batch)
