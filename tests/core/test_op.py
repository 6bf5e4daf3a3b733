"""Calling an op, several results, and what the tape keeps for it."""

import copy
import pickle

import numpy as np
import pytest

import minidl
from minidl import nn
from minidl.core import engine
from tests.op_table import CASES


class SinCos(minidl.Op):
    saves = "result"

    def forward(self, x):
        return self.xp.sin(x), self.xp.cos(x)

    def backward(self, grads, sin, cos):
        return grads[0] * cos - grads[1] * sin


class Positive(minidl.Op):
    saves, num_aux, is_elementwise = "shapes", 1, True

    def forward(self, x):
        mask = (x > 0).astype(x.dtype)
        return x * mask, mask

    def backward(self, grad, shape, mask):
        return (grad * mask).reshape(shape)


class Difference(minidl.Op):
    def forward(self, a, b):
        return a - b

    def backward(self, grad, a, b):
        return grad, -grad


def test_an_op_is_called_with_tensors_numbers_and_arrays():
    x = minidl.tensor([1.0, 2.0], requires_grad=True)
    y = Difference()(5, Difference()(x, np.ones(2)))
    y.sum().backward()
    assert (y.tolist(), y.dtype, x.grad.tolist()) == ([5, 4], "float32", [-1, -1])
    with pytest.raises(TypeError, match="Difference: needs a Tensor"):
        Difference()(1, 2)


@pytest.mark.parametrize("use", [lambda s, c: s * c + s, lambda s, c: c, lambda s, c: (s, c)])
def test_several_results_have_gradients_of_any_order(use):
    assert minidl.gradcheck(lambda x: use(*SinCos()(x)), [minidl.randn(3)], order=3)


def test_backward_runs_once_for_all_results_and_a_tape_shows_them():
    x = minidl.tensor(0.0, requires_grad=True)
    with minidl.Tape(x=x) as tape:
        sin, cos = SinCos()(x)
        loss = 2 * sin + cos
    assert str(tape[0]) == "t0.0, t0.1 = SinCos(x)" and str(tape[2]) == "t2 = Add(t1, t0.1)"
    assert tape.to_dot().count("->") == 5 and tape.to_dot().count("label=") == 5
    assert [step.name for step in tape.steps(loss)] == ["Add", "Multiply", "SinCos"]
    assert x.grad.item() == 2


def test_auxiliary_results_have_no_gradient_and_are_checked_for_writes():
    x = minidl.tensor([-1.0, 2.0], requires_grad=True)
    y, mask = Positive()(x)
    assert not mask.requires_grad
    assert minidl.grad(y.sum(), [x], retain_graph=True)[0].tolist() == [0, 1]
    mask[0] = 1
    with pytest.raises(RuntimeError, match="changed in place"):
        y.sum().backward()


@pytest.mark.parametrize("case", CASES, ids=str)
def test_our_ops_hold_only_their_settings(case):
    with minidl.Tape() as tape:
        case.function(*[minidl.tensor(x, requires_grad=case.differentiable) for x in case.inputs()])
    for entry in tape:
        settings = getattr(entry.record.op, "__dataclass_fields__", {})
        assert set(vars(entry.record.op)) == {"backend", *settings}


def test_the_engine_backpropagates_without_the_files_beside_it():
    x = minidl.tensor(3.0, requires_grad=True)
    y = x * x
    loss = y * y + y
    grads = {loss.node: minidl.ones(())}
    engine.backpropagate(engine.topological_order(grads), grads)
    assert list(grads) == [x] and grads[x].item() == 4 * 27 + 6


class Keeper(nn.Module):
    def __init__(self):
        self.conv, self.op = nn.Conv2D(1, 2, 3), Positive()

    def forward(self, x):
        self.hidden, _ = self.op(self.conv(x))
        return self.hidden


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.usefixtures("on_cpu")
def test_a_model_that_kept_an_op_and_an_activation_can_be_cloned(clone):
    model, x = Keeper(), minidl.randn(1, 1, 4, 4)
    y = model(x)
    twin = clone(model)
    assert twin.hidden.tolist() == y.tolist() and not twin.hidden.requires_grad
    assert twin(x).tolist() == y.tolist() and twin.conv.weight.requires_grad
    assert copy.copy(y).record is y.record


def test_the_receptive_field_passes_an_op_that_says_it_is_elementwise():
    assert minidl.summary(Keeper(), (1, 1, 8, 8)).rows[0].receptive_field == (3, 3)
