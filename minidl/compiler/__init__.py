"""`compile`: put off the ops that a model asks for, and run them together as a plan.

    compiled.py      the compiled module, which keeps the plans
    placeholders.py  `forward` runs on tensors that are not computed yet, and its ops are recorded
    shortcuts.py     skips `forward` if it would only ask for the same ops again
    plan.py          cuts the recorded ops into stages, each of which becomes one op on the tape
    stages.py        makes a stage's forward and backward program, with the help of
    fusion.py        rules that merge and reorder ops, or kernel calls, and
    lowering.py      which runs the ops' own `forward` and `backward`, and notes the kernel calls

A backend then links the calls: it lays out their memory, and hands them to its threads.
`tracer.py` serves the tools that study a real forward pass, such as the exporter.
"""

from minidl.compiler.compiled import compile

__all__ = ["compile"]
