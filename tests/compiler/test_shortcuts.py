"""A `forward` is skipped only if nobody could tell."""

import math
import sys
import types

import numpy as np
import pytest
from numpy.testing import assert_allclose

import minidl
from minidl import nn
from minidl.nn import functional as F

SCALE, TABLE = 2.0, {"scale": 2.0}
config = types.ModuleType("config")
config.scale = 2.0


def scaled(x, factor=2.0):
    return x * factor


class Net(nn.Module):
    """Its `forward` reads something of every kind that is watched."""

    gain = 2.0

    def __init__(self):
        self.dense, self.factors, self.function = nn.Linear(4, 4), [1.0, 2.0], F.relu
        self.settings = {"shift": 1.0}

    @property
    def shift(self):
        return self.settings["shift"]

    @staticmethod
    def damped(x):
        return x / math.sqrt(x.shape[1]) / np.sqrt(4.0)

    def helper(self, x):
        return sum([x * factor for factor in self.factors])

    def report(self):
        print("forward never calls this")

    def forward(self, x):
        y = self.function(self.helper(self.damped(self.dense(x)))) + self.shift
        return scaled(y) * self.gain * SCALE * TABLE["scale"] * config.scale


class Calling(nn.Module):
    def __init__(self, function):
        self.function, self.dense, self.log = function, nn.Linear(4, 4), []

    def forward(self, x):
        return self.function(self, x)


def calls_forward(fast, x):
    names = []
    sys.setprofile(lambda frame, *_: names.append(frame.f_code.co_qualname))
    try:
        fast(x)
    finally:
        sys.setprofile(None)
    return any(name in ("Net.forward", "Calling.forward") for name in names)


def test_a_plain_forward_is_skipped():
    fast, x = minidl.compile(nn.Sequential(Net(), nn.Dropout())), minidl.randn(5, 4)
    assert [calls_forward(fast, x) for _ in range(3)] == [True, False, False]
    assert calls_forward(fast, x[:3])


