"""The fit loop, evaluation, checkpoints, training on MPI, and the runs of `minidl train`."""

from minidl.training import distributed
from minidl.training.callbacks import CSVLogger, EarlyStopping, TensorBoard
from minidl.training.fitting import evaluate, fit, predict
from minidl.training.metrics import Metrics
from minidl.training.runs import Run, load_run
from minidl.training.trainer import Callback, Trainer

__all__ = ["Metrics", "Run", "distributed", "evaluate", "fit", "load_run", "predict"]
__all__ += ["CSVLogger", "Callback", "EarlyStopping", "TensorBoard", "Trainer"]
