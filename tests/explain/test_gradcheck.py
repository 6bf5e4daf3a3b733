"""gradcheck passes what is right, touches nothing, and explains what is wrong."""

import re

import numpy as np
import pytest

import minidl
from minidl import gradcheck, nn
from minidl.nn import functional as F


def op(forward, backward, name="Mine"):
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return lambda x, *others: x.apply(type(name, (minidl.Op,), methods)(), *others)


def failure(f, inputs, order=1):
    with pytest.raises(RuntimeError, match="gradcheck") as caught:
        gradcheck(f, inputs, order)
    return str(caught.value)


@pytest.mark.parametrize("order", [1, 2, 3])
def test_right_gradients_pass(order):
    x, w = minidl.randn(2, 3), minidl.randn(3, 4)
    assert gradcheck(lambda x, w: (x @ w).tanh().var(0), (x, w), order) is True


@pytest.mark.parametrize(
    ("f", "inputs"),
    [
        (lambda x: x * x, [np.array(3.0)]),
        (lambda x: x * x, [np.zeros((0, 3))]),
        (lambda x: x**3, [np.array([1e6, -1e-3, 2.0])]),
        (lambda x: x.log(), [np.array([1e-4, 1.0])]),
        (lambda x: F.relu(x) * x, [np.array([3e-7, -1.0])]),
        (lambda x: minidl.pad(x, 1, constant_values=-np.inf), [np.ones(2)]),
        (lambda x, unused: x.exp(), [np.ones(2), np.ones(3)]),
        (lambda x, axis: (x.max(axis), x.argmax(axis), x * x), [np.arange(6.0).reshape(2, 3), 1]),
        (F.cross_entropy, [np.arange(6.0).reshape(2, 3), np.array([0, 2])]),
        (F.dropout, [np.ones(20)]),
    ],
)
def test_awkward_but_right_functions_pass(f, inputs):
    assert gradcheck(f, inputs, order=2)


def test_nothing_is_touched():
    x, constant = minidl.randn(3, requires_grad=True), minidl.randn(3)
    x.grad = gradient = minidl.ones(3)
    pending, array, values = (x * x).sum(), x.data, x.numpy()
    state = minidl.get_rng_state()
    with minidl.no_grad():
        assert gradcheck(lambda x, c: F.dropout(x * c), (x, constant), order=2)
    failure(lambda x, c: x.detach() * x, (x, constant))
    assert gradcheck(lambda c: c * c, constant)
    assert x.data is array and x.grad is gradient and minidl.get_rng_state() == state
    assert constant.dtype == np.float32 and not constant.requires_grad
    pending.backward()
    np.testing.assert_allclose(x.grad, 1 + 2 * values)


def test_a_recorded_result_can_be_an_input():
    y = minidl.randn(3, requires_grad=True) * 2
    assert gradcheck(lambda y: y.sin(), [y])
    y.sum().backward()


def test_only_inputs_that_require_a_gradient_are_checked_if_any_does():
    def f(a, b):
        return a * b.detach()

    assert gradcheck(f, (minidl.randn(3, requires_grad=True), minidl.randn(3)))
    assert "input 1" in failure(f, (minidl.randn(3), minidl.randn(3)))


def test_parameters_may_be_reached_through_their_layer():
    layer, x = nn.Linear(3, 2), minidl.randn(4, 3, requires_grad=True)
    inputs = (x, *layer.parameters())
    assert gradcheck(lambda x, *_: layer(x).tanh(), inputs, order=2)
    assert "input 2" in failure(lambda x, *_: layer(x) * layer.bias.detach(), inputs)
    assert layer.weight.dtype == np.float32


def test_a_float32_module_is_checked_and_left_alone():
    model = nn.Sequential(nn.Conv2D(1, 2, 3), nn.BatchNorm2D(2), nn.Dropout(), nn.MaxPool2D(2))
    before = model.state_dict()
    assert gradcheck(model, minidl.randn(2, 1, 6, 6), order=2)
    for name, value in model.state_dict().items():
        np.testing.assert_array_equal(value.numpy(), before[name].numpy(), strict=True)


def test_the_report_names_the_op_the_element_and_both_values():
    mask = np.ones((20, 30))
    mask[17, 4] = 1.01
    wrong = op(lambda a, b: a * b, lambda g, a, b: (g * b, g * a * mask), "Product")
    x = minidl.randn(20, 30)
    report = failure(lambda x: wrong(x.exp(), x.sin()).sum(), x)
    assert "Product, op 3 of f" in report
    assert "input 1, of shape (20, 30), at element (17, 4)" in report
    assert "the result at element (17, 4)" in report
    values = [float(line.split()[-1]) for line in report.splitlines()[3:5]]
    assert values == pytest.approx(x[17, 4].exp().item() * np.array([1.01, 1]), rel=1e-5)


