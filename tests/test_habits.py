"""PyTorch's spellings raise errors that give ours, and change nothing else."""

import json
import pickle
import re

import numpy as np
import pytest

import minidl
from minidl import nn, optim
from minidl.habits import table
from minidl.nn import functional as F


def owners():
    ours = {"minidl": minidl, "nn": nn, "F": F, "optim": optim}
    return ours | {"x": minidl.ones(2, 3), "model": nn.Linear(1, 1)}


@pytest.mark.parametrize("owner", table.NAMES)
def test_each_name_is_answered_with_something_that_exists(owner):
    for names, ours in table.NAMES[owner].items():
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
        ("x.size(0)", "x.shape[0]"),
        ("x.size()", "x.shape"),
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


def test_size_is_still_an_integer():
    size, singles = minidl.ones(2, 3).size, np.ones(2, "f4")
    assert (size, json.dumps(size), type(pickle.loads(pickle.dumps(size)))) == (6, "6", int)
    assert (singles / size).dtype == (size * singles).dtype == (singles[0] / size).dtype == "f4"
    singles /= size
    assert (minidl.ones(2, dtype="uint8") * size).dtype == "uint8"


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
