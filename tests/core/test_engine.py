"""The backward pass, `grad`, `jvp`, users' Ops, and the rules that keep gradients right."""

import gc
import operator
import threading
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose

import minidl
from minidl import nn, optim
from minidl.core import observers
from minidl.nn import functional as F


def leaf(data, dtype=None):
    return minidl.tensor(data, dtype, requires_grad=True)


class Square(minidl.Op):
    def forward(self, x):
        return x * x

    def backward(self, grad, x):
        return 2 * x * grad


class SquareOnArrays(Square):
    def backward(self, grad, x):
        return minidl.tensor(2 * x.data * grad.data)


@pytest.fixture
def no_gc():
    gc.disable()
    yield
    gc.enable()


# Backward


@pytest.mark.slow
def test_a_long_chain_needs_no_recursion():
    y = x = leaf(0.0)
    for _ in range(100_000):
        y = y + 1
    y.backward()
    del y
    assert x.grad.item() == 1


def test_a_second_pass_adds_without_stale_gradients():
    x = leaf(1.0)
    y = 3 * (2 * x)
    y.backward(retain_graph=True)
    y.backward()
    assert x.grad.item() == 12


def test_a_spent_tape_is_refused_and_adds_nothing():
    x, other = leaf(1.0), leaf(1.0)
    y = x + 1
    y.backward()
    with pytest.raises(RuntimeError, match="retain_graph"):
        (y * other).backward()
    assert x.grad.item() == 1 and other.grad is None


def test_broadcasting_is_undone():
    a, b = leaf(np.ones((2, 1))), leaf(np.ones(3))
    (a * b).sum().backward()
    assert (a.grad.tolist(), b.grad.tolist()) == ([[3], [3]], [2, 2, 2])


def test_a_repeated_index_counts_each_time_even_if_the_index_changes_later():
    x, index = leaf([1.0, 2.0, 3.0]), np.array([0, 0, 2])
    y = x[index]
    index[:] = 1
    y.sum().backward()
    assert x.grad.tolist() == [2, 0, 1]


def test_numpy_on_the_left_stays_on_the_tape():
    x = leaf([1.0, 2.0])
    (np.array([3.0, 4.0]) * x + (np.float32(2) - x)).sum().backward()
    assert x.grad.tolist() == [2, 3]


def test_each_gradient_has_its_leafs_dtype_and_its_own_memory():
    a, b, c, seed = leaf([1.0]), leaf([1.0]), leaf([1.0], "float64"), minidl.ones(1)
    (a + b + c).backward(seed)
    assert [x.grad.dtype for x in (a, b, c)] == ["float32", "float32", "float64"]
    a.grad *= 5
    assert b.grad.item() == seed.item() == 1 and not a.grad.requires_grad


def test_only_needed_gradients_are_computed():
    class Scale(minidl.Op):
        def forward(self, x, factor):
            return x * factor

        def backward(self, grad, x, factor):
            return grad * factor, lambda: pytest.fail("nobody asked for this gradient")

    x = leaf(1.0)
    x.apply(Scale(), 3).backward()
    assert x.grad.item() == minidl.grad(x.apply(Scale(), leaf(3.0)), [x])[0].item() == 3


def test_backward_checks_its_start():
    with pytest.raises(RuntimeError, match="not on the tape"):
        minidl.ones(1).backward()
    with pytest.raises(RuntimeError, match=r"\(2,\) is not a scalar"):
        (leaf([1.0, 2.0]) * 2).backward()
    with pytest.raises(ValueError, match=r"shape \(1,\)"):
        (leaf([1.0, 2.0]) * 2).backward([1.0])


def test_no_grad_nests_decorates_and_survives_errors():
    x = leaf(1.0)
    assert not minidl.no_grad()(lambda: x * 2)().requires_grad
    with pytest.raises(ZeroDivisionError), minidl.no_grad():
        with minidl.enable_grad():
            assert (x * 2).requires_grad
        assert not (x * 2).requires_grad
        raise ZeroDivisionError
    assert (x * 2).requires_grad


def test_an_observer_sees_forward_ops_and_backward_steps():
    seen = []

    class Log(observers.Observer):
        def on_forward(self, record, inputs, result):
            seen.append(record.name)

        def on_backward(self, step):
            seen.append(f"back through {step.record.name}")

    with Log():
        (leaf(1.0) * minidl.ones(()).exp()).sin().backward()
    leaf(1.0).cos()
    assert seen == ["Exp", "Multiply", "Sin", "back through Sin", "back through Multiply"]


# grad and jvp


def test_grad_gives_values_and_leaves_dot_grad_alone():
    x, unused = leaf([1.0, 2.0]), leaf([5.0])
    hidden = x * 3
    grads = minidl.grad((hidden * hidden).sum(), [x, hidden, unused, x])
    assert isinstance(grads, tuple)
    assert [g.tolist() for g in grads] == [[18, 36], [6, 12], [0], [18, 36]]
    assert x.grad is None and not any(g.requires_grad for g in grads)


