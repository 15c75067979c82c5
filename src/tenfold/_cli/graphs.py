"""The `kg` commands."""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tenfold
from tenfold import kg
from tenfold._cli.outputs import check_model_output, check_outputs
from tenfold._cli.report import Report, format_rows, is_interactive, print_diagnostic, print_notes
from tenfold._solver.result import Status
from tenfold._storage import load, save
from tenfold._utils.atomic import write_atomically
from tenfold.kg._read import find_split_files, read_queries

_TRAIN_OPTIONS = ("method", "rules", "relation_rank", "entity_rank", "penalty", "device")
_ROLES = ("head", "relation", "tail")
# The report after training ranks this many validation triples at most; more take longer.
_MAX_REPORTED_TRIPLES = 20_000


def _read_graph(arguments: Namespace) -> kg.Graph:
    graph = kg.read(arguments.data, columns=arguments.columns, header=arguments.header)
    print_notes(graph.notes)
    return graph


def _load_model(path: Path, device: Any = None) -> kg.LinkModel:
    model = load(path, device=device)
    if not isinstance(model, kg.LinkModel):
        raise ValueError(f"{path} is not a model of a graph; tenfold kg train makes one")
    return model


def _drop_relations(metrics: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in metrics.items() if name != "relations"}


def run_train(arguments: Namespace) -> Report:
    check_outputs(arguments.output, arguments.plot, find_split_files(arguments.data).values())
    check_model_output(arguments.output)
    if arguments.init is not None:
        check_outputs(arguments.output, arguments.plot, [arguments.init])
    checkpoint = arguments.output.with_name(f"{arguments.output.name}.checkpoint")
    if checkpoint.exists() and not arguments.resume:
        raise FileExistsError(f"{checkpoint} holds an unfinished run; pass --resume, or delete it")
    graph = _read_graph(arguments)
    fit = kg.train(
        graph,
        **{name: getattr(arguments, name) for name in (*_TRAIN_OPTIONS, "max_iter", "max_time")},
        shared=False if arguments.unshared else None,
        init=arguments.init and _load_model(arguments.init),
        checkpoint=checkpoint,
        resume=arguments.resume,
        progress=is_interactive(),
    )
    save(arguments.output, fit.model)
    print_notes(fit.notes[len(graph.notes) :])
    if fit.status is not Status.TIME_LIMIT:
        checkpoint.unlink(missing_ok=True)
    elif checkpoint.exists():
        print_diagnostic(f"note: the time limit was reached; --resume continues from {checkpoint}")
    if arguments.plot is not None:
        with write_atomically(arguments.plot) as temporary_path:
            tenfold.plot.history(fit).savefig(temporary_path)
    fields = {
        "entities": len(graph.entities),
        "relations": len(graph.relations),
        "rank": fit.model.tucker.rank,
        "n_params": fit.model.n_params,
        "rules": arguments.rules,
        "status": fit.status.name,
        "iterations": fit.iterations,
        "loss": fit.loss,
    }
    try:
        metrics = kg.evaluate(fit.model, graph, "valid", max_triples=_MAX_REPORTED_TRIPLES)
    except ValueError as error:
        print_diagnostic(f"note: no validation metrics: {error}")
        metrics = {}
    displayed = {f"valid {name}": metrics.get(name) for name in ("mrr", "hits@10")}
    details = {"valid": _drop_relations(metrics) or None, "notes": fit.notes}
    return Report(fields | details, format_rows(fields | displayed))


def run_evaluate(arguments: Namespace) -> Report:
    model, graph = _load_model(arguments.model, arguments.device), _read_graph(arguments)
    metrics = kg.evaluate(model, graph, arguments.split, max_triples=arguments.max_triples)
    columns = ("mrr", "hits@1", "hits@3", "hits@10")
    header = "".join(f"{column:>8}" for column in (*columns, "triples"))
    lines = [*format_rows(_drop_relations(metrics)), "", header]
    for name, row in metrics["relations"].items():
        lines.append("".join(f"{row[c]:8.3f}" for c in columns) + f"{row['triples']:8}  {name}")
    return Report(metrics, lines)


def run_predict(arguments: Namespace) -> Report:
    query = [getattr(arguments, role) for role in _ROLES]
    if query.count(None) not in ((0, 1) if arguments.queries is None else (3,)):
        raise ValueError("give two or three of --head, --relation and --tail, or else --queries")
    model = _load_model(arguments.model)
    if arguments.queries is None:
        return _answer_query(model, query, arguments)
    answers, lines = [], []
    for line_number, query in read_queries(arguments.queries):
        try:
            report = _answer_query(model, query, arguments)
        except ValueError as error:
            raise ValueError(f"{arguments.queries}, line {line_number}: {error}") from None
        answers.append(report.fields)
        title = [" | ".join(name or "?" for name in query)] if None in query else []
        lines += [*title, *report.lines, ""]
    return Report({"queries": answers}, lines[:-1])


def _answer_query(model: kg.LinkModel, query: Sequence[str | None], arguments: Namespace) -> Report:
    fields: dict[str, Any] = dict(zip(_ROLES, query, strict=True))
    if None not in query:
        fields["score"] = float(model.score([query])[0])
        if model.split_sizes and model.split_sizes[1]:
            fields["probability"] = float(model.predict_proba([query])[0])
        return Report(fields, format_rows(fields))
    predict = (model.predict_heads, model.predict_relations, model.predict_tails)[query.index(None)]
    first, second = (name for name in query if name is not None)
    predictions = predict(first, second, arguments.top, include_known=arguments.include_known)
    lines = [f"{score:8.3f}  {name}" for name, score in predictions]
    return Report(fields | {"predictions": [p._asdict() for p in predictions]}, lines)
