"""PyTorch's spellings raise errors that give ours, and change nothing else."""

import inspect
import pickle
import re

import pytest

import minidl
from minidl import nn, optim
from minidl.core import torch_hints
from minidl.nn import functional as F


def owners():
    ours = {"minidl": minidl, "nn": nn, "F": F, "optim": optim}
    return ours | {"x": minidl.ones(2, 3), "model": nn.Linear(1, 1)}


@pytest.mark.parametrize("owner", torch_hints.NAMES)
def test_each_name_is_answered_with_something_that_exists(owner):
    for names, ours in torch_hints.NAMES[owner].items():
        for name in names.split():
            with pytest.raises(AttributeError, match=re.escape(ours)):
                getattr(owners()[owner], name)
            assert name not in dir(owners()[owner])
        for other, name in re.findall(r"\b(x|model|minidl|nn|F|optim)\.(\w+)", ours):
            assert hasattr(owners()[other], name)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("nn.Conv2d(1, 1, 1)", "nn.Conv2D"),
        ("nn.BatchNorm1d(1)", "nn.BatchNorm1D"),
        ("F.adaptive_avg_pool2d(x, 1)", "F.adaptive_avg_pool"),
        ("x.sigmoid()", "F.sigmoid(x)"),
        ("x.cumsum(0)", "minidl.cumsum(x"),
        ("minidl.sum(x)", "x.sum("),
        ("minidl.clamp(x, 0, 1)", "x.clip("),
        ("x.sum(dim=0)", "axis="),
        ("x.mean(0, keepdim=True)", "keepdims="),
        ("x.flatten(start_dim=1)", "start_axis="),
        ("x.std(unbiased=False)", "ddof"),
        ("minidl.stack([x], dim=0)", "axis="),
        ("F.softmax(x, dim=1)", "axis="),
        ("nn.LogSoftmax(dim=1)", "axis="),
        ("nn.AvgPool2D(2, count_include_pad=True)", "exclusive=False"),
        ("nn.ReLU(inplace=True)", "without it"),
        ("nn.LeakyReLU(0.2, inplace=True)", "without it"),
        ("F.dropout(x, inplace=True)", "without it"),
        ("x.transpose(0, 1, 2)", "swapaxes"),
    ],
)
def test_a_habit_gets_our_spelling(theirs, ours):
    with pytest.raises((AttributeError, TypeError, ValueError), match=re.escape(ours)):
        eval(theirs, owners())


def test_size_is_a_plain_integer():
    assert type(minidl.ones(2, 3).size) is int


@pytest.mark.parametrize("kind", [minidl.Tensor, nn.Module, nn.Conv2D])
def test_every_listed_attribute_of_a_class_exists(kind):
    assert all(hasattr(kind, name) for name in dir(kind))


def test_an_error_inside_a_property_is_not_hidden():
    class Model(nn.Module):
        width = property(lambda self: self.first_layer.width)

    with pytest.raises(AttributeError, match="first_layer"):
        _ = Model().width


def test_a_mixin_may_have_its_own_getattr():
    class Mixin:
        def __getattr__(self, name):
            return name.upper()

    assert type("Model", (nn.Module, Mixin), {})().cuda == "CUDA"


def test_each_function_with_an_axis_answers_dim():
    functions = [getattr(owner, name) for owner in (minidl, F) for name in owner.__all__]
    for function in filter(inspect.isfunction, [*functions, *vars(minidl.Tensor).values()]):
        if "axis" in inspect.signature(function).parameters and function.__name__[0] != "_":
            with pytest.raises(TypeError, match="axis="):
                function(dim=0)


def test_users_may_have_those_names_themselves():
    class Mixin:
        def cuda(self):
            return "mine"

    class Model(nn.Module, Mixin):
        def __init__(self):
            self.buffers = 3

    assert (Model().cuda(), Model().buffers) == ("mine", 3)
    assert {"cuda", "buffers"} <= set(dir(Model()))


def test_functions_can_still_be_pickled():
    for function in (F.relu, F.softmax, minidl.concatenate, minidl.Tensor.sum):
        assert pickle.loads(pickle.dumps(function)) is function