def test_derivatives_of_every_order():
    y = (x := leaf(2.0)) ** 3
    values = []
    for _ in range(5):
        (y,) = minidl.grad(y, [x], create_graph=True)
        values.append(y.item())
    assert values == [12, 12, 6, 0, 0]


def test_a_gradient_penalty_trains():
    x, w = leaf(3.0), leaf(2.0)
    y = (w * x) ** 2
    (slope,) = minidl.grad(y, [x], create_graph=True)
    (y + slope).backward()
    assert w.grad.item() == 2 * 2 * 9 + 4 * 2 * 3


def test_jvp_is_the_jacobian_times_the_tangent(rng):
    x, w, dx, dw = (rng.normal(size=shape) for shape in [(2, 3), (3, 4)] * 2)
    with minidl.no_grad():
        y, tangent = minidl.jvp(lambda x, w: (x @ w).sin(), (x, w), (dx.tolist(), dw))
    assert_allclose(y, np.sin(x @ w), rtol=1e-12)
    assert_allclose(tangent, np.cos(x @ w) * (dx @ w + x @ dw), rtol=1e-12)
    assert not y.requires_grad and not tangent.requires_grad


def test_jvp_of_trivial_functions():
    x, weight = minidl.ones(2), leaf([3.0, 4.0])
    for f, expected in [(lambda x: x, [1, 2]), (lambda x: weight * 2, [0, 0])]:
        assert minidl.jvp(f, (x,), ([1, 2],))[1].tolist() == expected
    assert weight.grad is None and not x.requires_grad


def test_grad_and_jvp_refuse_bad_arguments():
    x = leaf([1.0, 2.0])
    with pytest.raises(RuntimeError, match="input 1"):
        minidl.grad(x.sum(), [x, x.detach()])
    with pytest.raises(TypeError, match="one Tensor"):
        minidl.grad([x.sum()], [x])
    with pytest.raises(TypeError, match="one Tensor"):
        minidl.jvp(minidl.Tensor.numpy, (x,), (x,))
    with pytest.raises(TypeError, match="tuples"):
        minidl.jvp(abs, x, x)
    with pytest.raises(ValueError, match="shapes"):
        minidl.jvp(abs, (x,), (minidl.ones(3),))


# Users' ops


def test_a_users_op_has_gradients_of_gradients():
    assert minidl.gradcheck(lambda x: x.apply(Square()), [minidl.randn(3)], order=3)


def test_one_op_object_can_be_used_twice():
    class Total(minidl.Op):
        saves = "nothing"

        def forward(self, x):
            self.shape = x.shape
            return x.sum()

        def backward(self, grad):
            return grad.broadcast_to(self.shape)

    op, a, b = Total(), leaf([1.0]), leaf([1.0, 2.0])
    (a.apply(op) + b.apply(op)).backward()
    assert (a.grad.tolist(), b.grad.tolist()) == ([1], [1, 1])


@pytest.mark.parametrize(
    ("backward", "error", "words"),
    [
        (lambda self, grad, x: grad.data, TypeError, "must return Tensors"),
        (lambda self, grad, x: (grad, grad), RuntimeError, "2 gradients for 1"),
        (lambda self, grad, x: grad.T, RuntimeError, "transpose"),
        (minidl.Op.backward, RuntimeError, "must define backward"),
    ],
)
def test_a_faulty_backward_is_named(backward, error, words):
    op = type("Mine", (Square,), {"backward": backward})()
    with pytest.raises(error, match=f"Mine.*{words}"):
        leaf(np.ones((2, 3))).apply(op).sum().backward()


# In-place changes


def step_with_sgd(x):
    x.grad = minidl.ones(x.shape)
    optim.SGD([x], lr=1).step()


def subtract_from_data(x):
    x.data -= 1


