"""One class per primitive: `forward` on arrays, with its gradient directly below.

A gradient is written with the methods of the Tensors that it is handed. It therefore goes on the
tape like any other computation, and gradients of gradients need no code of their own.
"""
