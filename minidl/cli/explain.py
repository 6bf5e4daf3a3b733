"""Write an interactive page on an operator, or on the inside of a trained model.

The page is one HTML file that needs no network. Open it in a browser.
"""

import argparse
import os
from pathlib import Path
from typing import Any

from minidl import explain  # which imports its `pages` when they are first used
from minidl._support.files import printable
from minidl.cli import options
from minidl.training import Run

_WINDOW_OPTIONS = ("kernel_size", "stride", "padding", "dilation")
_OPERATOR_OPTIONS = {
    "conv": _WINDOW_OPTIONS,
    "pool": ("mode", *_WINDOW_OPTIONS),
    "upsample": ("mode", "scale_factor", "align_corners"),
}
_RUN_OPTIONS = ("image", "index", "target", "model")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("subject", metavar="conv|pool|upsample|DIR", help="DIR is a folder from `minidl train`")
    add(
        "--out", type=Path, metavar="FILE", help="default: conv.html and so on, or DIR/explain.html"
    )
    options.add_backend(parser)
    # One small image does not repay Numba's start.
    parser.set_defaults(backend=os.environ.get("MINIDL_BACKEND") or "numpy")

    add = parser.add_argument_group("the setting at which an operator's page opens").add_argument
    add("--kernel-size", type=_sizes, metavar="N", help="N, or HEIGHT,WIDTH (conv and pool)")
    add("--stride", type=_sizes, metavar="N", help="likewise")
    add("--dilation", type=_sizes, metavar="N", help="likewise")
    add("--padding", type=_padding, metavar="N", help="also TOP,BOTTOM,LEFT,RIGHT, same or valid")
    add("--mode", help="max or average for pool; nearest or bilinear for upsample")
    add("--scale-factor", type=options.positive_number, metavar="X", help="for upsample")
    add("--align-corners", action="store_true", default=None, help="for bilinear upsampling")

    group = parser.add_argument_group("a trained model's page")
    options.add_own_model(group)
    add = group.add_mutually_exclusive_group().add_argument
    add("--image", type=Path, metavar="FILE", help="the image to follow through the model")
    add("--index", type=options.whole_number, metavar="N", help="a held-out image (default: 0)")
    add = group.add_argument
    add("--target", metavar="CLASS", help="whose score to differentiate (default: the predicted)")


def run(args: argparse.Namespace) -> None:
    is_operator = args.subject in _OPERATOR_OPTIONS
    if not is_operator and not Path(args.subject).is_dir():
        raise ValueError(
            f"explain takes conv, pool, upsample or a run's folder, but {args.subject!r} is none"
        )
    given = _given_options(args, _OPERATOR_OPTIONS.get(args.subject, _RUN_OPTIONS))
    default = Path(f"{args.subject}.html") if is_operator else Path(args.subject, "explain.html")
    out = args.out or default
    if out.is_file() and out.suffix.lower() not in (".html", ".htm"):
        raise FileExistsError(f"{out} exists and is not a page. Choose an --out that ends in .html")
    options.choose_backend(args.backend)
    page = getattr(explain.pages, args.subject)(**given) if is_operator else _model_page(args)
    page.save(out)
    print(f"Wrote {out}. Open it in a browser.")


def _given_options(args: argparse.Namespace, allowed: tuple[str, ...]) -> dict[str, Any]:
    names = set(_RUN_OPTIONS).union(*_OPERATOR_OPTIONS.values())
    given = {name: getattr(args, name) for name in names if getattr(args, name) is not None}
    if strays := sorted(given.keys() - allowed):
        raise ValueError(f"explain {args.subject} takes {_flags(allowed)}, not {_flags(strays)}")
    return given


def _flags(names: tuple[str, ...] | list[str]) -> str:
    return ", ".join("--" + name.replace("_", "-") for name in names)


def _model_page(args: argparse.Namespace) -> "explain.pages.Page":
    trained = options.open_run(Path(args.subject), args.model)
    names = trained.class_names
    if args.target is not None and args.target not in names:
        some = ", ".join(names[:20]) + (", ..." if len(names) > 20 else "")
        raise ValueError(f"--target {args.target!r} is not one of the model's classes: {some}")
    if args.image:
        image, label, caption = trained.read_image(args.image), None, printable(args.image.name)
    else:
        image, label, caption = _held_out_image(trained, args.index or 0)
    return explain.pages.model(
        trained.model,
        image,
        class_names=names,
        label=label,
        target=None if args.target is None else names.index(args.target),
        title=f"Inside the {trained.model_name} model, on {caption}",
    )


def _held_out_image(trained: Run, index: int) -> tuple[Any, int, str]:
    try:
        dataset, part = trained.held_out()
    except (OSError, ValueError) as error:
        raise ValueError(
            f"the data that this run was trained on is gone or has changed ({error}). "
            "Give an image with --image FILE"
        ) from error
    if index >= len(dataset):
        raise IndexError(f"--index {index}: the {part} images go from 0 to {len(dataset) - 1}")
    image, label = dataset[index]
    return image, int(label), f"{part} image {index}"


def _sizes(text: str) -> int | tuple[int, ...]:
    sizes = options.whole_numbers(text)
    return sizes[0] if len(sizes) == 1 else sizes


def _padding(text: str) -> str | int | tuple[int, ...]:
    return text if text.isalpha() else _sizes(text)
