"""Changes of the rank of a point during Tucker completion."""

from collections.abc import Iterator, Mapping

import numpy as np

from tenfold import _backend as backend
from tenfold._backend import Generator, get_namespace
from tenfold._data.additive import AdditiveModel
from tenfold._decomposition.tucker.completion import CompletionRunner, Trial
from tenfold._decomposition.tucker.shrinkage import Prior, count_direction_params
from tenfold._decomposition.tucker.spectral_init import SpectralInitializer
from tenfold._linalg.groups import Group, project_groups
from tenfold._linalg.matrix import compute_eigh
from tenfold._models.tucker import Tucker
from tenfold._models.tucker_ranks import limit_to_attainable_ranks
from tenfold.riemann import OrthonormalPoint

type Ranks = Mapping[Group, int]

# Smallest eigenvalue of a direction that is in use, as a fraction of the noise's eigenvalue.
MIN_USED_FRACTION = 0.001
# Ratio of successive thresholds for dropping directions: trades runs for a finer choice of rank.
_THRESHOLD_RATIO = 8
# Level at which residuals are clipped for new directions, relative to their root mean square:
# trades the information in large values for robustness to them.
DEFAULT_CLIP = 0.4
# A factor has a spike if one row's unit vector has this squared norm within its span.
_SPIKE_LEVERAGE = 0.9


def get_ranks(point: Tucker) -> Ranks:
    return {group: basis.shape[1] for group, basis in point.bases.items()}


def truncate_point(point: Tucker, max_ranks: Ranks) -> Tucker:
    ranks = {group: min(rank, max_ranks[group]) for group, rank in get_ranks(point).items()}
    ranks = limit_to_attainable_ranks(ranks, point.shape)
    return OrthonormalPoint(*point.truncate_to_ranks(ranks)).to_tucker()


def has_spike(point: Tucker) -> bool:
    """Whether two factors each spend a direction on one row, which held-out entries rarely meet."""
    xp = get_namespace(point.core)
    tall = [u for u in point.factors if u is not None and u.shape[0] > 3 * u.shape[1]]
    return sum(float(xp.max(xp.abs(xp.vecdot(u, u)))) > _SPIKE_LEVERAGE for u in tall) > 1


class RankEditor:
    """Adds directions from the residual, and drops those that are weak beside the noise."""

    def __init__(self, runner: CompletionRunner, generator: Generator) -> None:
        self._runner, self._entries = runner, runner.holdout.entries
        self._spectral = SpectralInitializer(self._entries, generator)

    def convert_additive(self, additive: AdditiveModel, groups: Ranks) -> Tucker:
        """`additive` at its own rank, with one factor for each key of `groups`."""
        model = additive.to_tucker(self._entries.values)
        compressed_modes = {mode for group in groups for mode in group}
        bases = {g: u for g, u in model.bases.items() if g[0] in compressed_modes}
        expansions = {g: backend.adjoint(u) for g, u in model.bases.items() if g not in bases}
        model = Tucker.from_validated_arrays(project_groups(model.core, expansions), bases)
        model = model.share([group for group in groups if len(group) > 1])
        return OrthonormalPoint(*model.orthonormalize()).to_tucker()

    def increase_rank(self, point: Tucker, ranks: Ranks, clip: float = DEFAULT_CLIP) -> Tucker:
        """Add the residual's leading directions to the factors, and take a step in the core."""
        bases, core = dict(point.bases), point.core
        counts = {g: min(r, bases[g].shape[0]) - bases[g].shape[1] for g, r in ranks.items()}
        counts = {group: count for group, count in counts.items() if count > 0}
        residual = self._runner.holdout.weights * self._runner.compute_residual(point)
        for group, columns in self._spectral.find_directions(residual, bases, counts, clip).items():
            rank = bases[group].shape[1]
            embedding = backend.asarray_like(np.eye(rank, rank + counts[group]), core)
            core = project_groups(core, {group: embedding})
            bases[group] = get_namespace(core).concat([bases[group], columns], axis=1)
        # The prior of a direction with a zero core has no variance, so this step is unpenalised.
        start = OrthonormalPoint(core, bases).to_tucker()
        return self._runner.run_step(start, Prior(strength=0.0), core_only=True).point

    def count_used_ranks(self, point: Tucker, noise_variance: float, threshold: float) -> Ranks:
        """For each group, the directions above `threshold` times the eigenvalue of the noise."""
        base, ranks = OrthonormalPoint.from_tucker(point), {}
        for group, gram in base.grams.items():
            eigenvalues = compute_eigh(gram)[0]
            noise = noise_variance * count_direction_params(base, group)
            floor = max(threshold * noise / self._entries.observed_fraction, 1e-14 * eigenvalues[0])
            ranks[group] = max(1, int(np.count_nonzero(eigenvalues > floor)))
        return limit_to_attainable_ranks(ranks, point.shape)

    def iter_truncations(self, trial: Trial) -> Iterator[Tucker]:
        """The point without its weakest directions, from the highest rank down."""
        previous_ranks, variance = get_ranks(trial.point), trial.errors.noise_variance
        mean_square = self._entries.scale.squared_norm / self._entries.count
        # Exact data has no noise, and the rounding of its eigenvalues takes that role.
        variance, threshold = max(variance, 1e-24 * mean_square), MIN_USED_FRACTION
        while threshold * variance < mean_square:
            ranks = self.count_used_ranks(trial.point, variance, threshold)
            if ranks != previous_ranks:
                yield truncate_point(trial.point, previous_ranks := ranks)
            threshold *= _THRESHOLD_RATIO
