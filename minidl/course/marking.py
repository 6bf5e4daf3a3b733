"""Marks submissions. Each answer runs in a process of its own, with a time limit."""

import subprocess
import sys
import tempfile
from pathlib import Path

# The status is an unusual one, so that an answer that merely exits does not pass.
_RIGHT = 42
_PROGRAM = f"""import sys, minidl.course
sys.exit({_RIGHT} if minidl.course.check(sys.argv[1], sys.argv[2], train=False) else 1)"""


def mark(name: str, file: Path, seconds: float) -> str:
    """What is wrong with the answer to the exercise `name` in `file`, or the word "right"."""
    if not file.is_file():
        return "missing"
    command = [sys.executable, "-X", "utf8", "-c", _PROGRAM, name, str(file.resolve())]
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as output:
        try:
            process = subprocess.run(
                command,
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.DEVNULL,
                timeout=seconds,
            )
        except subprocess.TimeoutExpired:
            return f"not done after {seconds:g} seconds"
        output.seek(0)
        lines = output.read(100_000).decode(errors="replace").splitlines()
    if process.returncode == _RIGHT:
        return "right"
    verdicts = [line for line in lines if line.startswith(("Wrong:", "Not started:"))]
    return (verdicts or lines or ["ended without a result"])[-1].split(". ")[0].rstrip(".")[:200]
