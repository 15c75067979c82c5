"""CP, non-negative and sparse fits against TensorLy and pyttb.

Arguments select benchmarks by name: "quick" takes under two minutes, and "slow" about ten.
Each library stops by its own rule, the peers after at most 200 sweeps.
"""

import statistics
import warnings
from collections import Counter
from functools import partial

import numpy as np
import pyttb
import tensorly
from harness import (
    compute_relative_error,
    load_image,
    load_tensor,
    make_grid_function,
    print_header,
    print_row,
    run_benchmarks,
    select_baseline,
    time_interleaved,
)
from scipy.sparse import coo_array
from tensorly import decomposition
from tensorly.datasets import load_covid19_serology

import tenfold

MAX_PEER_SWEEP_COUNT = 200
TRIAL_COUNT = 100


def add_noise(x, level, rng):
    return x + level * np.sqrt(np.mean(x**2)) * rng.standard_normal(x.shape)


def create_collinear_tensor(shape, rank, cosine, noise=0.0, seed=0):
    """Each pair of columns in each factor is at the given cosine."""
    rng = np.random.default_rng(seed)
    mixing = np.linalg.cholesky(cosine + (1 - cosine) * np.eye(rank)).T
    factors = [np.linalg.qr(rng.standard_normal((size, rank)))[0] @ mixing for size in shape]
    return add_noise(tenfold.CP(None, factors).to_dense(), noise, rng)


def create_nonnegative_tensor(shape, rank, seed=0):
    """A CP tensor for an integer `rank` and a Tucker tensor for a tuple, with 5% noise."""
    rng = np.random.default_rng(seed)
    factors = [rng.random((n, r)) ** 2 for n, r in np.broadcast(shape, rank)]
    model = (
        tenfold.Tucker(rng.random(rank) ** 2, factors)
        if np.ndim(rank)
        else tenfold.CP(None, factors)
    )
    return add_noise(model.to_dense(), 0.05, rng)


def fit_tensorly(x, rank, sweep_count=MAX_PEER_SWEEP_COUNT, **options):
    result = decomposition.parafac(x, rank, sweep_count, random_state=0, **options)
    return tenfold.CP.from_tensorly(result)


def fit_pyttb(x, rank, sweep_count=MAX_PEER_SWEEP_COUNT, **options):
    rng = np.random.default_rng(0)
    start = pyttb.ktensor([rng.random((size, rank)) for size in x.shape])
    model = pyttb.cp_als(x, rank, maxiters=sweep_count, init=start, printitn=0, **options)[0]
    return tenfold.CP(model.weights, model.factor_matrices)


def create_cp_peers(x, rank):
    return {
        "TensorLy": partial(fit_tensorly, x, rank),
        "TensorLy, line search": partial(fit_tensorly, x, rank, linesearch=True),
        "pyttb": partial(fit_pyttb, pyttb.tensor(x.astype(float)), rank),
    }


def create_nonnegative_peers(x, rank):
    if np.ndim(rank):
        fit, model_type = decomposition.non_negative_tucker_hals, tenfold.Tucker
    else:
        fit, model_type = decomposition.non_negative_parafac_hals, tenfold.CP
    return {"TensorLy HALS": lambda: model_type.from_tensorly(fit(x, rank, random_state=0))}


def compare_fits(cases, fit, create_peers, compute_error=None):
    """Print one row per case: the fastest peer that is as accurate as we are, or the best peer."""
    print_header(
        "input", "rank", "seconds", "error", "peer", "seconds", "least peer error", "speedup"
    )
    compute_error = compute_error or (lambda x, model: compute_relative_error(x, model.to_dense()))
    speedups = []
    for name, create_input, rank in cases:
        x = create_input()
        results = time_interleaved({"tenfold": partial(fit, x, rank)} | create_peers(x, rank))
        peers = {key: (time, compute_error(x, model)) for key, (time, model) in results.items()}
        seconds, error = peers.pop("tenfold")
        peer, min_error = select_baseline(peers, error), min(error for _, error in peers.values())
        speedups.append(peers[peer][0] / seconds)
        errors = f"{error:.5g}", f"{min_error:.5g}"
        print_row(
            name, rank, seconds, errors[0], peer, peers[peer][0], errors[1], f"{speedups[-1]:.1f}"
        )
    print(f"\nGeometric mean: {statistics.geometric_mean(speedups):.1f}")


