"""The fit loop, evaluation, checkpoints, training on MPI, and the runs of `minidl train`."""

from minidl.training import distributed
from minidl.training.callbacks import Callback, CSVLogger, EarlyStopping, TensorBoard
from minidl.training.evaluation import Metrics, evaluate, predict
from minidl.training.loop import fit
from minidl.training.runs import Run, load_run
from minidl.training.trainer import Trainer

__all__ = [
    "CSVLogger",
    "Callback",
    "EarlyStopping",
    "Metrics",
    "Run",
    "TensorBoard",
    "Trainer",
    "distributed",
    "evaluate",
    "fit",
    "load_run",
    "predict",
]
