"""Automatic differentiation. Read `op.py` and `engine.py`; the other files only guard and watch."""

from minidl.tape.backward_pass import BackwardPass
from minidl.tape.engine import Node, Record
from minidl.tape.grad_mode import enable_grad, no_grad
from minidl.tape.observers import Observer, Step
from minidl.tape.op import Op

__all__ = ["BackwardPass", "Node", "Observer", "Op", "Record", "Step", "enable_grad", "no_grad"]