WRITES = {
    "setitem": lambda x: operator.setitem(x, ..., 7),
    "operator": lambda x: operator.isub(x, 1),
    "floor division": lambda x: operator.ifloordiv(x, 2),
    "view": lambda x: operator.imul(x.T[1:], 3),
    "view of a detached tensor": lambda x: operator.setitem(x.detach().reshape(-1), 0, 7),
    "dlpack": lambda x: operator.iadd(minidl.from_dlpack(x), 1),
    "data operator": subtract_from_data,
    "data assignment": lambda x: setattr(x, "data", np.zeros((2, 2), np.float32)),
    "optimiser": step_with_sgd,
}
USES = {
    "power": lambda x: x**2,
    "matmul": lambda x: x @ x,
    "sine": lambda x: x.sin(),
    "maximum": lambda x: x.max(),
    "cross entropy": lambda x: F.cross_entropy(x, [0, 1]),
    "users' op": lambda x: x.apply(Square()),
    "users' op on arrays": lambda x: x.apply(SquareOnArrays()),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("use", USES)
def test_changing_a_saved_input_is_an_error(write, use):
    x = leaf([[2.0, 3.0], [4.0, 5.0]])
    y = USES[use](x).sum()
    with minidl.no_grad():
        WRITES[write](x)
    assert x.tolist() != [[2, 3], [4, 5]]
    with pytest.raises(RuntimeError, match="changed in place"):
        y.backward()
    USES[use](x).sum().backward()  # a new forward pass is fine


def test_changing_the_base_of_a_saved_view_or_a_saved_result_is_an_error():
    x = leaf([1.0, 2.0])
    from_view, result = (x[:1] ** 2).sum(), x.exp()
    with minidl.no_grad():
        x -= 1
        result[0] = 0
    for y in (from_view, result.sum()):
        with pytest.raises(RuntimeError, match="changed in place"):
            y.backward()


def test_changing_a_value_that_no_gradient_needs_is_fine():
    array, x = np.array([3.0]), leaf([2.0])
    y = x * array + x
    array[0] = 7
    with minidl.no_grad():
        x -= 1
    y.backward()
    assert x.grad.item() == 4


def test_updates_by_hand_keep_the_tensor():
    p = original = leaf([1.0, 2.0])
    (p * p).sum().backward()
    with pytest.raises(RuntimeError, match="no_grad"):
        p -= 0.25 * p.grad
    with pytest.raises(RuntimeError, match="no_grad"):
        p[0] = 1
    with minidl.no_grad():
        p -= np.float64(0.25) * p.grad
    p.data -= 0.125 * p.grad.data
    p.data -= 0.125 * p.grad
    assert p is original and p.requires_grad and p.dtype == np.float32 and p.tolist() == [0, 0]


def test_augmented_assignment_on_a_recorded_result_makes_a_new_one():
    x, total = leaf(0.0), minidl.zeros(())
    out = before = x.exp()
    out += x
    total += out
    total.backward()
    assert out is not before and x.grad.item() == 2


def test_an_in_place_update_keeps_shape_and_dtype():
    with pytest.raises(ValueError, match="shape"):
        operator.iadd(minidl.ones(2), minidl.ones(3, 2))
    with pytest.raises(TypeError, match="int64"):
        operator.itruediv(minidl.tensor([1]), 2)


# Threads


def test_no_grad_and_observers_hold_for_one_thread():
    class Intolerant(observers.Observer):
        def on_forward(self, *_):
            raise AssertionError("saw another thread's op")

    x = leaf(1.0)
    with minidl.no_grad(), Intolerant(), ThreadPoolExecutor(1) as pool:
        assert pool.submit(lambda: x * 2).result().requires_grad


def test_threads_add_to_one_leaf_without_loss():
    x, start = leaf(np.zeros(5000)), threading.Barrier(4)

    def work(_):
        start.wait()
        for _ in range(100):
            (x * 2).sum().backward()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert set(x.grad.tolist()) == {800}


# Memory


def test_a_dropped_result_is_freed_at_once(no_gc):
    x = leaf([1.0, 2.0])
    hidden = x.exp()
    y, array = hidden.sin(), weakref.ref(hidden.data)
    del hidden
    assert array() is not None
    del y
    assert array() is None


def test_backward_frees_saved_arrays(no_gc):
    hidden = leaf([1.0, 2.0]).exp()
    loss, array = hidden.sin().sum(), weakref.ref(hidden.data)
    del hidden
    loss.backward()
    assert array() is None


@pytest.mark.parametrize("trains", [True, False])
@pytest.mark.slow
def test_memory_is_flat_over_1000_steps(no_gc, trains):
    model = nn.Sequential(
        *[nn.Conv2D(1, 2, 3), nn.BatchNorm2D(2), nn.ReLU(), nn.MaxPool2D(2)],
        *[nn.Flatten(), nn.Dropout(), nn.Linear(8, 3)],
    )
    optimizer, x = optim.Adam(model.parameters()), minidl.randn(2, 1, 6, 6)

    def run(steps):
        for _ in range(steps):
            loss = F.cross_entropy(model(x), [0, 2])
            if trains:
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()

    def bytes_in_arrays():
        only_arrays = [tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)]
        return sum(x.size for x in tracemalloc.take_snapshot().filter_traces(only_arrays).traces)

    run(20)
    objects = len(gc.get_objects())
    run(950)
    assert len(gc.get_objects()) - objects < 100
    tracemalloc.start()  # which is slow, so it watches only the last steps
    try:
        run(5)
        before = bytes_in_arrays()
        run(25)
        assert bytes_in_arrays() == before
    finally:
        tracemalloc.stop()
