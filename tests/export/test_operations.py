"""ONNX Runtime gives our result for the Tensor operations of a user's own forward."""

import numpy as np
import pytest

import minidl
from minidl import nn
from minidl.nn import functional as F

pytestmark = pytest.mark.peers


def residual(x):
    x -= 0.5
    out = x.tanh()
    out += x
    total = minidl.zeros(x.shape)
    total += out
    return total


FOLLOW_THE_BATCH = {
    "reshape": lambda x: [x.reshape(len(x), -1), x.reshape(-1, 4), x.flatten(), x.T.flatten(1)],
    "reshape with two free axes": lambda x: (x.flatten(1) @ x.flatten(1).T).reshape(len(x), 1, -1),
    "mean": lambda x: [x.mean(), x.mean(0), x.mean(1), x.std((0, 2), keepdims=True, ddof=1)],
    "broadcast": lambda x: [x[:, :1].broadcast_to(x.shape), x[0].broadcast_to(2 * len(x), 3, 4)],
    "filled": lambda x: minidl.concatenate([x, minidl.ones(len(x), 1, 4) * 2], axis=1),
    "token": lambda x: minidl.concatenate([minidl.arange(4).broadcast_to(len(x), 1, 4), x], 1),
    "count": lambda x: x * len(x) + (2 * len(x) - 1),
    "stack": lambda x: [minidl.stack([x, -x], 1), minidl.concatenate([x, x]).flatten(1)],
    "slices": lambda x: [x[len(x) - 1], x[: len(x)], x[::-1], x[:2].flatten(), x[1:], x[::2]],
    "backward slices": lambda x: [x[-2::-1], x[:0:-2], x[len(x) - 1 :: -1]],
    "in place": residual,
    "detach": lambda x: x - x.max(2, keepdims=True).detach(),
}


@pytest.mark.parametrize("batch", [1, 3])  # 3 is also the length of the next axis
@pytest.mark.parametrize("name", FOLLOW_THE_BATCH)
def test_numbers_follow_the_batch(check, name, batch):
    check(FOLLOW_THE_BATCH[name], (batch, 3, 4))


OPERATIONS = {
    "arithmetic": lambda x: [1 - x * x / 3, -x, x**2, abs(x) ** x, 2**x, x // 0.3, x % -0.7],
    "functions": lambda x: [x.exp(), abs(x).log(), abs(x).sqrt(), x.sin(), x.cos(), x.copy()],
    "choices": lambda x: [x.clip(-1, 0.5), minidl.maximum(x, 0.1), minidl.minimum(x, -x)],
    "comparisons": lambda x: [x < 0, x <= 0, x >= 0, x == x, x != 0, (x > 0) & ~(x > 1) | (x < -1)],
    "masks": lambda x: [(x > 0) + (x > 1), (x > 0) * x, (x > 1).any(1), (x > -1).all((1, 2))],
    "reductions": lambda x: [x.sum(()), x.min((0, 2)), x.max(), x.argmax(1), x.argmin()],
    "products": lambda x: [x @ x.swapaxes(1, 2), x @ np.arange(4.0), np.ones((2, 3)) @ x],
    "casts": lambda x: [(x * 9).astype("int32"), x.astype("float64") * 2, x.astype(bool)],
    "pads": lambda x: [minidl.pad(x, (1, 2), constant_values=7), minidl.pad(x[0], 2, "reflect")],
    "zeros before pooling": lambda x: [
        pool(minidl.pad(x, [(0, 0), (0, 0), (1, 1)]), 2) for pool in (F.max_pool, F.avg_pool)
    ],
    "losses": lambda x: [
        F.cross_entropy(x, F.softmax(x * 2, 1)),
        F.cross_entropy(x, x.argmin(1), label_smoothing=0.1),
        F.mse_loss(x, x.tanh()),
        F.binary_cross_entropy_with_logits(x, F.sigmoid(x)),
    ],
    "a dict": lambda x: {"same": x, "again": x, "constant": minidl.ones(2), "none": None},
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_operation(check, name):
    check(OPERATIONS[name], (2, 3, 4))


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int32"])
def test_integers_wrap_and_round_as_ours(check, dtype):
    def operations(x):
        wrapped = [x + x, x * 3, -x, ~x, x & 5, x | 2, (x % 5) ** 2, x @ x.T]
        return wrapped, x // 7, x % 7, x / 255, F.relu(x), x.sum(1), x.argmax(1), x.clip(3, 90)

    check(operations, (2, 5), dtype)


def test_indexing(check):
    at = np.s_
    mask = np.arange(12).reshape(3, 4) % 5 == 0
    keys = [
        *(at[:, 1], at[..., -1], at[:, None, 1:, ..., None], at[0, 1, 2, 3], at[()]),
        *(at[:, ::-2, 3:0:-1], at[:, -9::-1], at[:, 5:], at[:, np.int64(1), minidl.tensor(2)]),
        *(at[:, [2, -1, 0]], at[:, :, [[0, 1], [3, 2]]], at[:, mask], at[..., mask[0], :]),
        *(at[:, [0, 2], [1, 3]], at[:, [0, 2], :, [1, 3]], at[:, 1, :, [1, 3]], at[:, 1, [0, 1]]),
        *(at[:, [[0], [2]], [1, 3], None], at[:, [0, 2], None, [1, 3]], at[:, :, [0], ..., [1]]),
    ]
    check(lambda x: [x[key] for key in keys], (2, 3, 4, 5))


def test_several_inputs(export, path, session):
    export(lambda a, b: a * b.mean(0), (minidl.ones(1, 2), minidl.ones(1, 1)))
    feed = {"input.0": np.ones((2, 2), "float32"), "input.1": np.float32([[1], [5]])}
    assert session(path).run(None, feed)[0].tolist() == [[3, 3], [3, 3]]


def test_weights_with_the_names_of_other_values(check):
    class Awkward(nn.Module):
        def __init__(self):
            self.input, self.output = nn.Parameter([2.0]), nn.Parameter([3.0])
            self.Mul_5 = nn.Parameter([5.0])

        def forward(self, x):
            return x * self.input * self.output + self.Mul_5

    check(Awkward(), (1, 2))


def test_hooks_are_part_of_the_pass(check):
    model = nn.Linear(2, 2)
    model.register_forward_hook(lambda module, args, output: output.tanh())
    assert "Tanh" in check(model, (1, 2))
