"""Say how a data set would be read: its layout, parts, image size, classes and skipped files."""

import argparse
from pathlib import Path

from minidl.cli import options
from minidl.data.sources import read
from minidl.explain import plots


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SOURCE", help="sample, mnist, fashion, kmnist, cifar10, or a path")
    add("--out", "--sheet", type=Path, metavar="FILE", help="save a contact sheet, as a PNG")
    options.add_reading(parser)


def run(args: argparse.Namespace) -> None:
    if args.out and args.out.suffix.lower() != ".png":
        raise ValueError(f"the contact sheet is a PNG, so choose another name than {args.out}")
    source = read(args.source, options.reading_options(args))
    print(source)
    if args.out:
        plots.contact_sheet(source.train, args.out)
        print(f"Drew a contact sheet in {args.out}")
