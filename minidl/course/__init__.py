"""The checker and the pictures of "Inside minidl". None of it needs to be read for an exercise."""

from minidl.course.checking import EXERCISES, check
from minidl.course.pictures import show
from minidl.course.training import cnn, digit

__all__ = ["EXERCISES", "check", "cnn", "digit", "show"]
