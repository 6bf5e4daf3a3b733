"""Ordinary array code is planned whole, and gives what it gives op by op."""

import functools
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

import minidl
from minidl import nn
from minidl.nn import functional as F
from tests.compiler.test_results import check_network


class RandomArrayCode(nn.Module):
    """Views, broadcasting, reductions and products at random, after a first layer."""

    def __init__(self, seed):
        rng = np.random.default_rng(seed)
        self.input_shape = int(rng.choice([1, 2, 5])), 2, *rng.choice([1, 2, 3, 4, 6], 2).tolist()
        self.first = nn.Conv2D(2, int(rng.choice([1, 4, 6, 18, 40])), 1)
        self.weights, self._steps = [], []
        with minidl.no_grad():
            values = [self.first(minidl.zeros(self.input_shape))]
            while len(values) < 10:
                step = self._random_step(rng, values)
                try:
                    y = step(self, values)
                except (ValueError, IndexError):  # the shapes do not fit
                    continue
                if 0 < y.size < 30_000 and 0 < y.ndim < 7:
                    self._steps.append(step)
                    values.append(y)

    def _random_step(self, rng, values):
        def pick(options):
            return options[rng.integers(len(options))]

        shape, other = values[-1].shape, int(rng.integers(len(values)))
        rank, first = len(shape), int(rng.random() < 0.9 and len(shape) > 1)
        axis, keeps = int(rng.integers(first, rank)), bool(rng.random() < 0.6)
        axes = tuple({axis, *[i for i in range(first, rank) if rng.random() < 0.3]})
        order = *range(first), *(first + rng.permutation(rank - first)).tolist()
        parts = [slice(None), slice(1, None), slice(None, None, -1), slice(None, None, 2), -1, None]
        key = *pick([[slice(None)], [...]]), *[pick(parts) for _ in range(rng.integers(1, 3))]
        factor = pick([n for n in range(1, shape[axis] + 1) if shape[axis] % n == 0])
        split = *shape[:axis], factor, -1, *shape[axis + 1 :]
        repeated = [pick([1, n]) for n in shape[rng.integers(rank + 1) :]]
        shapes = [repeated, (pick([1, 5, 20]), shape[-1]), (shape[-1], pick([1, 3, 17]))]
        count = len(self.weights)
        self.weights += [nn.Parameter(minidl.randn(tuple(each)) / 2) for each in shapes]
        functions = [
            lambda x, y, w: x.transpose(order),
            lambda x, y, w: x.transpose(order),
            lambda x, y, w: x.swapaxes(0, axis)[0],
            lambda x, y, w: x[key],
            lambda x, y, w: x.reshape(split),
            lambda x, y, w: x.reshape(*shape[: axis - 1], -1, *shape[axis + 1 :]),
            lambda x, y, w: x.reshape(values[other].shape),
            lambda x, y, w: x.broadcast_to(y.shape),
            lambda x, y, w: minidl.concatenate([x, pick_alike(x, y)], axis),
            lambda x, y, w: x.sum(axes, keeps) / math.prod(shape[i] for i in axes),
            lambda x, y, w: (x * pick_alike(x, y)).mean(axes, keeps),
            lambda x, y, w: x - x.mean(axes, keepdims=True) / 2,
            lambda x, y, w: x.max(axes, keeps),
            lambda x, y, w: F.softmax(x, axis),
            lambda x, y, w: x + y,
            lambda x, y, w: y * x,
            lambda x, y, w: w[0] * x,
            lambda x, y, w: x + w[0],
            lambda x, y, w: x.where(x > w[0], y),
            lambda x, y, w: F.linear(x, w[1]),
            lambda x, y, w: x @ w[2],
            lambda x, y, w: w[1] @ x.swapaxes(-1, -2),
            lambda x, y, w: x @ pick_alike(x, y).swapaxes(-1, -2) / shape[-1],
        ]
        function = pick(functions)
        return lambda self, values: function(values[-1], values[other], self.weights[count:])

    def forward(self, x):
        values = [self.first(x)]
        for step in self._steps:
            values.append(step(self, values))
        return values[-1:]


def pick_alike(x, y):
    return y if y.shape == x.shape else x


@pytest.mark.parametrize("seed", range(60))
def test_random_array_code(seed, small_chunks):
    minidl.set_num_threads(seed % 3 + 1)
    check_network(RandomArrayCode, seed)


class After(nn.Module):
    """`function` of a layer's result, `(N, tokens, 24)`, and another layer."""

    def __init__(self, function):
        self.function, self.first, self.last = function, nn.Conv1D(3, 24, 1), nn.Linear(24, 2)
        self.norm, self.qkv = nn.LayerNorm(24), nn.Linear(24, 72)

    def forward(self, x):
        return [self.last(self.function(self, self.first(x).swapaxes(1, 2)))]