def fit_cp(x, rank):
    return tenfold.cp(x, rank).model


def fit_nonnegative(x, rank):
    return (tenfold.tucker if np.ndim(rank) else tenfold.cp)(x, rank, nonnegative=True).model


def create_loader(name):
    return lambda: np.nan_to_num(load_tensor(name)).astype(float)


QUICK_DENSE_CASES = [
    ("40⁴, cosine 0.5, 10% noise", partial(create_collinear_tensor, (40,) * 4, 8, 0.5, 0.1), 8),
    ("64×9×64 kernel", partial(load_tensor, "resnet18_layer1_0_conv1"), 64),
    ("COVID serology", lambda: np.asarray(load_covid19_serology().tensor), 4),
    ("128×128×3 image", lambda: load_image("peppers").astype(float), 20),
    ("kinetic, missing entries as 0", create_loader("kinetic"), 4),
    ("1 / (x + 2y + 3z), 60³", partial(make_grid_function, 60), 5),
]
SLOW_DENSE_CASES = [
    ("Indian Pines", create_loader("indian_pines"), 20),
    ("150³, cosine 0.9, 5% noise", partial(create_collinear_tensor, (150,) * 3, 10, 0.9, 0.05), 10),
    ("video", create_loader("carphone"), 15),
    ("turbulence", partial(load_tensor, "vorticity"), 30),
]
QUICK_NONNEGATIVE_CASES = [
    ("planted 80³, 5% noise", partial(create_nonnegative_tensor, (80,) * 3, 6), 6),
    ("kinetic, missing entries as 0", create_loader("kinetic"), 4),
    ("planted 60³, 5% noise", partial(create_nonnegative_tensor, (60,) * 3, (5, 5, 5)), (5, 5, 5)),
]
SLOW_NONNEGATIVE_CASES = [
    ("Indian Pines", create_loader("indian_pines"), 10),
    ("video", create_loader("carphone"), 15),
    ("Indian Pines", create_loader("indian_pines"), (10, 10, 5)),
    ("kinetic, missing entries as 0", create_loader("kinetic"), (4, 3, 3, 3)),
]


def run_quick_dense():
    compare_fits(QUICK_DENSE_CASES, fit_cp, create_cp_peers)


def run_quick_equal_error():
    """The smooth function, with tenfold stopped at the least error that a peer reaches."""
    name, create_input, rank = QUICK_DENSE_CASES[-1]
    x = create_input()
    peers = create_cp_peers(x, rank).values()
    error = min(compute_relative_error(x, fit_peer().to_dense()) for fit_peer in peers)

    def fit_until_equal(x, rank):
        return tenfold.cp(x, rank, callback=lambda fit: fit.error <= error).model

    compare_fits([(name, create_input, rank)], fit_until_equal, create_cp_peers)


def run_slow_dense():
    compare_fits(SLOW_DENSE_CASES, fit_cp, create_cp_peers)


def run_quick_nonnegative():
    compare_fits(QUICK_NONNEGATIVE_CASES, fit_nonnegative, create_nonnegative_peers)


def run_slow_nonnegative():
    compare_fits(SLOW_NONNEGATIVE_CASES, fit_nonnegative, create_nonnegative_peers)


def create_count_tensor(shape, rank, draw_count, concentration):
    """Counts of events drawn from a mixture of `rank` product distributions."""
    rng = np.random.default_rng(0)
    sizes = rng.multinomial(draw_count, rng.dirichlet(np.full(rank, 10.0)))
    coords = tuple(
        np.concatenate(
            [rng.choice(n, size, p=rng.dirichlet(np.full(n, concentration))) for size in sizes]
        )
        for n in shape
    )
    x = coo_array((np.ones(draw_count), coords), shape=shape)
    x.sum_duplicates()
    return x


def compute_sparse_error(x, model):
    inner_product = x.data @ model.entries(np.stack(x.coords, axis=1))
    return float(np.sqrt(1 + (model.norm() ** 2 - 2 * inner_product) / (x.data @ x.data)))


