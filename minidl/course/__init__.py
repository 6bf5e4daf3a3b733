"""The checker for the exercises of "Inside minidl". None of it needs to be read to do them."""

from minidl.course.checking import EXERCISES, check

__all__ = ["EXERCISES", "check"]
