"""A compiled model gives what its model gives, whatever `forward` reads or does."""

import collections
import dataclasses
import gc
import inspect
import os
import random
import subprocess
import sys
import textwrap
import threading
import types
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose

import minidl
from minidl import nn, optim
from minidl.backend.numpy import NumpyBackend
from minidl.core.observers import Observer
from minidl.nn import functional as F
from tests.core.ops.test_table import all_ops
from tests.op_table import CASES


class Model(nn.Module):
    """Three dense layers and a BatchNorm, for a `forward` that each test writes."""

    def __init__(self, forward):
        minidl.manual_seed(0)
        self.a, self.b, self.c = (nn.Linear(4, 4) for _ in range(3))
        self.norm, self.function = nn.BatchNorm1D(4), forward

    def forward(self, *args):
        return self.function(self, *args)


def same_either_way(forward, script):
    """`script(model, x)` must show the same with and without compiling. Returns what it shows."""
    shown = []
    for prepare in (minidl.compile, lambda model: model):
        model = prepare(Model(forward))
        values = script(model, minidl.randn(5, 4))
        shown.append([v.numpy() if isinstance(v, minidl.Tensor) else v for v in values])
    for ours, theirs in zip(*shown, strict=True):
        if isinstance(theirs, np.ndarray):
            assert_allclose(ours, theirs, atol=1e-5, strict=True)
        else:
            assert ours == theirs
    return shown[0]


def grads(model):
    return [p.grad for p in model.parameters()]


def test_a_returned_or_stored_intermediate_value_has_its_gradient():
    def forward(self, x):
        h = F.relu(self.a(x))
        self.stored = [self.b(h)]
        return h, self.c(self.stored[0])

    def script(model, x):
        for _ in range(2):
            h, y = model(x)
            yield from minidl.grad(y.sum(), [h, model.stored[0]])

    assert all(grad.any() for grad in same_either_way(forward, script))


def two_heads(self, x):
    h = F.relu(self.a(x))
    return self.b(h), self.c(h)


def test_an_unused_head_gets_no_gradient_and_its_nan_stays_in_it():
    def script(model, x):
        model.c.weight.data[...] = np.nan
        model(x)[0].sum().backward()
        return grads(model)

    found = same_either_way(two_heads, script)
    assert found[4:6] == [None, None] and np.isfinite(found[0]).all()


def test_independent_heads_have_a_backward_pass_each():
    def script(model, x):
        for y in model(x):
            y.sum().backward()
        return grads(model)

    same_either_way(lambda self, x: (self.a(x), self.b(x)), script)


def test_a_detached_input_keeps_its_own_tape():
    def script(model, x):
        h = model.c(x)
        for _ in range(2):
            model(h).sum().backward()
        h.sum().backward()
        return grads(model)

    same_either_way(lambda self, h: self.a(h.detach()), script)


@dataclasses.dataclass(slots=True)
class Slotted:
    value: float = 1.0


def test_what_forward_reads_may_change(monkeypatch):
    def script(model, x):
        slotted, queue, table = Slotted(), collections.deque([1.0]), {"a": 0}
        for step in range(1, 4):
            monkeypatch.setattr(Model, "gain", step, raising=False)
            monkeypatch.setenv("GAIN", str(step))
            slotted.value, table["a" * step] = step, 0
            queue.appendleft(step)
            model.held = slotted, queue, table
            yield model(x)

    def forward(self, x):
        slotted, queue, table = self.held
        y = self.a(x) * self.gain * slotted.value + queue[0] + len(max(table))
        return y ** int(os.environ["GAIN"])

    same_either_way(forward, script)


def test_forward_runs_exactly_once_a_call_and_changes_its_arguments():
    def forward(self, x, skips, features):
        self.state.n += 1
        features.append(self.a(x) + skips.pop())
        return self.b(features[-1])

    def script(model, x):
        model.state, skips, features = types.SimpleNamespace(n=0), [x, 2 * x], []
        for _ in range(2):
            yield from (model(x, skips, features), model.state.n, len(skips), features[-1])
        yield type(features[0])

    assert same_either_way(forward, script)[-1] is minidl.Tensor


def test_arguments_keep_their_identity():
    def script(model, x):
        return model(x, x), model(x, x.copy()), model(x, x)

    assert same_either_way(lambda self, a, b: a * 10 if a is b else a - b, script)[2].any()


def test_no_random_state_is_put_back():
    def forward(self, x):
        thread = threading.Thread(target=lambda: self.draws.append(random.random()))
        thread.start(), thread.join()
        return self.a(x)

    def script(model, x):
        random.seed(0)
        model.draws = []
        model(x), model(x[:2]), model(x)
        return [*model.draws, random.random()]

    assert len(set(same_either_way(forward, script))) == 4


