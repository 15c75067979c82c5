"""Both ideas behind tenfold, on synthetic data."""

from argparse import Namespace
from typing import Any

import numpy as np

from tenfold._cli.report import Report
from tenfold._decomposition.api import tensor_ring, tucker
from tenfold._models.ring import TensorRing

_GRID_SIZE, _RTOL = 128, 1e-8
_RING_COUNT, _MAX_ALS_SWEEPS, _SOLVED_ERROR = 8, 1000, 1e-6


def run_demo(arguments: Namespace) -> Report:
    sharing, rings = _fit_shared_factors(), _fit_rings()
    solved = {
        name: sum(trial[name]["error"] < _SOLVED_ERROR for trial in rings)
        for name in ("als", "auto")
    }
    lines = [
        f"Shared factors: 1 / (x + 2y + 3z) on a {_GRID_SIZE}^3 grid, "
        f"{_GRID_SIZE**3:,} values, to {_RTOL:g}",
        f"  {'shared modes':14}{'rank':16}{'parameters':>10}{'error':>10}",
        *(
            f"  {f['shared'] or 'none'!s:14}{f['rank']!s:16}{f['n_params']:>10,}{f['error']:>10.1e}"
            for f in sharing
        ),
        "",
        f"Stable rings: {_RING_COUNT} tensors of size 7x7x7 that are exactly rings of rank 3",
        f"  {'plain ALS':>18}{'default':>24}",
        f"  {'error':>9}{'sensitivity':>13}{'error':>11}{'sensitivity':>13}",
        *(
            "".join(f"{f['error']:>11.1e}{f['sensitivity']:>13.1e}" for f in trial.values())
            for trial in rings
        ),
        f"  ALS solved {solved['als']} of {_RING_COUNT} in up to {_MAX_ALS_SWEEPS} sweeps; "
        f"the default solved {solved['auto']}.",
    ]
    return Report({"sharing": sharing, "rings": rings, "solved": solved}, lines)


def _fit_shared_factors() -> list[dict[str, Any]]:
    axis = np.arange(1, _GRID_SIZE + 1) / _GRID_SIZE
    grid = 1 / (axis[:, None, None] + 2 * axis[:, None] + 3 * axis)
    fits = {shared: tucker(grid, rtol=_RTOL, shared=shared) for shared in ((), (1, 2), (0, 1, 2))}
    return [
        {
            "shared": shared,
            "rank": fit.model.rank,
            "n_params": fit.model.n_params,
            "error": fit.error,
        }
        for shared, fit in fits.items()
    ]


def _fit_rings() -> list[dict[str, dict[str, Any]]]:
    results = []
    for cores in np.random.default_rng(1).standard_normal((_RING_COUNT, 3, 3, 7, 3)):
        x = TensorRing(list(cores)).to_dense()
        fits = {
            "als": tensor_ring(x, 3, method="als", max_iter=_MAX_ALS_SWEEPS),
            "auto": tensor_ring(x, 3),
        }
        results.append(
            {n: {"error": f.error, "sensitivity": f.model.sensitivity()} for n, f in fits.items()}
        )
    return results
