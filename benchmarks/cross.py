"""Cross approximation beside teneva, and sums in the compressed form."""

import itertools
from functools import partial

import harness
import numpy as np
import teneva

import tenfold

# Each function takes the sequence of its coordinate vectors.
FUNCTIONS = {
    "sin Σx, 100 variables": (lambda x: np.sin(sum(x)), 100, 32, 1e-10),
    "1 / (1 + Σx), 10": (lambda x: 1 / (1 + sum(x)), 10, 64, 1e-10),
    "1 / (1 + Σx), 50": (lambda x: 1 / (1 + sum(x)), 50, 32, 1e-8),
    "√(1 + Σx²), 20": (lambda x: np.sqrt(1 + sum(v * v for v in x)), 20, 50, 1e-8),
    "log(1 + Σ k·x), 30": (
        lambda x: np.log1p(sum((k + 1) * v for k, v in enumerate(x))),
        30,
        40,
        1e-9,
    ),
    "exp Σ xₖxₖ₊₁/4, 40": (
        lambda x: np.exp(sum(a * b for a, b in itertools.pairwise(x)) / 4),
        40,
        20,
        1e-6,
    ),
}


class CountedTensor:
    """The function by index, as teneva takes it."""

    def __init__(self, function, order, grid):
        self.function, self.grid, self.count = function, grid, 0
        self.shape, self.ndim = (len(grid),) * order, order

    def read_rows(self, indices):
        self.count += len(indices)
        return self.function(self.grid[np.asarray(indices).T])


def run_teneva(tensor, sweep_count, rank_step):
    tensor.count = 0
    start = teneva.rand(tensor.shape, 1, seed=0)
    return teneva.cross(
        tensor.read_rows, start, nswp=sweep_count, dr_min=rank_step, dr_max=rank_step
    )


def compare_trains():
    """teneva gets the fewest sweeps, and the rank step, that reach `rtol` soonest."""
    harness.print_header(
        "function",
        "rtol",
        "error",
        "points",
        "ms",
        "teneva's error",
        "its points",
        "its ms",
        "ratio",
    )
    for name, (function, order, size, rtol) in FUNCTIONS.items():
        grid = np.linspace(0, 1, size)
        tensor = CountedTensor(function, order, grid)
        indices = np.random.default_rng(1).integers(size, size=(5000, order))
        expected = tensor.read_rows(indices)

        def compute_error(cores, indices=indices, expected=expected):
            return harness.compute_relative_error(
                expected, tenfold.TensorRing(cores).entries(indices)
            )

        settings = []
        for rank_step in (1, 2):
            for sweep_count in range(1, 10):
                seconds, cores = harness.time_call(run_teneva, tensor, sweep_count, rank_step)
                if compute_error(cores) <= rtol:
                    settings.append((seconds, sweep_count, rank_step))
                    break
        results = harness.time_interleaved(
            {
                "tenfold": partial(
                    tenfold.cross, lambda *x, f=function: f(x), [grid] * order, rtol=rtol
                ),
                "teneva": partial(run_teneva, tensor, *min(settings)[1:]),
            }
        )
        (seconds, fit), (peer_seconds, cores) = results.values()
        harness.print_row(
            name, rtol, compute_error(fit.model.cores), fit.n_evaluations, 1e3 * seconds,
            compute_error(cores), tensor.count, 1e3 * peer_seconds, f"{peer_seconds / seconds:.1f}",
        )  # fmt: skip


def approximate_grid():
    axis = np.arange(1, 1025) / 1024

    def function(x, y, z):
        return 1 / (x + 2 * y + 3 * z)

    options = {"rtol": 1e-12, "shared": (0, 1, 2)}
    seconds, fit = harness.time_function(
        tenfold.cross, function, [axis] * 3, format="tucker", **options
    )
    squares = np.zeros(2)
    for start in range(0, 1024, 4):
        block = function(*np.ix_(axis[start : start + 4], axis, axis))
        residual = block - fit.model[start : start + 4]
        squares += np.vdot(residual, residual), np.vdot(block, block)
    streamed = tenfold.tucker(tenfold.from_function(function, [axis] * 3), memory="1GB", **options)
    harness.print_header(
        "seconds", "% of points", "parameters / streamed", "full error", "estimate", "mean, ms"
    )
    harness.print_row(
        seconds, 100 * fit.n_evaluations / 1024**3, fit.model.n_params / streamed.model.n_params,
        float(np.sqrt(squares[0] / squares[1])), fit.validation_error,
        1e3 * harness.time_function(fit.model.mean, (0, 1))[0],
    )  # fmt: skip


if __name__ == "__main__":
    harness.run_benchmarks(compare_trains, approximate_grid)
