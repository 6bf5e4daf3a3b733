"""Options that several subcommands share."""

import argparse
import contextlib
import functools
import math
import os
import warnings
from pathlib import Path

import minidl
from minidl.core.backends import BACKENDS
from minidl.data.layout import Options
from minidl.data.sources import RESIZES
from minidl.models.catalog import OWN_MODEL_FORMS, is_custom
from minidl.training import Run, load_run
from minidl.training.recipe import READING


class ModelChoices(list[str]):
    """The built-in models' names, which any name of a user's own model may stand for."""

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or is_custom(str(name))


def add_backend(parser: argparse.ArgumentParser) -> None:
    """Add `--backend`. `choose_backend` acts on it."""
    parser.add_argument(
        "--backend",
        choices=["auto", *BACKENDS],
        default=os.environ.get("MINIDL_BACKEND") or "auto",
        help="auto is numba if that is installed, and otherwise numpy (default: %(default)s)",
    )


def choose_backend(name: str) -> str:
    """Activate a backend, and return the name of the one that `name` stands for."""
    minidl.set_backend(name)
    return minidl.get_backend().name


def add_run(parser: argparse.ArgumentParser) -> None:
    """Add the run's folder. `open_run` acts on it."""
    parser.add_argument("folder", type=Path, metavar="DIR", help="a folder from `minidl train`")
    add_own_model(parser)


def add_own_model(parser: argparse._ActionsContainer) -> None:
    """Add `--model`, without which no run of a user's own model opens."""
    parser.add_argument("--model", metavar="NAME", help=f"your own model: {OWN_MODEL_FORMS}")


def open_run(folder: Path, model: str | None) -> Run:
    """Load the run, with a warning if its training was cut short."""
    trained = load_run(folder, model)
    if not trained.is_finished:
        advice = f"minidl train --resume --out {folder}" + (f" --model {model}" if model else "")
        warnings.warn(f"this run is unfinished. To finish it: {advice}", stacklevel=2)
    return trained


def whole_number(text: str, least: int = 0) -> int:
    """An argument type: a whole number of `least` or more."""
    if text.isdecimal() and int(text) >= least:
        return int(text)
    raise argparse.ArgumentTypeError(f"expected a whole number of {least} or more, got {text!r}")


def whole_numbers(text: str, least: int = 0) -> tuple[int, ...]:
    """Several of them, as in 3,32,32 or 5x5."""
    return tuple(whole_number(size.strip(), least) for size in text.replace("x", ",").split(","))


count = functools.partial(whole_number, least=1)


def positive_number(text: str) -> float:
    """An argument type: a finite number above 0."""
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a number above 0, got {text!r}")


def add_reading(parser: argparse.ArgumentParser, with_size: bool = True) -> None:
    """Add the options of `minidl.data.load`. `reading_options` acts on them."""
    add = parser.add_argument_group("reading the data").add_argument
    add("--layout", metavar="NAME", help="how the files are arranged, if that is in doubt")
    if with_size:
        add("--shape", type=_shape, metavar="C,H,W", help="the images' channels, height and width")
        add("--resize", choices=RESIZES, help="how image files are fitted to that shape")
    add("--pixel-range", type=float, nargs=2, metavar=("BLACK", "WHITE"), help="as in -1 1")
    add("--label-column", type=_column, metavar="NAME", help="or its number: 0 is first, -1 last")
    add("--channel-order", choices=["first", "last"], help="in rows of colour pixels")


def reading_options(args: argparse.Namespace) -> Options:
    """What those flags say."""
    return Options(**{name: x for name, x in vars(args).items() if name in READING})


def _column(text: str) -> int | str:
    return int(text) if text.removeprefix("-").isdecimal() else text


def _shape(text: str) -> tuple[int, ...]:
    sizes = whole_numbers(text, least=1)
    if len(sizes) != 3:
        raise argparse.ArgumentTypeError(f"expected three numbers, such as 3,32,32, got {text!r}")
    return sizes
