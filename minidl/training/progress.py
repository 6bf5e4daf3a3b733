"""Progress on standard error: a bar on a terminal or in a notebook, and a line for each epoch."""

import sys
from typing import Any

from minidl.backend.cpu.threads import can_start_threads
from minidl.compiler.tracer import ipython_shell


def is_terminal() -> bool:
    """Whether standard error is one."""
    return bool(sys.stderr and sys.stderr.isatty())


def is_notebook() -> bool:
    """Whether this runs in a Jupyter kernel. Having imported one's modules is not enough."""
    return hasattr(ipython_shell(), "kernel")


def progress_bar(title: str, batches: int, wanted: bool, done: int = 0) -> Any:
    """A tqdm bar that clears itself when it closes."""
    from tqdm import tqdm  # here, because importing it takes time

    if not can_start_threads():
        tqdm.monitor_interval = 0  # or it warns
    return tqdm(
        desc=title,
        total=batches,
        initial=done,
        leave=False,
        dynamic_ncols=True,
        disable=not (wanted and (is_notebook() or is_terminal())),
        bar_format="{l_bar}{bar}| {n_fmt}/{total_fmt} [{remaining} left{postfix}]",
    )


def describe(figures: dict[str, Any]) -> str:
    """The numbers among `figures`, as in "loss 0.2718, accuracy 91.50%"."""
    return ", ".join(
        f"{name} {value:{'.2%' if name.endswith('accuracy') else '#.4g'}}"
        for name, value in figures.items()
        if isinstance(value, float)
    )