def test_a_result_that_is_thrown_away():
    def forward(self, x):
        y = self.a(x)
        aux = self.b(F.softmax(F.dropout(self.norm(y))))
        return (y, aux) if self.training else y

    def script(model, x):
        model.training = False
        return model(x), model.norm.running_mean, minidl.rand(1)

    same_either_way(forward, script)


def test_a_shared_layer_on_a_batch_of_one():
    def script(model, x):
        model(x[:1], x[1:2]).sum().backward()
        return grads(model)

    same_either_way(lambda self, a, b: self.a(a) + self.a(b), script)


def writes_an_input(self, x):
    y = self.a(x).detach()
    x *= 2
    return y + x


def writes_a_weight(self, x):
    with minidl.no_grad():
        y = self.a(x)
        self.a.weight.data[0] = 5
        self.a.bias.data = self.a.bias.data + 1
        return y + self.a(x)


def freezes_for_a_while(self, x):
    y = self.a.freeze()(x)
    return self.a.unfreeze()(y)


def reads_new_statistics(self, x):
    y = self.norm(self.norm(self.a(x)))
    return y + self.norm.running_mean + self.norm.num_batches_tracked.item()


def writes_through_a_view(self, x):
    with minidl.no_grad():
        y = self.a(x)
        first, flat = y[0], y.detach()
        first += 100
        y *= 2
        return flat + first


def catches_errors(self, x):
    y = self.a(x)
    for attempt in (lambda y: y + minidl.ones(3), lambda y: F.embedding(y.argmax(1) + 9, y)):
        try:
            y = attempt(y)
        except (ValueError, IndexError):
            y = y * 2
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        y / 0
    return y


def asks_another_thread(self, x):
    y, found = self.a(x), []
    thread = threading.Thread(target=lambda: found.append(self.b(y)))
    thread.start(), thread.join()
    return self.c(found[0]) + y


def hooks_a_gradient(self, x):
    y = self.a(x)
    y.register_hook(lambda grad: grad * 3)
    return self.b(y)


def watches(self, x):
    y = self.norm(self.a(x))
    with minidl.Tape() as tape:
        y = self.b(y) + self.norm.running_var
    return y * len(tape)


@pytest.mark.parametrize(
    "forward",
    [
        *(writes_an_input, writes_a_weight, freezes_for_a_while, reads_new_statistics, watches),
        *(writes_through_a_view, catches_errors, asks_another_thread, hooks_a_gradient),
    ],
)
def test_what_forward_does_happens_in_its_order(forward):
    def script(model, x):
        for _ in range(2):
            yield (y := model(x))
            if y.requires_grad:
                y.sum().backward()
        yield from [x, *grads(model), *model.state_dict().values()]

    same_either_way(forward, script)


def test_what_came_before_an_error_has_happened():
    def forward(self, x):
        self.kept = self.norm(self.a(x))
        raise KeyError("mine")

    def script(model, x):
        with pytest.raises(KeyError, match="mine"):
            model(x)
        return model.kept, model.norm.running_mean

    same_either_way(forward, script)


@pytest.mark.parametrize("model", [nn.Linear(4, 4), Model(lambda self, x: self.a(x) * self.big)])
def test_a_replaced_attribute_is_let_go(model):
    fast, earlier = minidl.compile(model), []
    for _ in range(4):
        model.big = minidl.ones(5, 4)
        earlier.append(weakref.ref(model.big))
        fast(minidl.ones(5, 4))
    gc.collect()
    assert [ref() for ref in earlier[:-1]] == [None] * 3


@pytest.mark.parametrize("kernel", ["conv", "relu", "batch_norm", "matmul", "conv_weight_grad"])
def test_an_overridden_kernel_is_the_one_that_runs(kernel):
    calls, tuned = [], type(minidl.get_backend())

    def counting(self, *arguments):
        calls.append([np.shape(x) for x in arguments if isinstance(x, np.ndarray)])
        return getattr(NumpyBackend if kernel == "matmul" else tuned, kernel)(self, *arguments)

    layers = nn.UpSampling2D(), nn.Conv2D(1, 2, 3), nn.BatchNorm2D(2), nn.ReLU(), nn.MaxPool2D(2)
    model, found = nn.Sequential(*layers, nn.Flatten(), nn.Linear(18, 2)), []
    with minidl.use_backend(type("Mine", (tuned,), {kernel: counting})()):
        for run in (model, fast := minidl.compile(model)):
            run(minidl.ones(3, 1, 4, 4)).sum().backward()
            found.append(sorted(calls))
            calls.clear()
    assert found[0] and found[0] == found[1] and not fast.plan.reason


class Function(nn.Module):
    def __init__(self, function):
        self.forward = function


class OpsThatGoBack(Observer):
    def __init__(self):
        self.classes = set()

    def on_backward(self, step):
        self.classes.add(type(step.record.op))


