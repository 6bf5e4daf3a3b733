"""A compiled model computes what the model does."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import minidl
from minidl import nn, optim
from minidl.nn import functional as F
from tests.compiler.networks import RandomNetwork


def everything(model, x, seed):
    """The outputs without and with gradients, each gradient, and the buffers afterwards."""
    minidl.manual_seed(seed)
    x = minidl.tensor(x, requires_grad=seed % 2 == 0)
    with minidl.no_grad():
        found = model(x)
    outputs = model(x)
    used = outputs if seed % 3 else outputs[-1:]  # what leads only to the others gets None
    loss = sum((y * minidl.randn(y.shape)).sum() for y in used)
    if loss.requires_grad:
        loss.backward()
    found += [*outputs, x.grad, *(p.grad for p in model.parameters())]
    found += [buffer for _, buffer in model.named_buffers()]
    return [y.requires_grad for y in outputs], [y if y is None else y.numpy() for y in found]


@pytest.mark.parametrize("seed", range(150))
def test_a_random_network(seed, small_chunks):
    minidl.set_num_threads(seed % 3 + 1)
    check_network(RandomNetwork, seed)


def check_network(make, seed):
    """Compare `make(seed)`, compiled, with the textbook in float64. Returns the compiled model."""
    with minidl.use_backend("numpy"):
        model = make(seed)
    fast = minidl.compile(copy.deepcopy(model).to(minidl.get_backend().device))
    x = minidl.randn(model.input_shape).numpy()
    flags, found = everything(fast, x, seed)
    assert not fast.plan.reason
    with minidl.use_backend("plain"):
        _, singles = everything(copy.deepcopy(model), x, seed)
        expected_flags, expected = everything(model.astype("float64"), x.astype("f8"), seed)
    assert flags == expected_flags
    largest = max(abs(x).max() for x in expected if x is not None)
    for ours, single, exact in zip(found, singles, expected, strict=True):
        assert (ours is None) == (exact is None)
        if ours is not None:
            # BatchNorm can magnify rounding, and leaves the bias before it nothing but rounding.
            rounding = 8 * abs(single - exact).max() + 1e-6 * largest
            assert_allclose(ours, exact, 0, 1e-5 * abs(exact).max() + rounding)
    return fast


@pytest.mark.parametrize("seed", range(12))
def test_gradcheck_goes_through_the_planner(seed, small_chunks):
    model = RandomNetwork(seed, small=True)
    fast, x = minidl.compile(model), minidl.randn(model.input_shape, requires_grad=True)
    inputs = [x, *model.astype("float64").parameters()]
    assert minidl.gradcheck(lambda x, *_: fast(x), inputs, order=1 + seed % 2)
    assert "float64" in str(fast.plan)


def cnn():
    return nn.Sequential(
        *[nn.Conv2D(2, 16, 3), nn.BatchNorm2D(16), nn.ReLU(), nn.Conv2D(16, 8, 3), nn.ReLU()],
        *[nn.MaxPool2D(2), nn.Flatten(), nn.Dropout(0.1), nn.Linear(72, 3)],
    )


def train(model, steps=4):
    minidl.manual_seed(1)
    optimizer = optim.SGD(model.parameters(), 0.05, momentum=0.9)
    for step in range(steps):
        optimizer.zero_grad()
        for batch in (6, 5 + step % 2):  # the gradients of two batches add up
            F.cross_entropy(model(minidl.randn(batch, 2, 10, 10)), np.arange(batch) % 3).backward()
        optim.clip_grad_norm(model.parameters(), 0.5)
        optimizer.step()
    return np.concatenate([x.numpy().ravel() for x in model.state_dict().values()])


def test_training_goes_the_same_way_and_repeats_bit_for_bit(small_chunks):
    minidl.set_num_threads(3)
    model = cnn()
    first, second = (train(minidl.compile(copy.deepcopy(model))) for _ in range(2))
    assert_array_equal(first, second)
    assert_allclose(first, train(model), atol=2e-5)


def test_dropout_is_fresh_at_each_call():
    fast, x = minidl.compile(cnn()), minidl.randn(6, 2, 10, 10)
    assert len({fast(x).numpy().tobytes() for _ in range(3)}) == 3


def test_two_forward_passes_before_a_backward_and_two_backward_passes():
    model, inputs = cnn().eval(), minidl.randn(2, 40, 2, 10, 10)
    grads = []
    for run in (model, minidl.compile(model)):
        a, b = run(inputs[0]), run(inputs[1])
        model.zero_grad()
        (a * b).sum().backward(retain_graph=True)
        a.sum().backward()
        grads.append(np.concatenate([p.grad.numpy().ravel() for p in model.parameters()]))
    assert_allclose(*grads, atol=1e-4)


def test_no_array_that_a_user_holds_is_reused():
    layer = nn.Conv2D(64, 64, 3)
    fast = minidl.compile(nn.Sequential(layer, nn.ReLU()))

    def arrays():
        x, layer.weight.grad = minidl.randn(8, 64, 12, 12, requires_grad=True), None
        y = fast(x)
        y.sum().backward()
        return y.data[1:], x.grad.data, layer.weight.grad.data

    held = arrays()
    copies = [array.copy() for array in held]
    arrays(), arrays()
    assert all(map(np.array_equal, held, copies))


def test_two_leaves_that_get_one_gradient_have_their_own_copies():
    class Sum(nn.Module):
        def __init__(self):
            self.a, self.b = (nn.Parameter(minidl.randn(3, 4)) for _ in range(2))

        def forward(self, x):
            return F.linear(x, self.a + self.b)

    fast = minidl.compile(Sum())
    fast(minidl.ones(2, 4)).sum().backward()
    fast.a.grad *= 0
    assert fast.b.grad.tolist() == [[2] * 4] * 3
    for old, new in [(fast.a, fast.b), (fast.b, fast.a)]:  # only one has a gradient to add to
        old.grad, new.grad = minidl.ones(3, 4), None
        fast(minidl.ones(2, 4)).sum().backward()
        assert (old.grad.tolist(), new.grad.tolist()) == ([[3] * 4] * 3, [[2] * 4] * 3)


@pytest.mark.parametrize(
    "change", [lambda m, x, y: m[0].weight, lambda m, x, y: x, lambda m, x, y: y]
)
def test_a_write_between_forward_and_backward_is_an_error(change):
    fast = minidl.compile(nn.Sequential(nn.Conv2D(1, 2, 3), nn.ReLU()))
    x = minidl.randn(2, 1, 5, 5, requires_grad=True)
    y = fast(x)
    change(fast, x, y).data += 1
    with pytest.raises(RuntimeError, match="changed in place"):
        y.sum().backward()


def test_a_gradient_penalty_and_a_jvp():
    model, x = cnn().eval(), minidl.randn(4, 2, 10, 10, requires_grad=True)

    def second_order(run):
        (first,) = minidl.grad(run(x).tanh().sum(), [x], create_graph=True)
        grads = minidl.grad((first * first).sum(), model.parameters())
        return [*grads, minidl.jvp(run, (x,), (x,))[1]]

    for ours, theirs in zip(second_order(minidl.compile(model)), second_order(model), strict=True):
        assert_allclose(ours.numpy(), theirs.numpy(), atol=1e-5)


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("place", [(0, 0), (8, 8)], ids=["pooled", "left out by the pool"])
def test_a_value_that_is_not_finite_reaches_the_same_results(value, place):
    model = nn.Sequential(nn.Conv2D(32, 8, 3), nn.ReLU(), nn.MaxPool2D(2))
    x = minidl.randn(3, 32, 9, 9)
    x[1, 2, *place] = value
    found = []
    for run, backend in [(minidl.compile(model), minidl.get_backend()), (model, "plain")]:
        with minidl.use_backend(backend), np.errstate(invalid="ignore"):
            y = run(x)
            found.append([y.numpy(), minidl.grad(y.sum(), [model[0].weight])[0].numpy()])
    for ours, theirs in zip(*found, strict=True):
        assert_allclose(ours, theirs, atol=1e-4)


def test_batch_statistics_far_from_zero(small_chunks):
    minidl.set_num_threads(3)
    layer, x = nn.BatchNorm2D(3, momentum=1), minidl.randn(7, 3, 9, 9) + 1e4
    minidl.compile(layer)(x)
    assert_allclose(layer.running_var.numpy(), x.numpy().astype("f8").var((0, 2, 3), ddof=1), 1e-3)


def test_weights_that_were_written_without_notice_are_used():
    fast, x = minidl.compile(cnn().eval()), minidl.randn(1, 2, 10, 10)
    with minidl.no_grad():
        before = fast(x)
        fast[0].weight.data[...] *= 2
        fast[1].running_mean.data[...] = 1
        assert "fold_batch_norm(" in str(fast.plan)
        assert_allclose(fast(x).numpy(), fast.forward(x).numpy(), atol=1e-5)
        assert not np.allclose(fast(x).numpy(), before.numpy(), atol=1e-3)


@pytest.mark.parametrize(
    "change",
    [
        lambda w: w.__setitem__((-1, -1, -1, -1), 5),
        lambda w: w.__setitem__(slice(2), w[1::-1].copy()),
        lambda w: np.negative(w, out=w),
    ],
    ids=["one element", "two filters change places", "every sign"],
)
@pytest.mark.parametrize("channels", [5, 64])
def test_weights_that_were_prepared_once_are_never_stale(change, channels, small_chunks):
    minidl.set_num_threads(2)
    model = nn.Sequential(nn.Conv2D(channels, 63, 3, padding=1), nn.BatchNorm2D(63)).eval()
    fast, x, array = minidl.compile(model), minidl.randn(1, channels, 24, 24), model[0].weight.data
    with minidl.no_grad():
        for _ in range(3):
            before = fast(x).numpy()
            assert_array_equal(fast(x).numpy(), before)
            change(array)  # which was taken before the first call
            assert_allclose(fast(x).numpy(), model(x).numpy(), atol=1e-4)


def test_threads_that_share_a_plan_for_different_weights():
    class Convolution(nn.Module):
        forward = staticmethod(F.conv)

    fast, x, weights = (
        minidl.compile(Convolution()),
        minidl.randn(1, 8, 9, 9),
        minidl.randn(4, 8, 8, 3, 3),
    )
    expected = [F.conv(x, weight).numpy() for weight in weights]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda i: fast(x, weights[i % 4]).numpy(), range(200)))
    assert_allclose(found, expected * 50, atol=1e-4)


@pytest.mark.parametrize("seed", range(200, 280))
def test_a_random_network_on_one_image_after_another(seed):
    model = RandomNetwork(seed).eval()
    fast, exact = minidl.compile(model), copy.deepcopy(model).astype("float64")
    images = minidl.randn(3, 1, *model.input_shape[1:])

    def outputs(run, x):
        minidl.manual_seed(seed)  # for dropout
        with minidl.no_grad():
            return run(x)

    found = [outputs(fast, x) for x in images]  # all are held before any is compared
    assert not fast.plan.reason
    for x, results in zip(images, found, strict=True):
        with minidl.use_backend("plain"):
            singles, expected = outputs(model, x), outputs(exact, x.astype("float64"))
        for ours, single, y in zip(results, singles, expected, strict=True):
            rounding = 8 * abs(single - y).max().item() + 1e-6
            assert_allclose(ours.numpy(), y.numpy(), 0, 1e-5 * abs(y).max().item() + rounding)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_one_image_that_is_not_finite_leaves_no_trace_in_the_next(value):
    model = nn.Sequential(nn.Conv2D(1, 4, 3, padding=1), nn.MaxPool2D(3, 2, 1), nn.ReLU())
    fast, (bad, good) = minidl.compile(model), minidl.randn(2, 1, 1, 9, 9)
    bad[0, 0, 0, 0] = value
    with minidl.no_grad(), np.errstate(invalid="ignore"):
        for x in (bad, good):
            assert_allclose(fast(x).numpy(), model(x).numpy(), atol=1e-5)


def test_threads_that_each_predict_their_own_images():
    fast, images = minidl.compile(cnn().eval()), minidl.randn(200, 1, 2, 10, 10)
    backend = minidl.get_backend()

    def predict(x):
        with minidl.use_backend(backend), minidl.no_grad():
            return fast(x).numpy()

    expected = [predict(x) for x in images]
    with ThreadPoolExecutor(4) as pool:
        assert_array_equal(list(pool.map(predict, images)), expected)