MATRIX = np.arange(9.0).reshape(3, 3) ** 2


@pytest.mark.parametrize(
    ("f", "shapes", "cause"),
    [
        (op(lambda x: x * x, lambda g, x: g * x), [(3,)], "constant factor: backward gives 0.5 "),
        (op(np.cos, lambda g, x: g * x.sin()), [(3,)], "wrong sign"),
        (op(np.cos, lambda g, x: g * x.sin()), [()], "wrong sign"),
        (op(np.sin, lambda g, x: x.cos()), [(3,)], "ignores the incoming gradient"),
        (op(np.add, lambda g, a, b: (g, None)), [(3,), (3,)], "None or zeros"),
        (op(np.add, lambda g, a, b: (g, g[0])), [(4, 3), (3,)], "missing broadcast sum"),
        (op(np.add, lambda g, a, b: (g, g.mean(0))), [(4, 3), (3,)], "missing broadcast sum"),
        (op(np.transpose, lambda g, x: g), [(3, 3)], "transpose"),
        (op(np.matmul, lambda g, a, b: (g @ b, a.T @ g)), [(2, 3), (3, 3)], "transpose"),
        (op(lambda x: MATRIX @ x, lambda g, x: MATRIX @ g), [(3,)], "transpose"),
        (op(np.sin, lambda g, x: g * np.nan), [(3,)], "backward gives NaN"),
        (lambda x: x.sin() + x.detach(), [(3,)], "leaves the tape"),
        (lambda x: x.astype("float32"), [(3,)], "rounded to float32"),
        (lambda x: x * np.nan, [(3,)], "result is NaN"),
        (lambda x: x * np.random.default_rng().random(3), [(3,)], "two runs"),
    ],
)
@pytest.mark.usefixtures("on_cpu")
def test_the_likely_cause_is_named(f, shapes, cause):
    assert cause in failure(f, [minidl.randn(shape) for shape in shapes])


def test_a_kink_is_named():
    report = failure(lambda x: F.relu(x * 2), minidl.tensor([1.0, 0.0]))
    assert "ReLU" in report and "kink" in report and "element (1,)" in report


@pytest.mark.parametrize(
    "backward", [lambda g, x: g * np.cos(x.data), lambda g, x: g.detach() * x.cos()]
)
def test_a_backward_that_leaves_the_tape_fails_only_at_order_2(backward):
    f, x = op(np.sin, backward, "Sine"), minidl.randn(3)
    assert gradcheck(f, x)
    report = failure(f, x, order=2)
    assert "Sine" in report and "order 2" in report and "leaves the tape" in report


def test_a_wrong_op_inside_a_backward_is_blamed():
    cosine = op(np.cos, lambda g, x: g * x.sin(), "Cosine")
    report = failure(op(np.sin, lambda g, x: g * cosine(x), "Sine"), minidl.randn(3), order=2)
    assert "Cosine" in report and "wrong sign" in report


def test_a_formula_used_only_with_create_graph_is_checked():
    f = op(np.sin, lambda g, x: g * x.cos() * (2 if (x + 0).requires_grad else 1))
    assert gradcheck(f, minidl.randn(3))
    assert "Mine" in failure(f, minidl.randn(3), order=2)


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="order"):
        gradcheck(abs, minidl.ones(2), order=0)
    with pytest.raises(ValueError, match="floats"):
        gradcheck(abs, minidl.tensor([1, 2]))
    with pytest.raises(TypeError, match="float Tensors, got int64"):
        gradcheck(lambda x: x.argmax(), minidl.ones(2))


@pytest.mark.parametrize("backward", [lambda g, x: 2 * x, lambda g, x: 2 * x * g * abs(g)])
def test_the_two_numbers_of_a_report_differ(backward):
    class Square(minidl.Op):
        def forward(self, x):
            return x * x

        def backward(self, grad, x):
            return backward(grad, x)

    with pytest.raises(RuntimeError) as error:
        gradcheck(Square(), [minidl.tensor([3.0, 1.0])])
    ours, measured = map(float, re.findall(r"by [a-z ]+: +(\S+)", str(error.value)))
    assert abs(ours - measured) > 0.01


def test_an_op_after_dropout_is_blamed_and_dropout_is_not():
    class Twice(minidl.Op):
        def forward(self, x):
            return 2 * x

        def backward(self, grad, x):
            return grad

    with pytest.raises(RuntimeError, match="Twice, op 2"):
        gradcheck(lambda x: Twice()(F.dropout(x)), [minidl.randn(9)])
