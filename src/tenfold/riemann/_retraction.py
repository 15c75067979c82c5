"""The SF-HOSVD of a point plus a tangent vector."""

from dataclasses import replace

import numpy as np

from tenfold import _backend as backend
from tenfold._backend import Array, adjoint, get_namespace, to_contiguous
from tenfold._linalg.groups import Group
from tenfold._linalg.matrix import compute_cholesky, compute_eigh
from tenfold._linalg.mode_products import multiply_mode
from tenfold._models.tucker import Tucker
from tenfold.riemann._point import OrthonormalPoint, sum_group_grams
from tenfold.riemann._tangent import Dual, TangentVector

# Smallest ratio of retained eigenvalues for the Gram-matrix path, in single and double precision:
# trades accuracy (100 and 10,000 eps at these values) for the speed of that path.
_MIN_RATIO_SINGLE, _MIN_RATIO_DOUBLE = 1e-4, 1e-8


def retract_vector(vector: TangentVector, step: float = 1.0) -> OrthonormalPoint:
    """The point nearest, up to a factor √d, to the vector's own point plus step · vector."""
    tensor = _retract_tensor(vector, step)
    parameters = {
        name: parameter._replace(value=parameter.value + step * vector.parameters[name])
        for name, parameter in vector.base.parameters.items()
    }
    return OrthonormalPoint(tensor.core, tensor.bases, parameters)


def _retract_tensor(vector: TangentVector, step: float) -> OrthonormalPoint:
    base = vector.base
    if base.on_host is not None:
        on_host = _retract_tensor(vector.move_to(base.on_host), step)
        return on_host.map_arrays(lambda array: backend.to_device_of(array, base.core))
    grams = {group: adjoint(u) @ u for group, u in vector.directions.items()}
    result = _truncate_blocks(vector, base, step, grams)
    if result is None and backend.is_single(base.core):
        # Only the arrays of the core's size need the precision, and their cast is cheap.
        base_double = OrthonormalPoint(backend.to_double(base.core), base.bases)
        result = _truncate_blocks(vector, base_double, step, grams)
    if result is not None:
        return OrthonormalPoint.from_tucker(result)
    scaled = step * vector
    ranks = {group: basis.shape[1] for group, basis in base.bases.items()}
    return OrthonormalPoint(
        *replace(scaled, core=base.core + scaled.core).to_tucker().truncate_to_ranks(ranks)
    )


def _truncate_blocks(
    vector: TangentVector, base: OrthonormalPoint, step: float, grams: dict[Group, Array]
) -> Tucker | None:
    """SF-HOSVD from the d + 1 nonzero blocks of the rank-2r core, or None if that is imprecise.

    With step · U̇ = Q R, those blocks are A = G + step · Ġ and, for each mode k, G ×_k R.
    """
    xp, working_dtype, result_dtype = (
        get_namespace(base.core),
        *map(backend.get_dtype_name, (base.core, vector.core)),
    )
    leading_block = base.core + step * backend.cast(vector.core, working_dtype)
    roots = {
        group: step * _compute_gram_root(backend.cast(gram, working_dtype))
        for group, gram in grams.items()
    }
    mode_blocks = {
        k: to_contiguous(multiply_mode(base.core, root, k)) for g, root in roots.items() for k in g
    }
    min_ratio = _MIN_RATIO_SINGLE if backend.is_single(leading_block) else _MIN_RATIO_DOUBLE
    bases, maps = {}, {}
    for group, root in roots.items():
        rank, gram = root.shape[0], base.grams[group]
        top = sum_group_grams(leading_block, leading_block, group)
        for mode, block in mode_blocks.items():
            if group != (mode,):
                top = top + sum_group_grams(block, block, tuple(k for k in group if k != mode))
        mixed = sum_group_grams(base.core, leading_block, group)
        lower = xp.concat([mixed, gram @ adjoint(root)], axis=1)
        upper = xp.concat([top, adjoint(root @ mixed)], axis=1)
        eigenvalues, vectors = compute_eigh(xp.concat([upper, root @ lower], axis=0))
        if not eigenvalues[rank - 1] > min_ratio * eigenvalues[0]:
            return None
        vectors = vectors[:, :rank]
        # The eigenvalue equation gives R⁻¹ times the lower rows, so Q is never needed.
        weights = (lower @ vectors) * backend.asarray_like(step / eigenvalues[:rank], lower)
        basis = base.bases[group] @ backend.cast(vectors[:rank, :], result_dtype)
        basis += vector.directions[group] @ backend.cast(weights, result_dtype)
        bases[group] = basis
        maps.update(
            dict.fromkeys(group, (adjoint(vectors[:rank, :]), adjoint(vectors[rank:, :]) @ root))
        )
    core = Dual(base.core, leading_block).multiply_modes(maps, list(maps)).derivative
    return Tucker.from_validated_arrays(backend.cast(core, result_dtype), bases)


def _compute_gram_root(gram: Array) -> Array:
    """R with Rᴴ R = gram, which may be singular."""
    lower = compute_cholesky(gram)
    if lower is not None:
        return adjoint(lower)
    values, vectors = compute_eigh(gram)
    return adjoint(vectors * backend.asarray_like(np.sqrt(values), vectors))
