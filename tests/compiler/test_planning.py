"""When a model gets a plan, a new plan, or none; and what a compiled module shares with it."""

import copy
import pickle
import random
import re
import types
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose

import minidl
from minidl import nn
from minidl.compiler import compiled
from minidl.nn import functional as F


class Net(nn.Module):
    """A convolution, and then `after(self, y)`."""

    def __init__(self, after=lambda self, y: y):
        self.conv, self.after, self.factor = nn.Conv2D(1, 2, 3), after, 2.0
        self.mask, self.options = np.ones(3, "f4"), types.SimpleNamespace(shift=0, more={"a": 1})

    def forward(self, x, *more, **options):
        return self.after(self, self.conv(x), *more, **options)


@pytest.fixture
def x():
    return minidl.randn(4, 1, 5, 5)


def assert_same(fast, model, *args, **kwargs):
    found = []
    for run in (fast, model):
        minidl.manual_seed(3), random.seed(3), np.random.seed(3)  # noqa: NPY002
        y = run(*args, **kwargs)
        grads = minidl.grad(y.sum(), [model.conv.bias]) if y.requires_grad else []
        found.append([y, *grads])
    for ours, theirs in zip(*found, strict=True):
        assert ours.dtype == theirs.dtype
        assert_allclose(ours.numpy(), theirs.numpy(), atol=1e-5)


def test_a_compiled_module_is_the_model_under_another_name(x):
    model = nn.Sequential(nn.Conv2D(1, 2, 3), nn.BatchNorm2D(2))
    model[0].owner = model
    fast = minidl.compile(model)
    assert list(fast.state_dict()) == list(model.state_dict()) and repr(fast) == repr(model)
    assert fast.parameters() == model.parameters() and fast[0] is model[0] and len(fast) == 2
    assert minidl.compile(fast) is fast and isinstance(fast, nn.Sequential)
    fast(x)
    assert model[1].num_batches_tracked.item() == 1
    assert not fast.eval().training and not model.training and not model[1].training
    assert "plan" not in vars(model) and not hasattr(model, "plan")
    with pytest.raises(TypeError, match="expected an instance"):
        minidl.compile(abs)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_clone_is_compiled_too(clone, x):
    fast = minidl.compile(nn.Conv2D(1, 2, 3))
    y = fast(x)
    other = clone(fast)
    fast.bias.data += 1
    assert other(x).tolist() == y.tolist() and "stage" in str(other.plan)


def test_tools_see_through_a_compiled_module(x):
    fast = minidl.compile(nn.Sequential(nn.Conv2D(1, 2, 3), nn.ReLU()))
    assert [row.kind for row in minidl.summary(fast, x.shape).rows] == [
        "Sequential",
        "Conv2D",
        "ReLU",
    ]
    with minidl.Tape() as tape:
        fast(x)
    assert [entry.name for entry in tape] == ["Conv", "ReLU"] and "Tape" in fast.plan.reason
    with pytest.raises(RuntimeError, match="Conv passed on NaN"), minidl.detect_anomaly():
        fast(minidl.full(x.shape, np.nan))
    outer = minidl.compile(nn.Sequential(fast, nn.MaxPool2D(2)))
    assert outer(x).record.sources[1] is fast[0].weight  # all three layers are one op


