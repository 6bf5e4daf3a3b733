"""Progress bars, on standard error and only when that is a terminal."""

from typing import Any


def progress_bar(title: str, batches: int, wanted: bool, done: int = 0) -> Any:
    """A tqdm bar that clears itself when it closes."""
    from tqdm import tqdm  # here, because importing it takes time

    return tqdm(
        desc=title,
        total=batches,
        initial=done,
        leave=False,
        dynamic_ncols=True,
        disable=None if wanted else True,
        bar_format="{l_bar}{bar}| {n_fmt}/{total_fmt} [{remaining} left{postfix}]",
    )
