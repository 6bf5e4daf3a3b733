"""The package keeps its shape: its tiers, its budget, and a framework that stands alone."""

import ast
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent / "minidl"

# From the bottom up. A part may import from its own row and from those before it.
LAYERS = [
    {"_support", "__version__"},
    {"core"},
    {"nn"},
    {"optim"},
    {"backend"},
    {"compiler"},
    {"data", "models"},
    {"training"},
    {"explain", "export"},
    {"__init__"},
    {"course"},
    {"cli"},
    {"__main__"},
]
HEIGHT = {part: height for height, parts in enumerate(LAYERS) for part in parts}
BACKEND_ONLY = {"cupy", "cupyx", "cupy_backends", "numba", "llvmlite", "threadpoolctl"}
BACKEND_ONLY |= {"concurrent", "multiprocessing"}


def imports(node, package):
    """The dotted names that run-time code under `node` imports, however it does so."""
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING"):
        children = node.orelse
    elif isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names if alias.name != "minidl")
    elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "minidl":
        yield f"minidl.{node.attr}"  # after a bare `import minidl`, what counts is what is used
    elif isinstance(node, ast.ImportFrom):
        start = package[: len(package) - node.level + 1] if node.level else []
        module = ".".join([*start, *filter(None, [node.module])])
        yield from (f"{module}.{alias.name}" for alias in node.names)
    elif isinstance(node, ast.Call) and node.args and isinstance(node.args[0], ast.Constant):
        function = getattr(node.func, "attr", None) or getattr(node.func, "id", None)
        if function in ("require", "import_module", "__import__"):
            yield node.args[0].value
    for child in children:
        yield from imports(child, package)


def forbidden_imports(path, source):
    """What the file at `path`, relative to the package, imports but may not."""
    part, found = path.parts[0].removesuffix(".py"), []
    for name in imports(ast.parse(source), ["minidl", *path.parts[:-1]]):
        library, inner, *_ = [*name.split("."), "__init__"]
        if library == "minidl":
            is_allowed = HEIGHT.get(inner, HEIGHT["__init__"]) <= HEIGHT[part]
        else:
            is_allowed = library != "torch" and (part == "backend" or library not in BACKEND_ONLY)
        if not is_allowed:
            found.append(name)
    return found


def test_every_import_is_allowed():
    paths = [path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py")]
    assert {path.parts[0].removesuffix(".py") for path in paths} <= HEIGHT.keys()
    found = {path: forbidden_imports(path, (PACKAGE / path).read_text("utf-8")) for path in paths}
    assert {str(path): names for path, names in found.items() if names} == {}


@pytest.mark.parametrize(
    ("path", "source", "is_allowed"),
    [
        ("core/a.py", "from minidl.nn import Module", False),
        ("core/a.py", "def f():\n from .. import backend", False),
        ("core/a.py", "if TYPE_CHECKING:\n from minidl.nn import Module", True),
        ("nn/a.py", "from . import b; from minidl import core", True),
        ("nn/a.py", "import minidl; minidl.fit()", False),
        ("nn/a.py", "import minidl; minidl.__version__", True),
        ("nn/a.py", "from minidl import Tensor", False),
        ("nn/a.py", "extras.require('cupy', 'cuda12', 'a GPU')", False),
        ("data/a.py", "from concurrent.futures import ThreadPoolExecutor", False),
        ("backend/a.py", "import numba", True),
        ("backend/a.py", "import torch.nn", False),
    ],
)
def test_the_check_sees_every_form_of_import(path, source, is_allowed):
    assert (not forbidden_imports(Path(path), source)) == is_allowed


def test_the_package_keeps_to_its_budget():
    files = list(PACKAGE.rglob("*.py"))
    assert len(files) <= 230
    assert sum(len(path.read_text("utf-8").splitlines()) for path in files) <= 31_600
    assert len([path for path in PACKAGE.iterdir() if path.name != "__pycache__"]) <= 16


def python(code, folder):
    """What `code` prints in a new process, which finds minidl in `folder`."""
    environment = {name: x for name, x in os.environ.items() if name != "MINIDL_BACKEND"}
    environment["PYTHONPATH"] = str(folder)
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


TRAIN = """
import sys
before = set(sys.modules)
import numpy as np
import minidl
from minidl import nn, optim

minidl.manual_seed(0)
labels = np.arange(32) % 2
images = np.random.default_rng(0).normal(0, 0.3, (32, 1, 6, 6)).astype("float32")
images[labels == 0, :, 2, :] += 1  # a horizontal or a vertical stroke
images[labels == 1, :, :, 2] += 1
layers = nn.Conv2D(1, 4, 3), nn.BatchNorm2D(4), nn.ReLU(), nn.MaxPool2D(2), nn.Dropout(0.1)
model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(16, 2))
optimizer = optim.Adam(model.parameters(), 0.03)
for _ in range(30):
    loss = nn.functional.cross_entropy(model(images), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print((model.eval()(images).argmax(1).numpy() == labels).mean(), minidl.get_backend().name)
loaded = [sys.modules[name] for name in set(sys.modules) - before]
libraries = {m.__name__.split(".")[0] for m in loaded if getattr(m, "__file__", None)}
print(minidl.__file__, *sorted(libraries - sys.stdlib_module_names))
"""


def test_the_framework_trains_with_the_other_tiers_deleted(tmp_path):
    copy = tmp_path / "minidl"
    for folder in ("core", "nn", "optim", "_support"):
        shutil.copytree(PACKAGE / folder, copy / folder)
    shutil.copy(PACKAGE / "__init__.py", copy)
    assert python(TRAIN, tmp_path) == ["1.0", "plain", str(copy / "__init__.py"), "minidl", "numpy"]


STEP = """
import sys
import minidl
from minidl import nn, optim

minidl.set_backend("plain")
layers = nn.Conv2D(1, 2, 3), nn.ReLU(), nn.MaxPool2D(2), nn.Flatten(), nn.Linear(8, 3)
model, x, files = nn.Sequential(*layers), minidl.randn(2, 1, 6, 6), set()
optimizer = optim.Adam(model.parameters())
sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
loss = nn.functional.cross_entropy(model(x), [0, 2])
optimizer.zero_grad()
loss.backward()
optimizer.step()
sys.setprofile(None)
print(sum(file.startswith(minidl.__path__[0]) for file in files))
"""


def test_a_step_on_plain_enters_few_files():
    assert 10 < int(python(STEP, PACKAGE.parent)[0]) <= 30
