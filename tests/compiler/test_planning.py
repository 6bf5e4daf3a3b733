"""When a model gets a plan, a new plan, or none; and what the twin shares with its model."""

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


def test_the_twin_is_the_model_under_another_name(x):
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
def test_a_clone_of_the_twin_is_a_twin_of_a_clone(clone, x):
    fast = minidl.compile(nn.Conv2D(1, 2, 3))
    y = fast(x)
    other = clone(fast)
    fast.bias.data += 1
    assert other(x).tolist() == y.tolist() and "stage" in str(other.plan)


def test_tools_see_through_the_twin(x):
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
def test_a_change_gets_a_new_plan(change, x):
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
    assert fast.plan is not plan


def test_each_shape_dtype_and_argument_has_its_plan_and_old_ones_come_back(x):
    model = Net(lambda self, y, factor=1, other=None: y * factor + (0 if other is None else other))
    fast, plans = minidl.compile(model), []
    calls = [((x,), {}), ((x[:2],), {}), ((x, 2), {}), ((x, 2.5), {}), ((x,), {"other": x.mean()})]
    for args, kwargs in calls * 2:
        assert_same(fast, model, *args, **kwargs)
        plans.append(fast.plan)
    assert len(set(plans)) == len(calls) and not any(plan.reason for plan in plans)
    assert_same(fast, model.astype("float64"), x.astype("float64"))


def counts(self, y):
    self.calls = getattr(self, "calls", 0) + 1
    return y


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


OBSTACLES = [
    (lambda self, y: y * 2 if y.sum() > 0 else y, r"reads a tensor's value.*test_planning.py:\d+"),
    (lambda self, y: y * y.numpy(), "reads"),
    (lambda self, y: y * y.data, "reads"),
    (lambda self, y: y + minidl.tensor(y), "reads"),
    (lambda self, y: y[y > 0], "reads"),
    (lambda self, y: y * np.asarray(y).max(), "reads"),
    (catches, "reads"),
    (lambda self, y: y + minidl.randn(y.shape), "random"),
    (lambda self, y: F.dropout(y, float(minidl.rand(1, dtype="f8")._data[0]) / 2), "random"),
    (lambda self, y: y * random.random(), "random"),
    (lambda self, y: y * np.random.rand(), "random"),  # noqa: NPY002
    (counts, "changes an attribute"),
    (writes_a_view, "in place"),
    (retains, "hooks into"),
    (chooses_a_backend, "backend"),
    (lambda self, y: minidl.ones(2), "no op has made"),
    (lambda self, y: y * minidl.grad((y * y).sum(), [y], retain_graph=True)[0], "backward pass"),
]


@pytest.mark.parametrize(("after", "reason"), OBSTACLES)
def test_what_a_plan_could_not_repeat_runs_op_by_op(after, reason, x):
    model = Net(after)
    fast = minidl.compile(model)
    for sign in (1, -9):
        assert_same(fast, model, sign * x)
        assert re.search(reason, fast.plan.reason)
    assert getattr(model, "calls", 4) == 4


def test_a_result_whose_shape_depends_on_the_values(x):
    model = Net(lambda self, y: F.max_pool(Nonzero()(F.dropout(y.detach()))[:, None], 1))
    fast = minidl.compile(model)
    for _ in range(3):
        assert_same(fast, model, minidl.tensor(np.random.default_rng(_).normal(size=x.shape), "f4"))
    assert "Nonzero" in fast.plan.reason


def test_other_arguments_and_backends_run_op_by_op(x):
    model = Net()
    fast = minidl.compile(model)
    assert_same(fast, model, x.numpy())
    assert "ndarray" in fast.plan.reason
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


@pytest.mark.parametrize("after", [residual, stops_gradients, lambda self, y: y * OUTSIDE])
@pytest.mark.parametrize("mode", [minidl.enable_grad, minidl.no_grad])
def test_usual_idioms_get_a_plan(after, mode, x):
    model = Net(after)
    fast = minidl.compile(model)
    for _ in range(2):
        with mode():
            assert_same(fast, model, minidl.randn(x.shape) + _)
        assert not fast.plan.reason
        OUTSIDE.data += 1
        model.conv.bias.data = model.conv.bias.data + 1


def test_results_keep_their_structure(x):
    Pair = namedtuple("Pair", "a b")
    fast = minidl.compile(Net(lambda self, y, given: {"p": Pair(y, [None, 3]), "given": given[0]}))
    fast(x, [x])
    result = fast(x, [other := x + 1])
    assert result["given"] is other and result["p"].b == [None, 3] and not fast.plan.reason


def test_a_users_op_runs_between_stages(x):
    class Square(minidl.Op):
        def forward(self, y):
            return y * y

        def backward(self, grad, y):
            return 2 * y * grad

    model = Net(lambda self, y: F.max_pool(Square()(y), 2))
    fast = minidl.compile(model)
    assert_same(fast, model, x)
    lines = [line for line in str(fast.plan).splitlines()[1:] if not line.startswith(" ")]
    assert [line.split()[0] for line in lines] == ["stage", "by", "stage"] and "Square" in lines[1]


def test_the_passes_can_be_printed(x):
    layers = nn.Conv2D(1, 2, 3), nn.ReLU(), nn.MaxPool2D(2), nn.UpSampling2D(), nn.Conv2D(2, 1, 1)
    fast = minidl.compile(nn.Sequential(*layers))
    fast(x)
    titles = [line.split()[-1] for line in fast.plan.passes().splitlines() if line[0] != " "]
    fusions = ["pool_before_relu", "pool_before_bias", "fold_upsampling", "fuse_relu"]
    assert titles == ["lowering", *fusions, "gradients"]
    assert "max_pool(t0, 0.bias, relu)" in str(fast.plan)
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


def test_several_threads_call_one_twin(small_chunks):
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
        (Net, "auto", False),
        (Net, True, True),
    ],
)
def test_fit_compiles_by_itself_only_our_own_layers(make, choice, is_compiled):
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
