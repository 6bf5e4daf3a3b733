"""Every case of the op table, on every backend and to second order."""

import importlib
import inspect
import pkgutil

import pytest

import minidl
import minidl.core.ops
from minidl.core.observers import Observer
from minidl.core.ops.activations import Activation
from minidl.core.ops.elementwise import Elementwise, RunKernel
from tests.op_table import CASES, assert_matches_reference, run


@pytest.mark.parametrize("case", CASES, ids=str)
def test_backend_matches_reference(case, backend):
    for dtype in ("float32", "float64"):
        assert_matches_reference(case, backend, dtype)


@pytest.mark.parametrize("case", [case for case in CASES if case.differentiable], ids=str)
def test_gradients_to_second_order(case):
    with minidl.use_backend(minidl.Backend()):
        inputs = [minidl.tensor(x, requires_grad=True) for x in case.inputs("float64")]
        assert minidl.gradcheck(case.function, inputs, order=2)


class OpsSeen(Observer):
    def __init__(self):
        self.classes = set()

    def on_forward(self, record, inputs, result):
        self.classes.add(type(record.op))


# Base classes, and an op that only a gradient without `create_graph` applies
NOT_SEEN = minidl.Op, Elementwise, Activation, RunKernel


def all_ops():
    for module in pkgutil.walk_packages(minidl.core.ops.__path__, "minidl.core.ops."):
        for _, value in inspect.getmembers(importlib.import_module(module.name), inspect.isclass):
            if issubclass(value, minidl.Op) and value not in NOT_SEEN:
                yield value


def test_the_table_runs_every_op():
    with minidl.use_backend(minidl.Backend()), OpsSeen() as seen:
        for case in CASES:
            inputs = [minidl.tensor(x, requires_grad=case.differentiable) for x in case.inputs()]
            result = case.function(*inputs)
            if case.differentiable:  # some ops appear only in gradients
                minidl.grad(result.sum(), inputs, create_graph=True)
    assert seen.classes == set(all_ops())


def test_the_table_runs_every_kernel():
    used = set()

    class Watched(minidl.Backend):
        def __getattribute__(self, name):
            used.add(name)
            return super().__getattribute__(name)

    for case in CASES:
        run(case, Watched(), "float32")
    methods = {name for name, _ in inspect.getmembers(minidl.Backend, inspect.isfunction)}
    kernels = {name for name in methods if not name.startswith("_")}
    assert kernels - used == {"fused_update", "has_room_for", "synchronize"}  # which no op calls


def test_case_names_are_unique():
    assert len({case.name for case in CASES}) == len(CASES)
