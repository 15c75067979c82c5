"""Sizes at a given error, errors at a given size, files in bytes, and reading a huge model."""

import contextlib
import io
import json
import statistics
import tempfile
import tracemalloc
from pathlib import Path

import harness
import numpy as np
import pyttb
import tensorly as tl
from tensorly.decomposition import tensor_train, tucker

import tenfold
from tenfold._cli import main

IMAGES = ("baboon", "peppers", "house")


def count_tt_svd_params(x, rtol):
    """The size of the textbook TT-SVD, which splits the error evenly over its cuts."""
    max_squared_error, count, rest, left = (rtol * np.linalg.norm(x)) ** 2 / (x.ndim - 1), 0, x, 1
    for size in x.shape[:-1]:
        _, values, right = np.linalg.svd(rest.reshape(left * size, -1), full_matrices=False)
        rank = max(1, int((np.cumsum(values[::-1] ** 2) > max_squared_error).sum()))
        count, rest, left = count + left * size * rank, values[:rank, None] * right[:rank], rank
    return count + rest.size


def count_hosvd_params(x, rtol):
    model = pyttb.hosvd(pyttb.tensor(x), rtol, verbosity=0)
    if harness.compute_relative_error(x, model.full().data) > rtol:
        return np.inf
    return model.core.data.size + sum(factor.size for factor in model.factor_matrices)


def compare_sizes():
    harness.print_header(
        "input", "rtol", "format", "parameters", "seconds", "pyttb hosvd", "TT-SVD", "size ratio"
    )
    cases = [(name, harness.load_image(name), rtol) for name in IMAGES for rtol in (0.1, 0.05)]
    cases += [
        ("64×9×64 kernel", harness.load_tensor("resnet18_layer1_0_conv1"), 0.4),
        ("128×9×128 kernel", harness.load_tensor("resnet18_layer2_1_conv1"), 0.6),
        *(("Indian Pines", harness.load_tensor("indian_pines"), rtol) for rtol in (0.05, 0.03)),
        *(("smooth 128³", harness.make_grid_function(128), rtol) for rtol in (1e-4, 1e-10)),
    ]
    size_ratios = []
    for name, x, rtol in cases:
        x = x.astype(np.float64)
        seconds, fit = harness.time_call(tenfold.compress, x, rtol=rtol)
        assert harness.compute_relative_error(x, fit.model.to_dense()) <= rtol
        peers = count_hosvd_params(x, rtol), count_tt_svd_params(x, rtol)
        size_ratios.append(fit.model.n_params / min(peers))
        best_name = next(c.name for c in fit.candidates if c.model is fit.model)
        harness.print_row(
            name, rtol, best_name, fit.model.n_params, seconds, *peers, f"{size_ratios[-1]:.2f}"
        )
    print(f"\ngeometric mean size ratio: {statistics.geometric_mean(size_ratios):.2f}")


def compare_budgets():
    harness.print_header(
        "input", "format", "TensorLy's rank", "parameters", "its error", "our error"
    )
    pines = harness.load_tensor("indian_pines").astype(np.float64)
    for name, x, rank, bonds in (
        ("peppers", harness.load_image("peppers") / 255, (20, 20, 3), (1, 20, 3, 1)),
        ("Indian Pines", pines, (30, 30, 10), (1, 20, 10, 1)),
    ):
        core, factors = model = tucker(x, rank)
        train = tensor_train(x, list(bonds))
        for fitter, peer_rank, arrays, dense in (
            (tenfold.tucker, rank, [core, *factors], tl.tucker_to_tensor(model)),
            (tenfold.tensor_train, bonds, train, tl.tt_to_tensor(train)),
        ):
            size = sum(array.size for array in arrays)
            our_model = fitter(x, max_params=size).model
            assert our_model.n_params <= size
            errors = [harness.compute_relative_error(x, y) for y in (dense, our_model.to_dense())]
            harness.print_row(name, fitter.__name__, peer_rank, size, *errors)


def measure_files():
    harness.print_header("input", "format", "stored error", "file bytes", "raw bytes", "seconds")
    paths = [next(harness.get_data_path("images").glob(f"{name}.*")) for name in IMAGES]
    for path in [*paths, harness.get_data_path("tensors/indian_pines.npy")]:
        with tempfile.TemporaryDirectory() as directory:
            output = str(Path(directory, "model.npz"))
            with contextlib.redirect_stdout(io.StringIO()) as stdout:
                command = ["compress", str(path), "--rtol", "0.05", "-o", output, "--json"]
                seconds, _ = harness.time_call(main, command)
        report = json.loads(stdout.getvalue())
        keys = "format", "error", "file_bytes", "raw_bytes"
        harness.print_row(path.stem, *(report[key] for key in keys), seconds)


def measure_reading():
    harness.print_header("model of 1024³", "part", "ms", "peak MB")
    rng = np.random.default_rng(0)
    models = {
        "Tucker, rank 20": tenfold.Tucker(
            rng.standard_normal((20,) * 3), list(rng.standard_normal((3, 1024, 20)))
        ),
        "ring, rank 8": tenfold.TensorRing(list(rng.standard_normal((3, 8, 1024, 8)))),
    }
    indices = rng.integers(1024, size=(100_000, 3))
    parts = {
        "one fibre": lambda model: model[3, :, 5],
        "one slice": lambda model: model[:, 7],
        "100,000 entries": lambda model: model.entries(indices),
    }
    for name, model in models.items():
        for part, read in parts.items():
            seconds, _ = harness.time_function(read, model)
            tracemalloc.start()
            read(model)
            harness.print_row(
                name, part, 1e3 * seconds, f"{tracemalloc.get_traced_memory()[1] / 1e6:.2f}"
            )
            tracemalloc.stop()


if __name__ == "__main__":
    harness.run_benchmarks(compare_sizes, compare_budgets, measure_files, measure_reading)
