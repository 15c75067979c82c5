"""The `tenfold` command: arguments and messages, and no mathematics."""

import os
import sys
from collections.abc import Sequence
from importlib import import_module

from tenfold._cli.arguments import create_parser
from tenfold._cli.report import print_diagnostic, print_report

EXIT_USAGE_ERROR, EXIT_INTERRUPTED, EXIT_BROKEN_PIPE = 2, 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    try:
        arguments = create_parser().parse_args(argv)
        module, function = arguments.handler.split(".")
        handler = getattr(import_module(f"{__name__}.{module}"), function)
        print_report(handler(arguments), arguments.json)
    except BrokenPipeError:
        # Otherwise Python would raise it again, when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return EXIT_BROKEN_PIPE
    except (ValueError, TypeError, OSError, ImportError, MemoryError) as error:
        print_diagnostic(f"error: {error}")
        return EXIT_USAGE_ERROR
    except KeyboardInterrupt:
        print_diagnostic("interrupted")
        return EXIT_INTERRUPTED
    return 0
