"""The options of the `kg` commands."""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

from tenfold._cli.parser import add_command


def add_graph_commands(commands: Any) -> None:
    root = commands.add_parser("kg", help="predict links in a knowledge graph")
    command = partial(add_command, root.add_subparsers(required=True, metavar="COMMAND"))
    train = command("train", "graphs.run_train", "fit a model to a file or directory of triples")
    evaluate = command("evaluate", "graphs.run_evaluate", "filtered MRR and hits of a model")
    predict = command(
        "predict", "graphs.run_predict", "the best tails, heads or relations, or a triple's score"
    )
    for parser in (evaluate, predict):
        parser.add_argument("model", type=Path, metavar="MODEL.npz")
    for parser in (train, evaluate):
        parser.add_argument(
            "data", type=Path, metavar="DATA", help="a directory of splits, or a file"
        )
        parser.add_argument(
            "--columns", metavar="ORDER", help="of head, relation and tail, such as htr"
        )
        parser.add_argument(
            "--header", action=argparse.BooleanOptionalAction, help="whether files begin with one"
        )
        parser.add_argument("--device", help="where to compute: cpu, cuda or cuda:N")

    train.add_argument("-o", "--output", type=Path, required=True, metavar="MODEL.npz")
    train.add_argument("--method", choices=("auto", "riemannian", "r-tucker"), default="auto")
    train.add_argument(
        "--rules",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="train implied facts and exclude self-links (default: on)",
    )
    train.add_argument("--relation-rank", type=int, metavar="N")
    train.add_argument("--entity-rank", type=int, metavar="N")
    train.add_argument("--penalty", type=float, help="default: chosen on the validation split")
    train.add_argument("--unshared", action="store_true", help="separate head and tail factors")
    train.add_argument("--init", type=Path, metavar="MODEL.npz", help="a model to continue from")
    train.add_argument("--max-iter", type=int, metavar="EPOCHS")
    train.add_argument("--max-time", type=float, metavar="SECONDS")
    train.add_argument("--resume", action="store_true", help="continue from MODEL.npz.checkpoint")
    train.add_argument("--plot", type=Path, metavar="FILE", help="draw the learning curve")

    evaluate.add_argument("--split", choices=("train", "valid", "test"), default="test")
    evaluate.add_argument("--max-triples", type=int, metavar="N", help="rank a sample of this size")

    for role in ("head", "relation", "tail"):
        predict.add_argument(f"--{role}", metavar="NAME")
    predict.add_argument(
        "--queries", type=Path, metavar="FILE", help="triples with at most one ? in each"
    )
    predict.add_argument("--top", type=int, default=10, metavar="N")
    predict.add_argument("--include-known", action="store_true", help="list known facts too")