def attention(self, x):
    q, k, v = self.qkv(x).reshape(*x.shape[:2], 3, 2, 12).transpose(2, 0, 3, 1, 4)
    return F.scaled_dot_product_attention(q, k, v).swapaxes(1, 2).flatten(2)


BLOCKS = {
    "layer norm": lambda self, x: self.norm(x),
    "squeeze and excitation": lambda self, x: x * F.sigmoid(self.norm(x.mean(1)))[:, None],
    "gate": lambda self, x: (y := self.qkv(x))[..., :24] * F.sigmoid(y[..., 48:]),
    "attention": attention,
    "mish": lambda self, x: x * (1 + x.exp()).log().tanh(),
    "hard swish": lambda self, x: x * (x + 3).clip(0, 6) / 6,
    "softsign": lambda self, x: x / (1 + abs(x)),
    "root mean square": lambda self, x: x / ((x**2).mean(-1, keepdims=True) + 1e-5).sqrt(),
    "maxout": lambda self, x: minidl.maximum(x, x[..., ::-1] / 2),
    "many operands": lambda self, x: sum(x / (i + 2) for i in range(12)),
    "long chain": lambda self, x: functools.reduce(lambda y, _: -y, range(501), x),
}


@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_without_a_kernel_of_its_own_is_one_segment_each_way(name, small_chunks):
    def network(seed):
        model = After(BLOCKS[name])
        model.input_shape = 5, 3, 7
        return model

    minidl.set_num_threads(2)
    fast = check_network(network, 1)
    assert str(fast.plan).count("together") == 2


SPECIAL = [0, -0.0, 1, -1, 0.3, 0.36, -0.7, 1e-3, 1e-20, 1e-42, 17, 88.6, -95, 3e38, -3e38]
ELEMENTWISE = {
    "exp": lambda x, y: x.exp(),
    "log": lambda x, y: x.log(),
    "tanh": lambda x, y: x.tanh(),
    "sqrt": lambda x, y: x.sqrt(),
    "power": lambda x, y: x**3,
    "inverse root": lambda x, y: abs(x) ** -1.5,
    "maximum": minidl.maximum,
    "minimum": minidl.minimum,
    "difference of squares": lambda x, y: (x * x - x * x).sqrt(),
    "comparisons": lambda x, y: (x < y) * 1.0 + (x <= y) * 2.0 + (x == y) * 4.0 - (x != y) * 8.0,
    "logic": lambda x, y: (x > y) & (x >= 0) | (x < -1) ^ ~(y > 0),
}


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_functions_of_each_element_over_the_whole_range(name, rng):
    class Function(nn.Module):
        forward = staticmethod(ELEMENTWISE[name])

    x, y = rng.choice([*SPECIAL, np.inf, -np.inf, np.nan], (2, 40, 500)).astype("f4")
    x[20:] = rng.choice([-1, 1], (20, 500)) * 10 ** rng.uniform(-44, 38, (20, 500))
    x[30:] = rng.normal(0, 2, (10, 500))
    with np.errstate(all="ignore"):
        ours = minidl.compile(Function())(minidl.tensor(x), minidl.tensor(y)).numpy()
        with minidl.use_backend("plain"):
            expected = Function()(minidl.tensor(x), minidl.tensor(y)).numpy()
    assert ours.dtype == expected.dtype
    assert_allclose(ours, expected, rtol=1e-6, atol=1e-44)


def test_an_input_may_lie_differently_at_each_call(rng):
    model = After(BLOCKS["layer norm"])
    fast, wide = minidl.compile(model), minidl.randn(6, 6, 14)
    odd = np.zeros((3, 3, 7), "u1,f4")["f1"]  # its strides are no whole floats
    layouts = [wide[:3, :3, :7], wide[::-2, 3:, ::2], wide[:3, :3, 7:].swapaxes(0, 1)]
    layouts += [wide[0, 0, :7].broadcast_to(3, 3, 7), minidl.randn(7, 3, 3).T]
    layouts += [minidl.Tensor.wrap(odd)] * (wide.device == "cpu")
    with minidl.no_grad():
        for x in layouts * 2:
            assert_allclose(fast(x)[0].numpy(), model(x)[0].numpy(), atol=1e-5)


@pytest.mark.parametrize("activation", [nn.ReLU, nn.Hardswish, nn.GELU])
def test_cheap_results_are_made_again_and_not_kept(activation, planning):
    layers = nn.Conv2D(3, 16, 1), nn.BatchNorm2D(16), activation(), nn.Conv2D(16, 4, 3)
    model, x = nn.Sequential(*layers), minidl.randn(8, 3, 32, 32)
    fast, gradients = minidl.compile(model), []
    for each in (fast, model):
        loss = each(x).sin().mean()
        gradients.append(minidl.grad(loss, model.parameters()))
    for ours, theirs in zip(*gradients, strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), atol=1e-6, rtol=1e-4)
    arrays = sum(y.size == 8 * 16 * 32 * 32 for y in fast.plan.stages[0].kept)
    assert arrays == 1 if planning == "numba" else arrays > 1
