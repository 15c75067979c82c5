"""Side-by-side timing, and the inputs that several benchmarks use."""

import os
import statistics
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np

ROUND_COUNT = 3
# A peer counts as equally accurate up to this multiple of the error.
ERROR_SLACK = 1.001


def get_data_path(name):
    """A file under TENFOLD_DATA; docs/benchmarks.md says where each comes from."""
    if "TENFOLD_DATA" not in os.environ:
        sys.exit("set TENFOLD_DATA to the directory of real inputs; see docs/benchmarks.md")
    return Path(os.environ["TENFOLD_DATA"], name)


def load_tensor(name):
    return np.load(get_data_path(f"tensors/{name}.npy"))


def load_image(name):
    from PIL import Image

    (path,) = get_data_path("images").glob(f"{name}.*")
    return np.asarray(Image.open(path).convert("RGB"))


def load_graph(name):
    from tenfold import kg

    return kg.read(get_data_path(f"graphs/{name}"))


def load_photograph():
    """The Hubble deep field, 872 × 1000 × 3, as shipped with scikit-image."""
    from skimage import data

    return data.hubble_deep_field()


def make_grid_function(n):
    axis = np.arange(1, n + 1) / n
    return 1 / (axis[:, None, None] + 2 * axis[:, None] + 3 * axis)


def make_noisy_tucker(shape, rank, noise, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal(rank)
    for size in shape:
        x = np.tensordot(x, rng.standard_normal((x.shape[0], size)), axes=(0, 0))
    return x + noise * x.std() * rng.standard_normal(shape)


def make_gaussian_ring(shape, rank, seed):
    import tenfold

    rng = np.random.default_rng(seed)
    return tenfold.TensorRing([rng.standard_normal((rank, n, rank)) for n in shape]).to_dense()


def fit_tensorly_ring(x, bonds, sweeps):
    from tensorly.decomposition import tensor_ring_als

    rank = [*bonds, bonds[0]]
    return tensor_ring_als(x, rank, "normal_eq", n_iter_max=sweeps, tol=0, random_state=0)


def compute_relative_error(x, dense):
    x = np.asarray(x, dtype=np.result_type(x.dtype, np.float64))
    return float(np.linalg.norm(x - np.asarray(dense)) / np.linalg.norm(x))


def time_call(function, *arguments, **options):
    started = time.perf_counter()
    result = function(*arguments, **options)
    return time.perf_counter() - started, result


def time_interleaved(implementations, pause=0.12):
    """Median seconds and result of each function, taking turns after a warm-up."""
    results = {name: function() for name, function in implementations.items()}
    times = {name: [] for name in implementations}
    for _ in range(ROUND_COUNT):
        for name, function in implementations.items():
            # NumPy, SciPy and PyTorch each have a thread pool that spins on after a call.
            time.sleep(pause)
            times[name].append(time_call(function)[0])
    return {name: (statistics.median(times[name]), results[name]) for name in implementations}


def select_baseline(peers, error):
    """The fastest peer as accurate as ours, or as the best peer; each has (seconds, error)."""
    max_error = ERROR_SLACK * max(error, min(e for _, e in peers.values()))
    return min(
        (name for name, (_, e) in peers.items() if e <= max_error), key=lambda n: peers[n][0]
    )


def call_repeatedly(function, times):
    return [function() for _ in range(times)][-1]


def measure_seconds(*functions):
    return [median for median, _ in time_interleaved(dict(enumerate(functions))).values()]


def time_function(function, *arguments, **options):
    return time_interleaved({"": partial(function, *arguments, **options)})[""]


def print_row(*cells):
    text = (f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in cells)
    print("| " + " | ".join(text) + " |", flush=True)


def print_header(*cells):
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))


def select_cases(cases):
    """The cases whose names contain one of the command's arguments, or all of them."""
    patterns = sys.argv[1:]
    return {
        name: case
        for name, case in cases.items()
        if not patterns or any(w in name for w in patterns)
    }


def run_benchmarks(*benchmarks):
    for name, benchmark in select_cases(
        {benchmark.__name__: benchmark for benchmark in benchmarks}
    ).items():
        print(f"\n## {name}")
        benchmark()


def get_figure_path(name):
    return Path(__file__).parents[1] / "docs" / "pictures" / f"{name}.png"