def create_sparse_peers(x, rank):
    print(f"<!-- {x.nnz:,} non-zeros -->")
    peer_tensor = pyttb.sptensor(np.stack(x.coords, axis=1), x.data[:, None], x.shape)
    return {"pyttb": partial(fit_pyttb, peer_tensor, rank)}


SPARSE_CASES = [
    ("counts, 2000³", partial(create_count_tensor, (2000,) * 3, 10, 3_000_000, 0.012), 10),
    (
        "counts, 20000×5000×300",
        partial(create_count_tensor, (20000, 5000, 300), 20, 1_100_000, 0.02),
        10,
    ),
]


def run_slow_sparse():
    compare_fits(SPARSE_CASES, fit_cp, create_sparse_peers, compute_sparse_error)


def run_slow_collinear():
    """Exact tensors with columns at cosine 0.95. The peers get 1,000 sweeps and tol=1e-12."""
    print_header("library", f"20³ at rank 5, solved to 1e-6, of {TRIAL_COUNT}")
    counts, rank = Counter(), 5
    for seed in range(TRIAL_COUNT):
        x = create_collinear_tensor((20, 20, 20), rank, 0.95, seed=seed)
        models = {
            "tenfold": fit_cp(x, rank),
            "TensorLy": fit_tensorly(x, rank, 1000, tol=1e-12),
            "TensorLy, line search": fit_tensorly(x, rank, 1000, tol=1e-12, linesearch=True),
            "pyttb": fit_pyttb(pyttb.tensor(x), rank, 1000, stoptol=1e-12),
        }
        for name, model in models.items():
            counts[name] += compute_relative_error(x, model.to_dense()) < 1e-6
    for name, count in counts.items():
        print_row(name, count)


def run_quick_degenerate():
    """Rank-2 fits of tensors that have no best approximation of rank 2."""
    rng = np.random.default_rng(0)
    pairs = [np.linalg.qr(rng.standard_normal((10, 2)))[0] for _ in range(3)]
    limit = tenfold.CP(None, [u[:, k] for u, k in zip(pairs, np.eye(3, dtype=int), strict=True)])
    rotations = np.array([[[1, 0], [0, 1]], [[0, -1], [1, 0]]]) + 0.1 * rng.standard_normal(
        (2, 2, 2)
    )
    cases = {
        "rank 3, border rank 2": limit.to_dense(),
        "the same, 5% noise": add_noise(limit.to_dense(), 0.05, rng),
        "2×2×2 of rank 3": rotations,
    }
    print_header("input", "solver", "error", "largest weight / ‖x‖")
    for name, x in cases.items():
        models = {
            "tenfold": fit_cp(x, 2),
            "tenfold, 5,000 sweeps": tenfold.cp(x, 2, tol=0, max_iter=5000).model,
            "ALS, 1,000 sweeps": fit_tensorly(x, 2, 1000, tol=0, init="random"),
            "ALS, 10,000 sweeps": fit_tensorly(x, 2, 10_000, tol=0, init="random"),
        }
        for solver, model in models.items():
            weight = abs(float(model.normalize().weights[0])) / np.linalg.norm(x)
            print_row(name, solver, compute_relative_error(x, model.to_dense()), weight)


def run_slow_rank_selection():
    """Planted non-negative components with 5% noise and 20% of the entries missing."""
    print_header("planted rank", "selected ranks")
    for rank in range(2, 7):
        selected = []
        for seed in range(2):
            x = create_nonnegative_tensor((30, 25, 20), rank, seed)
            x[np.random.default_rng(seed + 100).random(x.shape) < 0.2] = np.nan
            selected.append(tenfold.select_rank(x, max_rank=8, nonnegative=True).rank)
        print_row(rank, ", ".join(map(str, selected)))


if __name__ == "__main__":
    warnings.filterwarnings("ignore", module=f"{tensorly.__name__}.*")
    run_benchmarks(
        run_quick_dense,
        run_quick_equal_error,
        run_slow_dense,
        run_quick_nonnegative,
        run_slow_nonnegative,
        run_slow_sparse,
        run_slow_collinear,
        run_quick_degenerate,
        run_slow_rank_selection,
    )
