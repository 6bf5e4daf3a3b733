"""The whole idea of the framework. It needs only NumPy.

    engine.py      Op, the tape and backpropagation: start here
    tensor.py      Tensor, whose methods apply ops
    ops/           each primitive's forward pass, with its gradient directly below
    window.py      where a sliding kernel falls on an image
    kernels.py     the array code that the ops call, such as im2col

A first reading can skip the other files. They check arguments, convert types, and add NumPy's
functions.
"""
