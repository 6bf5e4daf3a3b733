"""The `minidl` command: arguments in, library calls, messages out.

Each subcommand is a module here, with a docstring, `add_arguments(parser)` and `run(args)`.
"""

import argparse
import importlib
import io
import os
import sys
import warnings
from collections.abc import Sequence

import minidl
from minidl._support.files import printable

COMMANDS = ("data", "train", "evaluate", "predict", "explain", "export", "mark", "info")

# What the library raises for a user's mistake. Anything else is our bug, and keeps its traceback.
USER_ERRORS = (ValueError, TypeError, LookupError, RuntimeError, OSError, MemoryError)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    args = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may not fit the output's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say(f"warning: {message}")
            args.run(args)
        print(end="", flush=True)  # a closed pipe must show here, and not while Python exits
    except BrokenPipeError:  # the reader, such as `head`, wants no more
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # for what is still buffered
        return 141  # as a shell reports SIGPIPE
    except KeyboardInterrupt as interrupt:
        _say(f"interrupted. {interrupt}".rstrip())
        return 130
    except USER_ERRORS as error:
        _say(f"error: {describe(error)}")
        return 1
    return 0


def _say(message: str) -> None:
    """It may quote the name of a file or a class, whose escape codes a terminal would obey."""
    print("minidl:", "\n".join(map(printable, message.split("\n"))), file=sys.stderr)


def describe(error: BaseException) -> str:
    """An error's message, without the quotes and the numbers that `str` adds to some."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    if isinstance(error, KeyError) and error.args:
        return str(error.args[0])
    return str(error) or type(error).__name__


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("minidl", description="Train, use and inspect small CNNs.")
    parser.add_argument("--version", action="version", version=f"minidl {minidl.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in COMMANDS:
        module = importlib.import_module(f"minidl.cli.{name}")
        summary = (module.__doc__ or "").partition("\n")[0]
        command = commands.add_parser(name, help=summary, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser
