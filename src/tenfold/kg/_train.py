"""Training a link model, with validation, early stopping and checkpoints."""

import math
from typing import Any

import numpy as np

from tenfold._archive import FilePath
from tenfold._backend import (
    Namespace,
    Seed,
    create_generator,
    create_zeros,
    is_on_accelerator,
    move_array,
    to_host,
    use_full_precision,
)
from tenfold._solver.monitor import Callback, Monitor
from tenfold._solver.result import Fit
from tenfold._utils.memory import check_memory_available
from tenfold._utils.validation import validate_choice, validate_integer, validate_number
from tenfold.kg._checkpoint import Checkpoint, compute_digest
from tenfold.kg._graph import Graph
from tenfold.kg._model import LinkModel
from tenfold.kg._run import LEARNERS, TrainingRun
from tenfold.kg._training_data import TrainingData

# A run holds about five single-precision copies of its parameters.
_BYTES_PER_PARAMETER = 20


@use_full_precision()
def train(
    graph: Graph,
    relation_rank: int | None = None,
    entity_rank: int | None = None,
    method: str = "auto",
    device: Any = None,
    *,
    shared: bool | None = None,
    rules: bool = True,
    penalty: float | None = None,
    init: LinkModel | None = None,
    max_iter: int | None = None,
    max_time: float | None = None,
    checkpoint: FilePath | None = None,
    resume: bool = False,
    xp: Namespace | None = None,
    rng: Seed = 0,
    callback: Callback | None = None,
    progress: bool = False,
) -> Fit[LinkModel]:
    """Fit a link model to the training split, and keep the epoch that validates best.

    The test split plays no part. A graph without a validation split has one held out for it.

    Parameters
    ----------
    graph : Graph
    relation_rank, entity_rank : int, optional
        Upper bounds. By default they are those of `init`, or chosen from the graph.
    method : {"auto", "riemannian", "r-tucker"}, default="auto"
        "auto" is Adagrad on the factors and "riemannian" is preconditioned SGD on the manifold,
        both on a sampled softmax. "r-tucker" is the Riemannian SGD of [1], on a cross-entropy
        over all entities.
    device : str or device, optional
        Where to compute; by default, where `init` is, or on the CPU. The model is in float32.
    shared : bool, optional
        Whether heads and tails use one factor. By default, they do unless those of `init` do not.
    rules : bool, default=True
        Whether to train the facts that symmetric, inverse and nested relations imply, and to
        exclude the links of an entity to itself under relations that have almost none.
    penalty : float, optional
        The weight of the penalty [2], which by default follows the mean degree and changes when
        validation stalls. For "r-tucker", the initial weight of the tensor's norm.
    init : LinkModel, optional
        A model to continue from, matched by name. The graph may have new facts, entities and
        relations, and should still have the old facts.
    max_iter : int, optional
        A limit on epochs, in place of the one chosen from the graph.
    max_time : float, optional
        A limit in seconds, checked after every step.
    checkpoint : str or path-like, optional
        A file in which the run's state is kept.
    resume : bool, default=False
        Whether to continue from `checkpoint` if it exists. The result is that of an unbroken run.
    xp : module, optional
        The array library.
    rng, callback, progress
        As in `tenfold.tucker`.

    Returns
    -------
    Fit
        Its history has "loss" and "validation": the mean reciprocal rank on a sample of the
        validation split, filtered by the training and validation splits, or NaN for an epoch that
        was not validated.

    References
    ----------
    [1] Peshekhonov, Arzhantsev and Rakhuba, "Training a Tucker Model With Shared Factors:
    a Riemannian Optimization Approach", 2024.

    [2] Zhang, Cai and Wang, "Duality-Induced Regularizer for Tensor Factorization Based
    Knowledge Graph Completion", 2020.
    """
    monitor = Monitor(max_iter, max_time, callback, progress)
    if not isinstance(graph, Graph):
        raise TypeError(f"graph must be a Graph, as from kg.read(), not {type(graph).__name__}")
    if not isinstance(init, LinkModel | None):
        raise TypeError(f"init must be a LinkModel, such as fit.model, not {type(init).__name__}")
    if not isinstance(rules, bool | np.bool_):
        raise TypeError(f"rules must be True or False, not {rules!r}")
    if resume and checkpoint is None:
        raise ValueError("resume=True needs the path of a checkpoint")
    ranks = {"relation_rank": relation_rank, "entity_rank": entity_rank}
    options: dict[str, Any] = {
        "method": validate_choice("method", method, LEARNERS),
        **{name: rank is not None and validate_integer(name, rank) for name, rank in ranks.items()},
        "penalty": None if penalty is None else validate_number("penalty", penalty, zero=True),
        "shared": (init is None or bool(init.tucker.shared)) if shared is None else bool(shared),
        "rules": bool(rules),
        "rng": int(create_generator(rng).integers(2**62)),
    }
    template = np.zeros(0, np.float32) if init is None else create_zeros((0,), init.tucker.core)
    template = move_array(template, xp, device, "float32")
    _check_ranks(graph, options, init, is_on_accelerator(template))
    store = None if checkpoint is None else Checkpoint(checkpoint, resume)
    generator = create_generator(options["rng"])
    if has_unrecorded_split := store is not None and store.has_unrecorded_split:
        data = TrainingData.from_unrecorded_split(graph, generator)
    else:
        data = TrainingData.from_graph(graph, init, generator)
    if store is not None:
        options["graph"] = compute_digest([data.train, data.valid])
        options["init"] = init and compute_digest(map(to_host, init.tucker.arrays))
        options["random_split"] = has_unrecorded_split
    state = None if store is None else store.read(options, template)

    with monitor.show_progress("kg train"), np.errstate(all="ignore"):
        run = TrainingRun(data, options, init, template, monitor, generator)
        if state is not None:
            run.set_state(*state)
        if has_unrecorded_split:
            run.revalidate_best()
        while run.should_continue():
            if (
                run.run_epoch()
                and store is not None
                and (store.is_due or not run.should_continue())
            ):
                store.write(options, *run.get_state())
        return run.finalize_fit()


def _check_ranks(
    graph: Graph, options: dict[str, Any], init: LinkModel | None, on_accelerator: bool
) -> None:
    if init is not None:
        for name, rank in zip(("relation_rank", "entity_rank"), init.tucker.rank, strict=False):
            if 0 < options[name] < rank:
                raise ValueError(f"{name}={options[name]} is below that of init, {rank}; omit it")
        if options["shared"] != bool(init.tucker.shared):
            raise ValueError(f"shared={options['shared']} differs from init's sharing; omit it")
    elif entity_rank := min(options["entity_rank"], 2 * len(graph.entities)):
        relation_rank = min(options["relation_rank"] or math.inf, 2 * len(graph.relations))
        parameter_count = entity_rank * (len(graph.entities) + int(relation_rank) * entity_rank)
        byte_count = _BYTES_PER_PARAMETER * parameter_count
        check_memory_available(f"training at entity_rank={entity_rank}", byte_count, on_accelerator)
