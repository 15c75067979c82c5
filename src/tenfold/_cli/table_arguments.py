"""The arguments of `tenfold table`."""

from functools import partial
from pathlib import Path
from typing import Any

from tenfold._cli.parser import add_command


def add_table_commands(commands: Any) -> None:
    summary = "predict a table's value column from its key columns"
    parser = commands.add_parser("table", help=summary, description=summary)
    add = partial(add_command, parser.add_subparsers(required=True, metavar="COMMAND"))
    fit = add("fit", "table.run_fit", "fit a model to the rows of a CSV file")
    predict = add("predict", "table.run_predict", "add a predicted value to each row of a CSV file")
    recommend = add("recommend", "table.run_recommend", "list the keys with the highest values")

    for command in (predict, recommend):
        command.add_argument("model", type=Path, metavar="MODEL.npz")
    for command, output_name in ((fit, "MODEL.npz"), (predict, "OUT.csv")):
        command.add_argument("input", type=Path, metavar="IN.csv")
        command.add_argument("-o", "--output", type=Path, required=True, metavar=output_name)
        command.add_argument("--encoding", default="utf-8", help="of IN.csv; default: utf-8")

    fit.add_argument("--keys", required=True, metavar="NAME,NAME", help="the key columns")
    fit.add_argument("--value", required=True, metavar="NAME", help="the column to predict")
    fit.add_argument("--decimal", choices=(".", ","), metavar="MARK", help="'.' or ','")
    fit.add_argument("--rank", type=int, metavar="N", help="default: chosen on held-out rows")
    fit.add_argument("--max-iter", type=int, metavar="N")
    fit.add_argument("--max-time", type=float, metavar="SECONDS")
    fit.add_argument("--memory", metavar="SIZE", help="the limit of the fit, such as 2GB")
    fit.add_argument("--device", help="where to compute: cpu, cuda or cuda:N")

    recommend.add_argument(
        "--given", action="append", default=[], metavar="NAME=KEY", help="may be repeated"
    )
    recommend.add_argument("--along", required=True, metavar="NAME", help="the column to rank")
    recommend.add_argument("--top", type=int, default=10, metavar="N")
    recommend.add_argument("--include-known", action="store_true", help="list known rows too")
