"""A program that was written against a released commit keeps working, and its files still open."""

import dataclasses
import functools
import importlib.util
import json
import pickle
from pathlib import Path

import pytest
from numpy.testing import assert_allclose

from minidl.nn import functional as F
from tests.release import surface

HERE = Path(__file__).parent


@pytest.fixture(params=sorted(HERE.glob("*.json")), ids=lambda path: path.stem)
def released(request):
    return json.loads(request.param.read_text("utf-8"))


def find(name):
    path, attributes = name.split(":")
    return functools.reduce(getattr, attributes.split("."), importlib.import_module(path))


def accepts_every_call(new, old):
    """Whether the parameters `new` only add optional ones to `old`, and shift none."""
    positional = [p for p in old if "POSITIONAL" in p]
    added = [p for p in new if p not in old]
    is_optional = all(not p.endswith(" _empty") or " VAR_" in p for p in added)
    return new[: len(positional)] == positional and set(old) <= set(new) and is_optional


@pytest.mark.parametrize(
    ("new", "is_accepted"),
    [
        (lambda a, b=1, c=2, *, d=3: 0, True),
        (lambda a, c=2, b=1: 0, False),
        (lambda a, b=2: 0, False),
        (lambda x, b=1: 0, False),
        (lambda a, b=1, *, c: 0, False),
    ],
)
def test_the_comparison_of_signatures(new, is_accepted):
    old = surface.parameters(lambda a, b=1: 0)
    assert accepts_every_call(surface.parameters(new), old) == is_accepted


def test_names_and_signatures(released):
    now = {name: surface.parameters(find(name)) for name in released["names"]}
    old = {name: parameters for name, parameters in released["names"].items() if parameters}
    assert [name for name in old if not accepts_every_call(now[name], old[name])] == []
    for name, fields in released["fields"].items():
        assert [field.name for field in dataclasses.fields(find(name))][: len(fields)] == fields


def test_each_name_is_still_in_the_module_that_defined_it(released):
    for name in released["homes"]:
        assert find(name).__name__ == name.split(":")[1]


def test_every_module_can_be_imported(released):
    kernels = "minidl.backend.tuned.", "minidl.backend.compiled."  # which faster ones may replace
    paths = [path for path in released["modules"] if not path.startswith(kernels)]
    if not importlib.util.find_spec("numba"):
        paths = [path for path in paths if not path.startswith("minidl.backend.numba")]
    assert all(map(importlib.import_module, paths))


def test_flags(released):
    now = surface.flags()
    assert all(set(flags) <= set(now[command]) for command, flags in released["flags"].items())


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("commit", ["8978a41", "cf04b09"])
def test_a_pickled_model_and_its_optimiser_go_on_training(commit, monkeypatch):
    monkeypatch.setattr("pathlib.PosixPath", type(Path()))  # Windows cannot make Linux's paths
    saved = pickle.loads((HERE / f"{commit}.pickle").read_bytes())
    model, optimizer, x = saved["model"], saved["optimizer"], saved["x"]
    optimizer.zero_grad()
    F.cross_entropy(model(x), saved["y"]).backward()
    optimizer.step()
    saved["schedule"].step()
    assert_allclose(model(x).numpy(), saved["output_after_a_step"], atol=1e-5)
    assert saved["schedule"].get_last_lr() == [0.0025]
    names = [type(other).__name__ for other in saved["others"]]
    assert names == ["SGD", "Adam", "RMSprop", "Adadelta"]
    names = [getattr(tool, "__name__", type(tool).__name__) for tool in saved.get("tools", [])]
    assert names == saved.get("tool_names", [])
