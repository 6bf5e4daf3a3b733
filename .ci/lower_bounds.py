"""Prints each requirement of pyproject.toml, pinned to its lower bound, as a file for `pip -r`."""

import re
import tomllib
from pathlib import Path

# These bring gigabytes of CUDA's libraries. The `cupy` step runs on the oldest CuPy instead.
LEFT_OUT = {"cuda12", "cuda13"}

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
extras = [x for name, x in project["optional-dependencies"].items() if name not in LEFT_OUT]
for requirement in sorted(set(project["dependencies"]).union(*extras)):
    bound = re.match(r"(.+?)>=([\d.]+)", requirement)
    if bound is None:
        raise SystemExit(f"{requirement} has no lower bound in pyproject.toml")
    print(f"{bound[1]}=={bound[2]}")
