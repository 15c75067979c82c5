"""Lowering a ring's sensitivity without changing the tensor."""

import math
from collections.abc import Sequence

import numpy as np

from tenfold import _backend as backend
from tenfold._backend import Array, HostArray, adjoint, get_namespace, reshape
from tenfold._linalg.matrix import compute_eigh, compute_trace
from tenfold._linalg.tt_svd import reverse_cores

# Added to a Gram matrix's diagonal, as a fraction of its trace. Less lets a gauge shrink an unused
# direction further; more keeps the gauge better conditioned.
_DAMPING = 1e-11
# Sweeps end when one lowers the sensitivity by less than this fraction. Less takes more sweeps.
_TOL = 1e-5


def compute_sensitivity_terms(cores: Sequence[Array], sizes: Sequence[int]) -> HostArray:
    """I_n ‖the chain of all cores but n‖², for each n."""
    return np.array(
        [
            size * _compute_real_trace(_compute_end_gram(_get_subchain(cores, n)))
            for n, size in enumerate(sizes)
        ]
    )


def compute_core_noise_gains(cores: Sequence[Array]) -> list[Array]:
    """For each core, the diagonal of its H, shaped (R_n, 1, R_n+1): its noise gains."""
    gains = []
    for n, core in enumerate(cores):
        subchain = _get_subchain(cores, n)
        grams = (
            _compute_end_gram([subchain[0][b : b + 1, :, :], *subchain[1:]])
            for b in range(core.shape[2])
        )
        diagonals = [backend.real(get_namespace(core).linalg.diagonal(gram)) for gram in grams]
        gains.append(get_namespace(core).stack(diagonals, axis=1)[:, None, :])
    return gains


def balance_cores(
    cores: Sequence[Array], sizes: Sequence[int], max_sweep_count: int = 100, tol: float = _TOL
) -> list[Array]:
    """Insert T·T⁻¹ on each bond in turn, for at most `max_sweep_count` rounds.

    With S = T Tᴴ, sensitivity varies as tr(S M₁) + tr(S⁻¹ M₂), and is least where S M₁ S = M₂.
    """
    if backend.should_compute_on_host(*cores, briefly=True):
        balanced = balance_cores(list(map(backend.to_host, cores)), sizes, max_sweep_count, tol)
        return [backend.to_device_of(core, cores[0]) for core in balanced]
    cores = list(cores)
    previous_sensitivity = math.inf
    for _ in range(max_sweep_count):
        terms = compute_sensitivity_terms(cores, sizes)
        if not terms.min() > 0 or terms.sum() >= previous_sensitivity * (1 - tol):
            break
        previous_sensitivity = terms.sum()
        # The best scalars have a closed form, which bond-by-bond sweeps would approach slowly.
        scales = np.exp((np.log(terms) - np.log(terms).mean()) / 2)
        cores = [core * float(scale) for core, scale in zip(cores, scales, strict=True)]
        for n, core in enumerate(cores):
            if core.shape[0] > 1:
                _balance_bond(cores, sizes, n)
    return cores


def _balance_bond(cores: list[Array], sizes: Sequence[int], n: int) -> None:
    """Balance the bond between cores n − 1 and n, in place."""
    end_gram = sizes[n] * _compute_end_gram(_get_subchain(cores, n))
    start_gram = sizes[n - 1] * backend.conj(
        _compute_end_gram(reverse_cores(_get_subchain(cores, (n - 1) % len(cores))))
    )
    values, vectors = compute_eigh(end_gram)
    roots = backend.asarray_like(np.sqrt(values + _DAMPING * values.sum()), vectors)
    start_gram = start_gram + _DAMPING * _compute_real_trace(
        start_gram
    ) * backend.get_cached_identity(len(values), start_gram)
    # In the coordinates where M₁ is the identity, S is the square root of M₂.
    inner_values, inner = compute_eigh(adjoint(vectors * roots) @ start_gram @ (vectors * roots))
    weights = backend.asarray_like((inner_values + _DAMPING**2 * inner_values.sum()) ** 0.25, inner)
    gauge = (vectors / roots) @ (inner * weights)
    inverse = adjoint((vectors * roots) @ (inner / weights))
    before, after = cores[n - 1], cores[n]
    cores[n - 1] = reshape(reshape(before, (-1, before.shape[2])) @ gauge, before.shape)
    cores[n] = reshape(inverse @ reshape(after, (after.shape[0], -1)), after.shape)


def _get_subchain(cores: Sequence[Array], n: int) -> list[Array]:
    return [*cores[n + 1 :], *cores[:n]]


def _compute_end_gram(chain: Sequence[Array]) -> Array:
    """Σ Cᴴ C over the slices C of the merged chain."""
    gram = None
    for core in chain:
        unfolding = reshape(core, (-1, core.shape[2]))
        weighted = core if gram is None else gram @ reshape(core, (core.shape[0], -1))
        gram = adjoint(unfolding) @ reshape(weighted, unfolding.shape)
    return gram


def _compute_real_trace(gram: Array) -> float:
    return float(backend.real(compute_trace(gram)))
