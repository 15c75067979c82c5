"""Link prediction: accuracy with and without rules, R-TuckER beside tucker-riemopt, and scale."""

import itertools
import resource
import sys
import time
from functools import partial

import harness
import numpy as np

from tenfold import kg
from tenfold.kg._learner import Task
from tenfold.kg._r_tucker_learner import BATCH_SIZE, RTuckerLearner
from tenfold.kg._tail_index import TailIndex

PAPER_RANKS = {"FB15k-237": (200, 40), "WN18RR": (10, 200)}
METRICS = ("mrr", "hits@1", "hits@10")


def get_peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1000


def print_header():
    harness.print_header(
        "graph", "method", "rules", "shared", "rank", "parameters", "epochs", "seconds", *METRICS
    )


def train_and_report(name, rank=(), method="auto", rules=True, shared=True):
    """Print one row of test metrics. With --cuda, training runs in PyTorch on the GPU."""
    graph, options = harness.load_graph(name), {"method": method, "rules": rules, "shared": shared}
    placement = {}
    if "--cuda" in sys.argv:
        import torch

        placement = {"xp": torch, "device": "cuda"}
    seconds, fit = harness.time_call(kg.train, graph, *rank, **options, **placement)
    metrics = kg.evaluate(fit.model, graph)
    sizes = fit.model.tucker.rank[:2], fit.model.n_params, fit.iterations, round(seconds)
    harness.print_row(name, *options.values(), *sizes, *(f"{metrics[key]:.3f}" for key in METRICS))


def compare_on(name, methods):
    print_header()
    for method, rules in itertools.product(methods, (True, False)):
        train_and_report(name, method=method, rules=rules)


def run_umls():
    compare_on("umls", ("auto", "riemannian", "r-tucker"))


def run_codex():
    compare_on("codex-s", ("auto", "riemannian"))


def run_defaults():
    for name in PAPER_RANKS:
        compare_on(name, ("auto",))


def run_paper_table():
    print_header()
    for name, rank in PAPER_RANKS.items():
        for rules, shared in (False, True), (False, False), (True, True):
            train_and_report(name, rank, "riemannian", rules, shared)


def run_paper_schedule():
    print_header()
    train_and_report("FB15k-237", PAPER_RANKS["FB15k-237"], "r-tucker", rules=False)


def iter_peer_steps(tail_index, point):
    """R-TuckER's step as its authors' library takes it, from the same point."""
    import torch
    from tucker_riemopt import SFTucker, SFTuckerRiemannian, set_backend

    set_backend("pytorch")
    core, relation_factor, entity_factor = (
        torch.tensor(array) for array in (point.core, *point.factors[:2])
    )
    x, momentum = SFTucker(core, [relation_factor], 2, entity_factor), None
    queries, entity_count = np.flatnonzero(tail_index.find_query_starts()), point.shape[2]
    generator = np.random.default_rng(0)

    def compute_loss(x, relations, heads, targets):
        maps = x.regular_factors[0][relations] @ x.core.reshape(len(x.core), -1)
        vectors = x.shared_factor[heads][:, None] @ maps.reshape(-1, *x.core.shape[1:])
        scores = vectors[:, 0] @ x.shared_factor.T
        entropy = torch.nn.functional.binary_cross_entropy_with_logits(scores, targets)
        return entropy + 1e-4 * x.norm()

    while True:
        positions = generator.choice(queries, BATCH_SIZE, replace=False)
        heads, relations, _ = tail_index.get_triples(positions).T
        targets = torch.full((BATCH_SIZE, entity_count), 0.1 / entity_count)
        targets[tail_index.find_tails(heads, relations)] += 0.9
        loss = partial(compute_loss, relations=relations, heads=heads, targets=targets)
        gradient, _ = SFTuckerRiemannian.grad(loss, x)
        direction = (1 / float(gradient.norm().detach())) * gradient
        if momentum is not None:
            direction = direction + 0.8 * SFTuckerRiemannian.project(x, momentum)
        momentum = direction.construct()
        moved = (-2000.0) * direction + SFTuckerRiemannian.TangentVector(x)
        x = moved.construct().round(list(point.rank))
        yield


def time_steps():
    harness.print_header("graph", "rank", "ms per step", "tucker-riemopt's", "ratio")
    for name, rank in PAPER_RANKS.items():
        graph = harness.load_graph(name)
        entity_count, relation_count = int(graph.train[:, ::2].max()) + 1, len(graph.relations)
        tail_index = TailIndex([graph.train], entity_count, relation_count)
        is_irreflexive = np.zeros(2 * relation_count, dtype=bool)
        task = Task(tail_index, is_irreflexive, ((1, 2),), np.zeros(0, "float32"), *rank)
        learner = RTuckerLearner(task, np.random.default_rng(0))
        steps = learner.run_epoch(0, np.random.default_rng(0))
        list(itertools.islice(steps, 10))
        peer_steps = iter_peer_steps(tail_index, learner.get_model())
        seconds, peer_seconds = harness.measure_seconds(steps.__next__, peer_steps.__next__)
        harness.print_row(
            name, rank, 1e3 * seconds, 1e3 * peer_seconds, f"{peer_seconds / seconds:.1f}"
        )


def measure_indexing():
    """10 million random triples on a million entities. Run it alone: the peak is the process's."""
    harness.print_header("stage", "CPU seconds", "peak MB so far")
    triples = np.random.default_rng(0).integers((10**6, 50, 10**6), size=(10**7, 3))
    harness.print_row("the input array", time.process_time(), get_peak_megabytes())
    graph = kg.Graph.split(triples)
    del triples
    harness.print_row("Graph.split", time.process_time(), get_peak_megabytes())
    kg.train(graph, 16, 32, max_iter=0)
    harness.print_row(
        "indices and a model of rank (16, 32)", time.process_time(), get_peak_megabytes()
    )


if __name__ == "__main__":
    harness.run_benchmarks(
        run_umls,
        run_codex,
        run_defaults,
        run_paper_table,
        run_paper_schedule,
        time_steps,
        measure_indexing,
    )
