"""Show the versions, the BLAS library, the threads, and which backends can run here."""

import argparse

import minidl


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """This command has no options."""


def run(args: argparse.Namespace) -> None:
    """Print the report."""
    from minidl.backend import report  # slow to import, and every command imports this module

    _print_table({"minidl": minidl.__version__, **report.environment()})
    print("\nBackends")
    _print_table(report.backend_states())


def _print_table(rows: dict[str, str]) -> None:
    width = max(map(len, rows))
    for name, text in rows.items():
        print(f"{name:<{width}}  {text}")
