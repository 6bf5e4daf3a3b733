"""The fit loop, evaluation, checkpoints, and the folders that `minidl train` writes."""

from minidl.training.evaluation import Metrics, evaluate, predict
from minidl.training.loop import fit
from minidl.training.runs import Run, load_run

__all__ = ["Metrics", "Run", "evaluate", "fit", "load_run", "predict"]
