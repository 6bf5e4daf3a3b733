"""The fit loop, evaluation, checkpoints, training on MPI, and the runs of `minidl train`."""

from minidl.training import distributed
from minidl.training.evaluation import Metrics, evaluate, predict
from minidl.training.loop import fit
from minidl.training.runs import Run, load_run

__all__ = ["Metrics", "Run", "distributed", "evaluate", "fit", "load_run", "predict"]