CHANGES = {
    "attribute": lambda m: setattr(m, "factor", 3.0),
    "array in place": lambda m: m.mask.fill(5),
    "setting of an object": lambda m: setattr(m.options, "shift", 1),
    "dict in an object": lambda m: m.options.more.update(a=4),
    "layer": lambda m: setattr(m, "conv", nn.Conv2D(1, 2, 3)),
    "layer's setting": lambda m: setattr(m.conv, "stride", (2, 1)),
    "parameter": lambda m: setattr(m.conv, "weight", nn.Parameter(minidl.ones(2, 1, 1, 3))),
    "parameter's shape": lambda m: setattr(m.conv.weight, "data", np.ones((2, 1, 1, 3), "f4")),
    "mode": lambda m: m.eval(),
    "frozen weight": lambda m: setattr(m.conv.weight, "requires_grad", False),
    "hook": lambda m: m.conv.register_forward_hook(lambda module, args, y: y * 7),
    "threads": lambda m: minidl.set_num_threads(5),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_followed(change, x):
    def after(self, y):
        y = F.dropout(y, 0.5, self.training) * self.factor * self.mask
        return y + self.options.shift + self.options.more["a"]

    model = Net(after)
    fast = minidl.compile(model)
    fast(x)
    plan = fast.plan
    assert_same(fast, model, x + 1)
    assert fast.plan is plan and not plan.reason
    CHANGES[change](model)
    assert_same(fast, model, x)
    assert not fast.plan.reason


LAYER_CHANGES = {
    "layer": lambda m: m.__setitem__(0, nn.Conv2D(1, 2, 3)),
    "appended layer": lambda m: m.append(nn.Tanh()),
    "setting": lambda m: setattr(m[0], "stride", (2, 1)),
    "list in place": lambda m: m[3].unflattened_size.reverse(),
    "parameter": lambda m: setattr(m[0], "weight", nn.Parameter(minidl.ones(2, 1, 1, 3))),
    "parameter's shape": lambda m: setattr(m[0].weight, "data", np.ones((2, 1, 1, 3), "f4")),
    "mode": lambda m: m.eval(),
    "frozen weight": lambda m: setattr(m[0].bias, "requires_grad", False),
    "hook": lambda m: m[0].register_forward_hook(lambda module, args, y: y * 7),
    "forward of an instance": lambda m: setattr(m[1], "forward", F.tanh),
}


@pytest.mark.parametrize("change", LAYER_CHANGES)
def test_our_own_layers_are_not_called_again_until_one_changes(change, x, monkeypatch):
    layers = nn.Conv2D(1, 2, 3), nn.ReLU(), nn.Dropout(), nn.Unflatten(1, (1, 2))
    model = nn.Sequential(*layers)
    fast = minidl.compile(model)

    def both():
        found = []
        for run in (fast, model):
            minidl.manual_seed(3)
            model.zero_grad()
            (y := run(x)).sum().backward()
            found.append([y.numpy()])
            found[-1] += [p.grad.numpy() for p in model.parameters() if p.grad is not None]
        for ours, theirs in zip(*found, strict=True):
            assert_allclose(ours, theirs, atol=1e-5, strict=True)

    both()
    with monkeypatch.context() as patch:
        patch.setattr(F, "conv", None)
        fast(x)
    both()
    LAYER_CHANGES[change](model)
    both()
    both()


def test_each_shape_and_dtype_has_its_plan_and_old_ones_come_back(x):
    model = Net(lambda self, y, factor=1, other=None: y * factor + (0 if other is None else other))
    fast, plans = minidl.compile(model), []
    calls = [((x,), {}), ((x[:2],), {}), ((x, 2), {}), ((x, 2.5), {}), ((x,), {"other": x.mean()})]
    for args, kwargs in calls * 2:
        assert_same(fast, model, *args, **kwargs)
        plans.append(fast.plan)
    assert plans[:5] == plans[5:] and not any(plan.reason for plan in plans)
    assert len(set(plans)) == 2  # one for each shape: a number is an input like any other
    assert_same(fast, model.astype("float64"), x.astype("float64"))


def writes_a_view(self, y):
    with minidl.no_grad():
        z = y * 2
        part = z[:1]
        part += 1
    return y * z


def retains(self, y):
    y.retain_grad()
    return y


def chooses_a_backend(self, y):
    with minidl.use_backend("plain"):
        return F.relu(y)


def catches(self, y):
    try:
        return y / y.max().item()
    except Exception:
        return y


class Nonzero(minidl.Op):
    def forward(self, y):
        return y[y > 0].reshape(1, -1)


GRAPH_BREAKS = [
    (lambda self, y: y * 2 if y.sum() > 0 else y, r"reads a tensor's value.*test_planning.py:\d+"),
    (lambda self, y: y * y.numpy(), "reads"),
    (lambda self, y: y * y.data, "reads"),
    (lambda self, y: y + minidl.tensor(y), "reads"),
    (lambda self, y: y[y > 0], "reads"),
    (lambda self, y: y * np.asarray(y).max(), "reads"),
    (lambda self, y: copy.deepcopy(y) * copy.copy(y), "reads"),
    (catches, "reads"),
    (writes_a_view, "tape|reads"),
    (retains, "place on the tape"),
    (chooses_a_backend, "backend"),
    (lambda self, y: y * minidl.grad((y * y).sum(), [y], retain_graph=True)[0], "on the tape"),
]


@pytest.mark.parametrize(("after", "reason"), GRAPH_BREAKS)
def test_a_graph_break_keeps_the_result_and_is_named(after, reason, x):
    model = Net(after)
    fast = minidl.compile(model)
    for sign in (1, -9):
        assert_same(fast, model, sign * x)
        assert re.search(reason, fast.plan.reason) and "stage of Conv" in str(fast.plan)


def test_a_result_whose_shape_depends_on_the_values(x):
    model = Net(lambda self, y: F.max_pool(Nonzero()(F.dropout(y.detach()))[:, None], 1))
    fast = minidl.compile(model)
    for _ in range(3):
        assert_same(fast, model, minidl.tensor(np.random.default_rng(_).normal(size=x.shape), "f4"))
    assert "Nonzero" in str(fast.plan)


def test_other_arguments_and_backends(x):
    model = Net()
    fast = minidl.compile(model)
    assert_same(fast, model, x.numpy())
    assert not fast.plan.reason
    with minidl.use_backend("plain"):
        assert_same(fast, model, x)
    assert "plain" in fast.plan.reason
    with pytest.raises(ValueError, match="expected 1 channels"):
        fast(minidl.ones(1, 2, 5, 5))


OUTSIDE = minidl.Tensor.wrap(np.ones(3, "f4"))


def residual(self, y):
    z = F.relu(y)
    z += y
    z *= 2
    return z


def stops_gradients(self, y):
    with minidl.no_grad():
        z = F.max_pool(y, 1)
    return y * z + y.detach() * self.conv.bias.detach().sum()


IDIOMS = [
    residual,
    stops_gradients,
    lambda self, y: y * OUTSIDE,
    lambda self, y: y * (minidl.rand(len(y), 1, 1, 1) < 0.8) / 0.8,  # stochastic depth
    lambda self, y: F.dropout(y) + (y / 2).exp() * minidl.randn_like(y),  # as in a VAE
    lambda self, y: F.dropout(y, float(minidl.rand(1)) * 0 + 0.5) * minidl.randint(1, 9, (3,)),
    lambda self, y: y * random.random() * np.random.rand(),  # noqa: NPY002
]


@pytest.mark.parametrize("after", IDIOMS)
@pytest.mark.parametrize("mode", [minidl.enable_grad, minidl.no_grad])
def test_usual_idioms_get_a_plan(after, mode, x):
    model = Net(after)
    fast = minidl.compile(model)
    for _ in range(2):
        with mode():
            assert_same(fast, model, minidl.randn(x.shape) + _)
        assert not fast.plan.reason and str(fast.plan).count("stage of") == 1
        OUTSIDE.data += 1
        model.conv.bias.data = model.conv.bias.data + 1


def test_results_keep_their_structure(x):
    Pair = namedtuple("Pair", "a b")
    fast = minidl.compile(Net(lambda self, y, given: {"p": Pair(y, [None, 3]), "given": given[0]}))
    fast(x, [x])
    result = fast(x, [other := x + 1])
    assert result["given"] is other and result["p"].b == [None, 3] and not fast.plan.reason


def test_a_users_op_runs_between_stages_and_its_backward_is_planned(x):
    strength = [1.0]

    class Blur(minidl.Op):
        def forward(self, y):
            return y * y

        def backward(self, grad, y):
            return F.conv(y * grad, minidl.ones(2, 2, 3, 3), padding=1) * strength[0]

    model = Net(lambda self, y: F.max_pool(Blur()(y), 2))
    fast = minidl.compile(model)
    for strength[0] in (1.0, -3.0):
        assert_same(fast, model, x)
    lines = [line for line in str(fast.plan).splitlines() if line.startswith(("stage", "by"))]
    assert [line.split()[-1] for line in lines] == ["Conv", "Blur", "Multiply", "MaxPool"]
    assert "stage of Multiply, Conv, Multiply" in lines and not fast.plan.reason


def test_the_passes_can_be_printed(x):
    layers = nn.Conv2D(1, 2, 3), nn.ReLU(), nn.MaxPool2D(2), nn.UpSampling2D(), nn.Conv2D(2, 1, 1)
    fast = minidl.compile(nn.Sequential(*layers))
    fast(x)
    titles = [line.split()[-1] for line in fast.plan.passes().splitlines() if line[0] != " "]
    on_ops = ["recording", "pool_before_relu", "fold_upsampling"]
    assert titles == [*on_ops, "lowering", "gradients", "fuse_relu"]
    assert "relu(max_pool(t0))" in str(fast.plan)
    assert "()" not in fast.plan.passes()  # each value has a name


def test_plans_are_bounded_and_ever_new_shapes_stop_the_planning(planning, monkeypatch):
    monkeypatch.setattr(compiled, "MOST_BYTES", 20_000)
    fast = minidl.compile(Net(lambda self, y: y * minidl.ones(y.shape)))
    for size in range(20, 40):
        fast(minidl.ones(1, 1, size, size))
        plans = fast._planner.plans._values.values()
        assert len(plans) == 1 or sum(plan.nbytes for plan in plans) <= 20_000
    assert "every call" in fast.plan.reason
    fast(minidl.ones(1, 1, 39, 39))
    assert not fast.plan.reason


def test_several_threads_call_one_compiled_module(small_chunks):
    fast = minidl.compile(nn.Sequential(nn.Conv2D(8, 16, 3), nn.ReLU(), nn.MaxPool2D(2)))
    inputs = [minidl.randn(6 + i % 3, 8, 20, 20) for i in range(24)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(minidl.no_grad()(fast.__call__), inputs))
    for x, y in zip(inputs, results, strict=True):
        assert_allclose(y.numpy(), fast.forward(x).numpy(), atol=1e-5)
    assert all(p.requires_grad and p.size for p in fast.parameters())


@pytest.mark.parametrize(
    ("make", "choice", "is_compiled"),
    [
        (lambda: nn.Conv2D(1, 2, 3), "auto", True),
        (lambda: nn.Conv2D(1, 2, 3), False, False),
        (Net, "auto", True),
        (Net, True, True),
    ],
)
def test_fit_compiles_unless_told_not_to(make, choice, is_compiled):
    seen = set()

    def loss(y, target):
        seen.add(y.record and y.record.name)
        return F.cross_entropy(y, target)

    model = nn.Sequential(make(), nn.Flatten(), nn.Linear(18, 2))
    data = minidl.data.Dataset(np.ones((9, 5, 5), np.uint8), np.arange(9) % 2)
    minidl.fit(model, data, loss=loss, compile=choice, validation=data)
    assert seen == {None, "CompiledStage" if is_compiled else "Linear"} and model.training
    with pytest.raises(ValueError, match="compile must be"):
        minidl.fit(model, data, compile="yes")
