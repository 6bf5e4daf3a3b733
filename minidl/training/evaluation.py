"""Running a model over a data set without training it."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np

from minidl import nn
from minidl.compiler.compiled import as_asked
from minidl.core.engine import no_grad
from minidl.data import DataLoader, Dataset
from minidl.nn import functional as F
from minidl.training.distributed import ALONE, World
from minidl.training.metrics import Metrics as Metrics
from minidl.training.metrics import Tally
from minidl.training.objective import Loss, Objective, Step, converter_for, each_tensor, running
from minidl.training.progress import progress_bar

BATCH_SIZE = 128  # for a data set that comes without a DataLoader


def evaluate(
    model: nn.Module,
    data: Any,
    loss: Loss = F.cross_entropy,
    *,
    batch_size: int | None = None,
    metrics: Mapping[str, Loss] | None = None,
    step: Step | None = None,
    progress: bool = True,
    world: World = ALONE,
    compile: bool | str = "auto",
) -> Metrics:
    """The mean loss and metrics on `data`, a Dataset or a DataLoader, in inference mode.

    `batch_size`, by default 128, `metrics`, `step` and `compile` are as in `fit`. The ranks of a
    `world` take the batches in turn, and each returns the result for all of them.
    """
    objective = Objective("evaluate", loss, step, metrics)
    loader = as_loader("evaluate", data, batch_size, BATCH_SIZE, step=step)
    return measure(as_asked("evaluate", model, compile), loader, objective, world, progress)


def measure(
    model: nn.Module, loader: DataLoader, objective: Objective, world: World, progress: bool
) -> Metrics:
    """`evaluate`, after its arguments are checked."""
    seed = world.epoch_seed(loader) if loader.shuffle else 0
    plan = loader.plan(seed)[world.rank :: world.size]
    tally, convert = Tally(), converter_for(model)
    bar = progress_bar("evaluate", len(plan), progress and world.rank == 0)
    with running(model, training=False), no_grad(), bar:
        for rows, batch in zip(plan, loader.fetch(plan), strict=True):
            tally.add(objective(model, convert(batch), len(rows))[1])
            bar.update()
    return Tally(world.gather(tally.totals())).metrics()


def predict(
    model: nn.Module, data: Any, *, batch_size: int | None = None, compile: bool | str = "auto"
) -> Any:
    """The model's outputs `(samples, ...)` for a Dataset or a DataLoader, in inference mode.

    A tuple or a dict of outputs gives one of arrays. The model gets the first of a sample's parts,
    or a whole dict. `batch_size` and `compile` are as in `evaluate`.
    """
    model, convert = as_asked("predict", model, compile), converter_for(model)
    with running(model, training=False), no_grad():
        batches = as_loader("predict", data, batch_size, BATCH_SIZE)
        outputs = [model(convert(x[0] if isinstance(x, tuple) else x)) for x in batches]
    return each_tensor(lambda *parts: np.concatenate([x.numpy() for x in parts]), *outputs)


def as_loader(
    op: str,
    data: Any,
    batch_size: int | None,
    default_size: int,
    shuffle: bool = False,
    step: Step | None = None,
) -> DataLoader:
    """`data` as a DataLoader with at least one batch."""
    is_pair = isinstance(data, tuple) and len(data) == 2 and all(hasattr(x, "shape") for x in data)
    if is_pair and op != "predict":  # to which these are two samples
        data = Dataset(*data)
    if not isinstance(data, DataLoader):
        data = DataLoader(data, default_size if batch_size is None else batch_size, shuffle)
    elif batch_size not in (None, data.batch_size):
        raise ValueError(
            f"{op}: batch_size is {batch_size}, but the DataLoader's is {data.batch_size}"
        )
    loader: DataLoader = data
    if not len(loader):
        raise ValueError(f"{op}: the data has no batch. Its samples number {len(loader.dataset)}")
    if step is not None:
        loader = copy.copy(loader)
        loader._keeps_tuples = True
    return loader
