"""Gradients as values, and checking them against finite differences."""

from minidl.autograd.grad import grad, jvp
from minidl.autograd.gradcheck import gradcheck

__all__ = ["grad", "gradcheck", "jvp"]
