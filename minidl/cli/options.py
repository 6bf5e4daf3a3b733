"""Options that several subcommands share."""

import argparse
import functools
import math
import os
import warnings
from pathlib import Path
from typing import Any

import minidl
from minidl.core.backends import BACKENDS
from minidl.data.files import size_limit
from minidl.data.layout import Options
from minidl.data.sources import RESIZES
from minidl.models.catalog import BUILT_IN, OWN_MODEL_FORMS, is_custom
from minidl.training import Run, load_run
from minidl.training.recipe import READING


class ModelChoices(list[str]):
    """The built-in models' names, which any name of a user's own model may stand for."""

    def __init__(self) -> None:
        super().__init__([*BUILT_IN, "FILE.py:NAME", "MODULE:NAME"])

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


def choose_backend(args: argparse.Namespace) -> str:
    """Activate `--backend`, and return the name of the backend that it stands for."""
    minidl.set_backend(args.backend)
    return minidl.get_backend().name


def add_run(parser: argparse.ArgumentParser) -> None:
    """Add the run's folder. `open_run` acts on it."""
    parser.add_argument("folder", type=Path, metavar="DIR", help="a folder from `minidl train`")
    add_own_model(parser)


def add_own_model(parser: argparse._ActionsContainer) -> None:
    """Add `--model`, without which no run of a user's own model opens."""
    parser.add_argument("--model", metavar="NAME", help=f"your own model: {OWN_MODEL_FORMS}")


def open_run(args: argparse.Namespace) -> Run:
    """Load the run, with a warning if its training was cut short."""
    trained = load_run(args.folder, args.model)
    if not trained.is_finished:
        advice = f"minidl train --resume --out {args.folder}"
        advice += f" --model {args.model}" if args.model else ""
        warnings.warn(f"this run is unfinished. To finish it: {advice}", stacklevel=2)
    return trained


def whole_number(text: str, least: int = 0) -> int:
    """An argument type: a whole number of `least` or more."""
    if not text.isdecimal() or int(text) < least:
        raise argparse.ArgumentTypeError(
            f"expected a whole number of {least} or more, got {text!r}"
        )
    return int(text)


count = functools.partial(whole_number, least=1)


def positive_number(text: str) -> float:
    """An argument type: a finite number above 0."""
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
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
    given: dict[str, Any] = {name: getattr(args, name, None) for name in READING}
    return Options(size_limit(), **given)


def _column(text: str) -> int | str:
    return int(text) if text.removeprefix("-").isdecimal() else text


def _shape(text: str) -> tuple[int, ...]:
    sizes = tuple(count(size.strip()) for size in text.replace("x", ",").split(","))
    if len(sizes) != 3:
        raise argparse.ArgumentTypeError(f"expected three numbers, such as 3,32,32, got {text!r}")
    return sizes
