"""A Tucker model of a graph, with its names and known facts."""

import math
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tenfold._backend import (
    Array,
    HostArray,
    Namespace,
    as_indices,
    asarray_like,
    create_zeros,
    is_on_accelerator,
    set_flat_entries,
    take,
    to_host,
    use_full_precision,
)
from tenfold._models.tucker import Tucker
from tenfold._utils.memory import check_memory_available
from tenfold._utils.validation import validate_integer, validate_number
from tenfold.kg._calibration import compute_features, compute_sigmoid, fit_calibration
from tenfold.kg._encoding import encode_triples
from tenfold.kg._scoring import (
    SELF_LINK_SCORE,
    compute_query_vectors,
    compute_triple_scores,
    mask_self_links,
)
from tenfold.kg._tail_index import TailIndex
from tenfold.kg._triples import ID_DTYPE, is_covered, map_ids
from tenfold.kg._vocabulary import Vocabulary, normalize_name


class Prediction(NamedTuple):
    """An entity or a relation, with its score as the answer to one query."""

    name: str
    score: float


class LinkModel:
    """Scores facts by name. Among the answers to one query, a higher score is more probable.

    Names are text or integers, and a batch of them is a sequence or an array of any library.

    Parameters
    ----------
    tucker : Tucker of shape (2R, N, N)
        Entry (r, h, t) scores tail t for (h, r, ?), and entry (R + r, t, h) scores head h for
        (?, r, t).
    entities, relations : sequence of str
        The N and R names.
    facts : array of shape (m, 3), default=()
        The known facts, as (head, relation, tail) indices.
    irreflexive : sequence of str, default=()
        The relations under which an entity scores −100 for itself, whatever `tucker` has.
    trained : pair of boolean arrays or of int, optional
        Which entities and relations had a training fact, or how many of the first ones. By
        default, all.
    split_sizes : pair of int or None, default=(0, 0)
        `facts` begins with this many training facts and then this many validation facts. None
        means that the model was trained on an unrecorded part of them.

    Attributes
    ----------
    tucker, entities, relations, facts, irreflexive, split_sizes
        The parameters.
    trained : pair of boolean arrays
    """

    def __init__(
        self,
        tucker: Tucker,
        entities: Sequence[str],
        relations: Sequence[str],
        facts: Any = (),
        irreflexive: Sequence[str] = (),
        trained: tuple[Any, Any] | None = None,
        split_sizes: tuple[int, int] | None = (0, 0),
    ) -> None:
        self._entities = Vocabulary("entity", list(map(normalize_name, entities)))
        self._relations = Vocabulary("relation", list(map(normalize_name, relations)))
        self.entities, self.relations = self._entities.names, self._relations.names
        sizes = len(self.entities), len(self.relations)
        shape = 2 * sizes[1], sizes[0], sizes[0]
        if (
            not isinstance(tucker, Tucker)
            or tucker.shape != shape
            or any(factor is None for factor in tucker.factors[1:])
        ):
            raise ValueError(
                f"tucker must have shape {shape} and entity factors, not be {tucker!r}"
            )
        self.tucker, self.irreflexive, self.split_sizes = tucker, tuple(irreflexive), split_sizes
        self.facts = as_indices(facts, (*sizes, sizes[0])).astype(ID_DTYPE)
        self._is_irreflexive = np.isin(np.arange(sizes[1]), self._relations.get_ids(irreflexive))
        entity_mask, relation_mask = (
            np.broadcast_to(mask, size).astype(bool) if np.ndim(mask) else np.arange(size) < mask
            for mask, size in zip(trained or sizes, sizes, strict=True)
        )
        self.trained = entity_mask, relation_mask

    @property
    def n_params(self) -> int:
        return self.tucker.n_params

    def to(self, xp: Namespace | None = None, device: Any = None, dtype: Any = None) -> "LinkModel":
        """The model in another array library, on another device or in another dtype."""
        moved = self.tucker.to(xp, device, dtype)
        if moved is self.tucker:
            return self
        names = self.entities, self.relations
        return LinkModel(
            moved, *names, self.facts, self.irreflexive, self.trained, self.split_sizes
        )

    def score_tails(self, heads: Any, relations: Any) -> Array:
        """The scores of all tails for each (head, relation, ?), with columns as in `entities`."""
        return self._score_queries(
            self._entities.get_ids(heads), self._relations.get_ids(relations)
        )

    def score_heads(self, relations: Any, tails: Any) -> Array:
        """The scores of all heads for each (?, relation, tail), with columns as in `entities`."""
        reciprocals = self._relations.get_ids(relations) + len(self.relations)
        return self._score_queries(self._entities.get_ids(tails), reciprocals)

    @use_full_precision()
    def _score_queries(self, entities: HostArray, relations: HostArray) -> Array:
        if len(entities) != len(relations) and 1 not in (len(entities), len(relations)):
            raise ValueError(f"got {len(entities)} entities but {len(relations)} relations")
        entities, relations = np.broadcast_arrays(entities, relations)
        shape, tucker = (len(entities), len(self.entities)), self.tucker
        byte_count = math.prod(shape) * tucker.itemsize
        check_memory_available(
            f"scores of shape {shape}", byte_count, is_on_accelerator(tucker.core)
        )
        if not len(entities):
            return create_zeros(shape, tucker.core)
        scores = compute_query_vectors(tucker, entities, relations) @ tucker.get_factor(2).mT
        is_irreflexive = self._is_irreflexive[relations % len(self.relations)]
        return mask_self_links(scores, entities, is_irreflexive)

    def _get_triple_ids(self, triples: Any) -> HostArray:
        entities, relations, ids, _ = encode_triples("triples", triples, use_labels=False)
        return map_ids(ids, self._entities.get_ids(entities), self._relations.get_ids(relations))

    def _is_excluded(self, ids: HostArray) -> HostArray:
        return self._is_irreflexive[ids[:, 1]] & (ids[:, 0] == ids[:, 2])

    @use_full_precision()
    def score(self, triples: Iterable[Any]) -> Array:
        """The score of each (head, relation, tail), as in `score_tails`.

        Parameters
        ----------
        triples : iterable of rows, array of shape (m, 3), or data frame
        """
        ids = self._get_triple_ids(triples)
        if not len(ids):
            return create_zeros((0,), self.tucker.core)
        scores = compute_triple_scores(self.tucker, ids)
        return set_flat_entries(scores, np.flatnonzero(self._is_excluded(ids)), SELF_LINK_SCORE)

    @use_full_precision()
    def predict_proba(self, triples: Iterable[Any], *, base_rate: float = 0.5) -> Array:
        """The probability that each (head, relation, tail) is true.

        The first call calibrates the scores on the validation facts, against copies of them with
        a random head or tail. Each triple costs two rows of `score_tails`.

        Parameters
        ----------
        triples : iterable of rows, array of shape (m, 3), or data frame
        base_rate : float, default=0.5
            The fraction of true triples among candidates like these. A triple with a name that had
            no training fact gets this probability.

        Returns
        -------
        array of shape (m,)

        References
        ----------
        Platt, "Probabilistic Outputs for Support Vector Machines", 1999.
        """
        base_rate = validate_number("base_rate", base_rate, below=1)
        ids, (weights, intercept) = self._get_triple_ids(triples), self._calibration
        log_odds = np.full(len(ids), math.log(base_rate / (1 - base_rate)))
        if (is_trained := is_covered(ids, *self.trained)).any():
            log_odds[is_trained] += self._compute_features(ids[is_trained]) @ weights + intercept
        log_odds[self._is_excluded(ids)] = SELF_LINK_SCORE
        return asarray_like(compute_sigmoid(log_odds), self.tucker.core)

    @cached_property
    def _calibration(self) -> tuple[HostArray, float]:
        train_count, valid_count = self.split_sizes or (0, 0)
        if not valid_count:
            raise ValueError(
                "predict_proba needs validation facts, and the model records none; "
                "train on a graph with a validation split, with init=model to start from this one"
            )
        facts, entities = self.facts[: train_count + valid_count], np.flatnonzero(self.trained[0])
        return fit_calibration(self._compute_features, facts[train_count:], facts, entities)

    def _compute_features(self, ids: HostArray) -> HostArray:
        return compute_features(self.tucker, self._is_irreflexive, self._training_index, ids)

    @cached_property
    def _training_index(self) -> TailIndex:
        facts = self.facts[: self.split_sizes[0]] if self.split_sizes else self.facts
        return TailIndex([facts], len(self.entities), len(self.relations))

    @cached_property
    def _fact_index(self) -> TailIndex:
        return TailIndex([self.facts], len(self.entities), len(self.relations))

    def predict_tails(
        self, head: Any, relation: Any, top: int = 10, *, include_known: bool = False
    ) -> list[Prediction]:
        """The best tails for (head, relation, ?).

        Parameters
        ----------
        head, relation : str or int
        top : int, default=10
            The largest number of predictions.
        include_known : bool, default=False
            Whether to include the facts of the graph's three splits.

        Returns
        -------
        list of Prediction
            In descending order of score.
        """
        return self._predict_entities(head, relation, 0, top, include_known)

    def predict_heads(
        self, relation: Any, tail: Any, top: int = 10, *, include_known: bool = False
    ) -> list[Prediction]:
        """The best heads for (?, relation, tail), as in `predict_tails`."""
        return self._predict_entities(tail, relation, len(self.relations), top, include_known)

    def _predict_entities(
        self, entity: Any, relation: Any, offset: int, top: int, include_known: bool
    ) -> list[Prediction]:
        entities = _get_trained_ids(self._entities, self.trained[0], [entity])
        relations = _get_trained_ids(self._relations, self.trained[1], [relation])
        scores = to_host(self._score_queries(entities, relations + offset))[0]
        is_candidate = self.trained[0].copy()
        is_candidate[entities] &= ~self._is_irreflexive[relations]
        if not include_known:
            is_candidate[self._fact_index.find_tails(entities, relations + offset)[1]] = False
        return _select_best(self.entities, scores, is_candidate, top)

    @use_full_precision()
    def predict_relations(
        self, head: Any, tail: Any, top: int = 10, *, include_known: bool = False
    ) -> list[Prediction]:
        """The best relations for (head, ?, tail), as in `predict_tails`.

        Scores under different relations are not comparable, so a relation's score here is the
        logarithm of the number of times that the model expects the triple: its probability among
        a query's answers times the query's number of facts, averaged over both directions.
        """
        heads, tails = _get_trained_ids(self._entities, self.trained[0], [head, tail])[:, None]
        relations = np.arange(len(self.relations))
        ids = np.stack(np.broadcast_arrays(heads, relations, tails), axis=1)
        is_candidate = self.trained[1] & ~self._is_excluded(ids)
        if not include_known:
            known_relations, known_tails = self._fact_index.find_tails(ids[:, 0], relations)
            is_candidate[known_relations[known_tails == tails]] = False
        scores = self._compute_features(ids).sum(axis=1) / 2
        return _select_best(self.relations, scores, is_candidate, top)

    def entity_embeddings(self, names: Any) -> Array:
        """One row per name. A model without sharing gives the vectors that heads use."""
        return take(self.tucker.get_factor(1), self._entities.get_ids(names))

    def relation_embeddings(self, names: Any) -> Array:
        """One row per name: the relation's weights on the slices of the core."""
        return take(self.tucker.get_factor(0), self._relations.get_ids(names))

    def __repr__(self) -> str:
        return (
            f"LinkModel(entities={len(self.entities)}, relations={len(self.relations)}, "
            f"rank={self.tucker.rank}, n_params={self.n_params})"
        )


def _get_trained_ids(vocabulary: Vocabulary, is_trained: HostArray, names: list[Any]) -> HostArray:
    ids = vocabulary.get_ids(names)
    if not is_trained[ids].all():
        name = names[np.argmin(is_trained[ids])]
        raise ValueError(f"{name!r} has no training fact, so nothing can be predicted")
    return ids


def _select_best(
    names: Sequence[str], scores: HostArray, is_candidate: HostArray, top: int
) -> list[Prediction]:
    top, candidates = validate_integer("top", top), np.flatnonzero(is_candidate)
    if top < len(candidates):
        threshold = np.partition(-scores[candidates], top - 1)[top - 1]
        candidates = candidates[~(-scores[candidates] > threshold)]
    best = candidates[np.argsort(-scores[candidates], kind="stable")[:top]]
    return [Prediction(names[index], float(scores[index])) for index in best]