THIS = sys.modules[__name__]
CHANGES = {
    "a global": lambda net, patch: patch.setattr(THIS, "SCALE", 3.0),
    "a global dict": lambda net, patch: patch.setitem(TABLE, "scale", 3.0),
    "a name in a module": lambda net, patch: patch.setattr(config, "scale", 3.0),
    "a builtin": lambda net, patch: patch.setattr(THIS, "sum", lambda xs: xs[0], raising=False),
    "a global function": lambda net, patch: patch.setattr(THIS, "scaled", F.tanh),
    "its default": lambda net, patch: patch.setattr(scaled, "__defaults__", (3.0,)),
    "its code": lambda net, patch: patch.setattr(scaled, "__code__", (lambda x, y: x + y).__code__),
    "a class attribute": lambda net, patch: patch.setattr(Net, "gain", 3.0),
    "an attribute that hides it": lambda net, patch: setattr(net, "gain", 3.0),
    "a method": lambda net, patch: patch.setattr(Net, "helper", lambda self, x: x),
    "the class": lambda net, patch: setattr(net, "__class__", type("New", (Net,), {"gain": 3.0})),
    "a list's item": lambda net, patch: net.factors.__setitem__(0, 3.0),
    "a list's length": lambda net, patch: net.factors.append(3.0),
    "what a property reads": lambda net, patch: net.settings.update(shift=3.0),
    "a function of ours": lambda net, patch: setattr(net, "function", F.tanh),
    "a layer's forward": lambda net, patch: patch.setattr(nn.Linear, "forward", lambda _, x: x),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_counts_from_the_next_call(name, monkeypatch):
    net, x = Net(), minidl.randn(5, 4)
    fast = minidl.compile(net)
    before = fast(x).numpy()
    assert not calls_forward(fast, x)
    CHANGES[name](net, monkeypatch)
    assert_allclose(fast(x).numpy(), net(x).numpy(), rtol=1e-5)
    assert not np.allclose(net(x).numpy(), before)


def test_a_variable_of_an_outer_function_may_change():
    factor, x = 1.0, minidl.ones(2, 4)
    fast = minidl.compile(Calling(lambda self, x: x * factor))
    fast(x)
    assert not calls_forward(fast, x)
    factor = 3.0
    assert fast(x).max().item() == 3


def test_a_subclass_may_turn_a_layers_weight_into_a_property():
    class Tied(nn.Linear):
        bias = property(lambda self: minidl.full(4, TABLE["scale"]), lambda self, value: None)

    layer, x = Tied(4, 4), minidl.zeros(2, 4)
    fast = minidl.compile(layer)
    fast(x), fast(x)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(TABLE, "scale", 5.0)
        assert fast(x).max().item() == 5


def storing_in_a_closure():
    last = None

    def forward(self, x):
        nonlocal last
        last = 1
        return self.dense(x)

    return forward


def importing(self, x):
    import os

    return self.dense(x) * len(os.environ)


def storing(self, x):
    self.dense.weight.grad = None
    return self.dense(x)


other = types.SimpleNamespace(scale=2.0)
HIDDEN = {
    "print": lambda self, x: print(end="") or self.dense(x),
    "a store": storing,
    "a store in a closure": storing_in_a_closure(),
    "an import": importing,
    "another object": lambda self, x: self.dense(x) * other.scale,
    "NumPy's random numbers": lambda self, x: self.dense(x) * np.random.default_rng().random(),
    "getattr": lambda self, x: getattr(self, "den" + "se")(x),
    "a gradient": lambda self, x: self.dense(x) if self.dense.bias.grad is None else x,
    "zero_grad": lambda self, x: self.zero_grad() or self.dense(x),
    "a value": lambda self, x: self.dense(x) * x.max().item(),
    "raw memory": lambda self, x: self.dense(x) * x._data[0, 0],
    "a detached input": lambda self, x: x.detach() * 2,
    "a detached weight": lambda self, x: x @ self.dense.weight.detach(),
    "a result that is a view of a constant": lambda self, x: minidl.ones(4)[::2],
    "a new layer": lambda self, x: nn.Linear(4, 4)(x),
    "a module that it hands on": lambda self, x: [F][0].relu(x),
}


@pytest.mark.parametrize("name", HIDDEN)
def test_a_forward_that_may_do_more_is_always_called(name):
    fast, x = minidl.compile(Calling(HIDDEN[name])), minidl.randn(5, 4)
    assert all(calls_forward(fast, x) for _ in range(3))


def test_a_list_that_forward_fills_may_be_emptied_between_calls():
    net, x = Calling(lambda self, x: self.log.append(1) or self.dense(x)), minidl.randn(5, 4)
    fast = minidl.compile(net)
    for _ in range(3):
        fast(x)
        assert net.log.pop() == 1 and not net.log


def test_an_attribute_on_a_tensor_is_read_at_each_call():
    fast, x = minidl.compile(Calling(lambda self, x: x * x.factor)), minidl.ones(2, 4)
    for x.factor in (1.0, 2.0, 3.0):
        assert fast(x).max().item() == x.factor


DRAWS = {
    "rand": lambda self, x: x + minidl.rand(4),
    "randn": lambda self, x: x + minidl.randn(4),
    "randn_like": lambda self, x: x + minidl.randn_like(x),
    "randint": lambda self, x: x + minidl.randint(1000, (4,)),
    "randperm": lambda self, x: x + minidl.randperm(1000)[:4],
    "dropout": lambda self, x: F.dropout(x),
}


@pytest.mark.parametrize("name", DRAWS)
def test_random_numbers_are_new_at_each_call(name):
    fast, x = minidl.compile(Calling(DRAWS[name])), minidl.ones(50, 4)
    assert len({fast(x).numpy().tobytes() for _ in range(4)}) == 4


def test_only_functions_named_rand_draw_random_numbers():
    """The compiler tells them by their names."""
    functions = [getattr(package, name) for package in (minidl, F) for name in package.__all__]
    drawing = [x for x in functions if "rng" in getattr(getattr(x, "__code__", 0), "co_names", ())]
    assert drawing and all(x.__name__.startswith("rand") for x in drawing)


def test_a_first_layer_that_detaches_its_input_learns_from_each_batch():
    layers = [nn.InstanceNorm2D(2, track_running_stats=True) for _ in range(2)]
    fast = minidl.compile(layers[0])
    for step in range(4):
        x = minidl.randn(3, 2, 4, 4) + step
        fast(x), layers[1](x)
    assert_allclose(layers[0].running_mean.numpy(), layers[1].running_mean.numpy(), rtol=1e-5)
