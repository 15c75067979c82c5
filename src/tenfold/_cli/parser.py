"""Building blocks of the argument parser. They import no array library, so `--help` is fast."""

import argparse
from typing import Any, NoReturn


class Parser(argparse.ArgumentParser):
    """Raises ValueError where argparse would print its usage and exit."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.suggest_on_error = True

    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message} (see {self.prog} --help)")


def add_command(commands: Any, name: str, handler: str, summary: str) -> argparse.ArgumentParser:
    """Add a subcommand to `commands`, the result of `add_subparsers`.

    `handler` is "module.function" in this package. It is imported only when the command runs,
    takes the parsed arguments and returns a `Report`.
    """
    parser = commands.add_parser(name, help=summary, description=summary)
    parser.add_argument("--json", action="store_true", help="print the report as one JSON object")
    parser.set_defaults(handler=handler)
    return parser