@pytest.fixture(scope="module")
def case_of():
    """For each op, the first case of the table whose backward pass goes through it."""
    found = {}
    for case in [case for case in CASES if case.differentiable]:
        with minidl.use_backend("plain"), OpsThatGoBack() as seen:
            inputs = [minidl.tensor(x, requires_grad=True) for x in case.inputs()]
            y = case.function(*inputs)
            y.backward(minidl.ones_like(y))
        found = dict.fromkeys(seen.classes, case) | found
    return found


def test_breaking_the_source_of_each_backward_breaks_a_compiled_gradient(case_of, monkeypatch):
    """The broken method lives in its op's module, as an edit of the source would."""
    assert len(case_of) > 55 and set(case_of) <= set(all_ops())
    for op, case in case_of.items():
        namespace, original = dict(vars(inspect.getmodule(op))), op.backward
        exec("def backward(self, *arguments):\n    return seen(self, *arguments)", namespace)
        were_symbols = []

        def seen(self, grad, *saved, original=original, were_symbols=were_symbols):
            were_symbols.append(type(grad) is not minidl.Tensor)
            grads = original(self, grad, *saved)
            grads = grads if isinstance(grads, tuple | list) else [grads]
            return [x if x is None else (x() if callable(x) else x) * np.nan for x in grads]

        namespace["seen"] = seen
        inputs = [minidl.tensor(x, requires_grad=True) for x in case.inputs()]
        with monkeypatch.context() as patch, np.errstate(all="ignore"):
            patch.setattr(op, "backward", namespace["backward"])
            y = minidl.compile(Function(case.function))(*inputs)
            y.backward(minidl.ones_like(y))
        assert any(np.isnan(x.grad.numpy()).any() for x in inputs if x.grad is not None), op
        assert any(were_symbols) != (op.__name__ in NEVER_PUT_OFF), op


NEVER_PUT_OFF = {"Bounded", "Move", "Take", "Put", "Power"}  # they check their inputs' values


def test_an_error_in_a_backward_stops_compiled_training(monkeypatch):
    module = minidl.core.ops.convolution
    namespace = dict(vars(module))
    exec("def backward(*_):\n    1 / 0", namespace)
    monkeypatch.setattr(module.Conv, "backward", namespace["backward"])
    model = nn.Sequential(nn.Conv2D(1, 2, 3), nn.Flatten(), nn.Linear(18, 2))
    data = minidl.data.Dataset(np.ones((4, 5, 5), np.uint8), np.arange(4) % 2)
    with pytest.raises(ZeroDivisionError):
        minidl.fit(model, data, optim.SGD(model.parameters()), compile=True)


@pytest.mark.slow
def test_numba_is_taken_only_by_those_who_compile_and_have_not_chosen(planning, monkeypatch):
    code = """
        import sys, minidl
        layer = minidl.nn.ReLU()
        layer(minidl.ones(2, 3))
        assert "numba" not in sys.modules
        fast = minidl.compile(layer)
        fast(minidl.ones(2, 3))
        print(fast.plan)
    """
    monkeypatch.setenv("MINIDL_BACKEND", "" if planning == "numba" else planning)
    printed = subprocess.check_output([sys.executable, "-c", textwrap.dedent(code)], text=True)
    assert f"on {planning}," in printed


# A `forward` that would ask for the same ops again is skipped. test_shortcuts.py has the rules.

CHANGES = {
    "a setting": lambda model: setattr(model.norm, "eps", 0.5),
    "the mode": lambda model: model.norm.eval(),
    "a new weight": lambda model: setattr(model.b, "weight", nn.Parameter(minidl.eye(4))),
    "a weight's array": lambda model: setattr(model.b.weight, "data", minidl.eye(4)),
    "no bias": lambda model: setattr(model.b, "bias", None),
    "freezing": lambda model: model.b.freeze(),
    "a hook": lambda model: model.b.register_forward_hook(lambda layer, args, y: y * 2),
    "a shared weight": lambda model: setattr(model.a, "weight", model.b.weight),
    "another layer": lambda model: setattr(model, "b", nn.Sequential(nn.Dropout(), nn.Tanh())),
    "the dtype": lambda model: model.astype("float64"),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_to_a_layer_that_was_called_before(name):
    def script(model, x):
        shown = []
        for step in range(8):
            if step == 4:
                CHANGES[name](model)
            model.zero_grad()
            y = model(x.astype(model.c.weight.dtype) + step)
            y.sin().sum().backward()
            shown += [y, *grads(model), model.norm.running_mean.copy()]
        return shown

    same_either_way(lambda self, x: self.c(self.norm(self.b(self.a(x)))), script)


def test_layers_that_are_called_twice_or_give_views_at_every_call():
    def forward(self, x):
        y = self.norm(self.b(self.norm(self.b(self.a(x)))))
        flat = self.flatten(y)
        y += 1
        return self.c(flat)

    def script(model, x):
        model.flatten = nn.Flatten()
        with minidl.no_grad():
            return [*[model(x * step) for step in range(1, 6)], model.norm.running_var]

    same_either_way(forward, script)
