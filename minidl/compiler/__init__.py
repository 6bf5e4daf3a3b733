"""`compile`: trace a model once, and plan its forward and backward pass as a whole.

    tracing.py     run `forward`, and write down its ops
    stages.py      group the ops that the planner knows into stages
    lowering.py    turn each of those ops into kernel calls
    fusion.py      merge and reorder the calls
    gradients.py   add the calls of the backward pass
    plan.py        run the stages, and the other ops between them
    guards.py      notice when a plan no longer holds

A backend then links each stage's calls: it lays out their memory, and hands them to its threads.
"""

from minidl.compiler.compiled import compile

__all__ = ["compile"]
