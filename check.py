"""Lint, type-check and run the quick tests. Any arguments go to pytest.

It needs only Python: it keeps its tools in an environment of its own, `.venv-check`.
"""

import os
import subprocess
import sys
import time
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv-check"
PYTHON = ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
# NumPy's annotations change with each release. With one release, mypy's verdict is everyone's.
NUMPY = "numpy==2.4.*"
QUICK = "not slow and not peers"


def run(*arguments):
    """Whether `python -m ARGUMENTS` succeeds in the environment."""
    # There is a process for each core, so BLAS's own threads would only be in the way.
    variables = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    return subprocess.call([PYTHON, "-m", *arguments], cwd=ROOT, env=variables) == 0


def install():
    """Make the environment, unless the one that is there was made from the same things."""
    wanted = f"{sys.version}\n{ROOT}\n{NUMPY}\n".encode() + (ROOT / "pyproject.toml").read_bytes()
    stamp = ENVIRONMENT / "made-from"
    if stamp.exists() and stamp.read_bytes() == wanted:
        return
    print(f"Installing the tools in {ENVIRONMENT}", flush=True)
    venv.create(ENVIRONMENT, clear=True, with_pip=True, symlinks=os.name != "nt")
    if not run("pip", "install", "--quiet", "--editable", ".[test,dev]", NUMPY):
        sys.exit("The tools could not be installed")
    stamp.write_bytes(wanted)


def main():
    install()
    checks = {
        "lint": ["ruff", "check", "."],
        "format": ["ruff", "format", "--check", "."],
        "types": ["mypy"],
        "tests": ["pytest", "-q", "--numprocesses=auto", "-m", QUICK, *sys.argv[1:]],
    }
    start, failed = time.monotonic(), []
    for name, arguments in checks.items():
        print(f"\n=== {name}", flush=True)
        if not run(*arguments):
            failed.append(name)
    verdict = f"Failed: {', '.join(failed)}" if failed else "All passed"
    print(f"\n{verdict} ({time.monotonic() - start:.0f} s)")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
