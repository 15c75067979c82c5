"""The commands and their options."""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

from tenfold._cli.graph_arguments import add_graph_commands
from tenfold._cli.parser import Parser, add_command
from tenfold._cli.table_arguments import add_table_commands
from tenfold._decomposition.registry import FORMATS
from tenfold._version import __version__

_BOUND_HELP = {
    "atol": "the largest error of any entry; 0 is lossless",
    "rmse": "the largest root mean square error",
    "psnr": "the least peak signal-to-noise ratio, in decibels",
    "rtol": "the largest relative error, norm(x - y) / norm(x); also for a model file",
    "ratio": "the least compression ratio",
}
_COMPRESS_EXAMPLES = """examples:
  tenfold compress run.npy -o run.tfz --atol 0.05
  tenfold compress run.nc -o run.zarr --atol tas=0.05 --atol pr=1e-7
  tenfold compress run.npy -o model.npz --rtol 0.01"""


def _split_list(text: str) -> list[str]:
    return [item.strip() for item in text.strip("()[] ").rstrip(",").split(",")]


def _parse_rank(text: str) -> Any:
    try:
        ranks = [None if item.lower() == "none" else int(item) for item in _split_list(text)]
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"expected a number or a list such as 40,40,10, not {text!r}"
        ) from None
    return ranks[0] if len(ranks) == 1 else tuple(ranks)


def _parse_modes(text: str) -> tuple[int, ...]:
    try:
        return tuple(map(int, _split_list(text)))
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected modes such as 0,1, not {text!r}") from None


def _parse_bound(text: str) -> tuple[str | None, float]:
    name, _, value = text.rpartition("=")
    try:
        return name or None, float(value)
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"expected a number, or NAME=NUMBER such as tas=0.05, not {text!r}"
        ) from None


def _add_file_arguments(parser: argparse.ArgumentParser, input_help: str, output_help: str) -> None:
    parser.add_argument("input", type=Path, metavar="IN", help=input_help)
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="OUT", help=output_help)
    parser.add_argument("--key", metavar="NAME", help="the one array of IN to use")
    parser.add_argument(
        "--memory",
        metavar="SIZE",
        help="such as 1GB; larger data is streamed (default: half of what is free)",
    )
    parser.add_argument("--max-time", type=float, metavar="SECONDS", help="a limit on the run time")


def _add_compress_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog, parser.formatter_class = _COMPRESS_EXAMPLES, argparse.RawDescriptionHelpFormatter
    _add_file_arguments(
        parser,
        ".npy, .npz, .mat, HDF5, netCDF, Zarr, safetensors or an image",
        ".tfz for one array, .zarr for a whole dataset, or .npz for a low-rank model",
    )
    parser.add_argument(
        "--plot", type=Path, metavar="FILE", help="draw the result, as .png, .svg or .pdf"
    )
    parser.add_argument(
        "--scheduler", metavar="ADDRESS", help="a Dask scheduler; for a model, workers read IN"
    )
    parser.add_argument(
        "--skip-unsupported",
        action="store_true",
        help="leave out of a .zarr what it cannot hold, such as HDF5 references",
    )
    bounds = parser.add_argument_group(
        "bounds",
        "Repeat with NAME= for single variables. A bound without a name applies to every\n"
        "other floating-point data variable; the rest is kept losslessly.",
    )
    for kind, summary in _BOUND_HELP.items():
        bounds.add_argument(
            f"--{kind}", type=_parse_bound, action="append", metavar="[NAME=]VALUE", help=summary
        )
    model = parser.add_argument_group("model files")
    model.add_argument("--rank", type=_parse_rank, help="one number, or one per mode: 40,40,10")
    model.add_argument("--max-params", type=int, metavar="N", help="the most parameters to use")
    model.add_argument(
        "--format", choices=FORMATS, help="default: the best, or tucker with --rank or --shared"
    )
    model.add_argument(
        "--shared",
        type=_parse_modes,
        action="append",
        metavar="MODES",
        help="modes with one factor: 0,1; repeat for more groups",
    )
    model.add_argument("--nonnegative", action="store_true", help="factors without negative values")
    model.add_argument("--exact", action="store_true", help="store the fitted floats, unquantized")
    model.add_argument("--max-iter", type=int, metavar="N", help="a limit on the iterations")
    model.add_argument("--device", help="where to compute: cpu, cuda or cuda:N")


def create_parser() -> argparse.ArgumentParser:
    root = Parser(
        prog="tenfold", description="Error-bounded compression of arrays, and low-rank models."
    )
    root.add_argument("--version", action="version", version=f"tenfold {__version__}")
    commands = root.add_subparsers(required=True, metavar="COMMAND")
    command = partial(add_command, commands)
    compressed_help = "a .tfz file, a .zarr store or a model file"

    _add_compress_arguments(
        command("compress", "compress.run_compress", "write an array or a dataset as a small file")
    )
    restore = command("restore", "restore.run_restore", "write the values of a compressed file")
    _add_file_arguments(restore, compressed_help, "any kind of file that compress reads")
    restore.add_argument(
        "--fill", action="store_true", help="write a model's estimates for missing entries"
    )
    info = command("info", "info.run_info", "describe a compressed file")
    info.add_argument("input", type=Path, metavar="IN", help=compressed_help)
    command(
        "demo", "demo.run_demo", "show what shared factors and stable rings do, in a few seconds"
    )
    add_graph_commands(commands)
    add_table_commands(commands)
    return root
