"""Imports point one way, and each outside library stays in its place."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent / "minidl"

# From the bottom up. A part may import from its own row and from those before it.
LAYERS = [
    {"shapes", "forking", "extras", "files", "_moved", "__version__"},
    {"window", "taps", "rng"},
    {"backend"},
    {"dtypes"},
    {"tape"},
    {"ops"},
    {"arraylike"},
    {"tensor"},
    {"functions", "graph"},
    {"autograd", "serialization"},
    {"nn", "optim", "data"},
    {"compiler", "habits"},
    {"training", "models"},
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
        ("ops/a.py", "from minidl.tensor import Tensor", False),
        ("ops/a.py", "def f():\n from .. import tensor", False),
        ("ops/a.py", "if TYPE_CHECKING:\n from minidl.tensor import Tensor", True),
        ("ops/a.py", "from . import b; from minidl import tape", True),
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
