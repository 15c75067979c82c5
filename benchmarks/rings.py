"""Rings and trains beside TensorLy and tntorch, and the tensor-chain slides' experiments."""

import statistics
from functools import partial

import harness
import numpy as np
import tensorly as tl
from tensorly.decomposition import tensor_train

import tenfold

MAX_SOLVED_ERROR = 1e-6
IMAGES = ("baboon", "peppers", "house")
KERNELS = {"64×9×64": "resnet18_layer1_0_conv1", "128×9×128": "resnet18_layer2_1_conv1"}


def measure_ring(x, ring):
    return harness.compute_relative_error(x, ring.to_dense()), f"{ring.sensitivity():.2g}"


def load_kernel(name):
    return harness.load_tensor(KERNELS[name]).astype(np.float64)


def measure_exact_recovery():
    harness.print_header("shape", "rank", "method", "solved", "mean seconds")
    cases = [((7,) * 3, 3, method, 100) for method in ("auto", "ssc", "ssm")]
    cases += [((7,) * 3, 3, "als", 25), ((4,) * 3, 2, "auto", 100)]
    cases += [((10,) * 3, 4, "auto", 20), ((7,) * 4, 3, "auto", 20)]
    for shape, rank, method, count in cases:
        solved_count, times = 0, []
        for seed in range(5000, 5000 + count):
            x = harness.make_gaussian_ring(shape, rank, seed)
            seconds, fit = harness.time_call(tenfold.tensor_ring, x, rank, method=method)
            solved_count += (
                harness.compute_relative_error(x, fit.model.to_dense()) < MAX_SOLVED_ERROR
            )
            times.append(seconds)
        harness.print_row(shape, rank, method, f"{solved_count} of {count}", statistics.mean(times))


def compare_real_data():
    harness.print_header(
        "input", "rank", "seconds", "error", "sensitivity",
        "TensorLy's seconds", "its error", "its sensitivity", "speed ratio",
    )  # fmt: skip
    cases = [("64×9×64", (6, 10, 5)), ("128×9×128", (10, 10, 10))]
    for name, bonds in [*cases, *((name, (6, 10, 5)) for name in IMAGES)]:
        x = load_kernel(name) if name in KERNELS else harness.load_image(name) / 255
        peer_seconds, cores = harness.time_call(harness.fit_tensorly_ring, x, bonds, 1000)
        peer_ring = tenfold.TensorRing.from_tensorly(cores)
        seconds, fit = harness.time_function(tenfold.tensor_ring, x, bonds)
        row = (
            name,
            bonds,
            seconds,
            *measure_ring(x, fit.model),
            peer_seconds,
            *measure_ring(x, peer_ring),
        )
        harness.print_row(*row, f"{peer_seconds / seconds:.0f}")
        if name == "64×9×64":
            corrected = tenfold.correct_sensitivity(x, peer_ring).model
            harness.print_row(
                "TensorLy's, corrected", bonds, "", *measure_ring(x, corrected), *[""] * 4
            )


def compare_sweeps():
    harness.print_header("input", "rank", "ms per sweep", "TensorLy's", "ratio")
    generator = np.random.default_rng(0)
    cases = {
        "128×9×128": (load_kernel("128×9×128"), (10,) * 3, 30),
        "100³": (generator.standard_normal((100,) * 3), (5,) * 3, 20),
        "4⁸": (generator.standard_normal((4,) * 8), (5,) * 8, 10),
    }
    for name, (x, bonds, count) in cases.items():
        seconds, peer_seconds = harness.measure_seconds(
            partial(tenfold.tensor_ring, x, bonds, method="als", tol=0, max_iter=count),
            partial(harness.fit_tensorly_ring, x, bonds, count),
        )
        harness.print_row(
            name,
            bonds[0],
            1e3 * seconds / count,
            1e3 * peer_seconds / count,
            f"{peer_seconds / seconds:.1f}",
        )


def compare_trains():
    import tntorch
    import torch

    harness.print_header(
        "input", "rank", "ms", "error", "TensorLy's ms", "tntorch's ms", "their error"
    )
    cases = {
        "Indian Pines": (harness.load_tensor("indian_pines").astype(np.float64), 20),
        "smooth 128³": (harness.make_grid_function(128), 8),
        "image as 4⁸×3": (harness.load_photograph()[:256, :256].reshape((4,) * 8 + (3,)) / 255, 12),
        "noise 8⁶": (np.random.default_rng(0).standard_normal((8,) * 6), 8),
    }
    for name, (x, rank) in cases.items():
        bonds = tenfold.tensor_train(x, rank).model.rank
        results = harness.time_interleaved(
            {
                "tenfold": partial(tenfold.tensor_train, x, rank),
                "TensorLy": partial(tensor_train, x, [*bonds, 1]),
                "tntorch": partial(tntorch.Tensor, torch.tensor(x), ranks_tt=rank),
            }
        )
        (seconds, fit), (tensorly_seconds, train), (tntorch_seconds, other) = results.values()
        peer_error = min(
            harness.compute_relative_error(x, d) for d in (tl.tt_to_tensor(train), other.torch())
        )
        error = harness.compute_relative_error(x, fit.model.to_dense())
        peer_times = 1e3 * tensorly_seconds, 1e3 * tntorch_seconds
        harness.print_row(name, rank, 1e3 * seconds, error, *peer_times, peer_error)


def measure_completion():
    harness.print_header(
        "input", "format", "rank", "seconds", "validation error", "error on missing"
    )
    generator, image = np.random.default_rng(0), harness.load_image("peppers") / 255
    truth = harness.make_gaussian_ring((20,) * 3, 2, seed=0)
    noisy = truth + 0.3 * truth.std() * generator.standard_normal(truth.shape)
    image_mask = generator.random(image.shape) < 0.3
    ring_mask = generator.random(truth.shape) < 0.25
    for name, x, expected, observed, fit_function, rank in (
        ("peppers, 30%", image, image, image_mask, tenfold.tensor_ring, (3, 8, 3)),
        ("peppers, 30%", image, image, image_mask, tenfold.tensor_train, (20, 3)),
        ("noisy ring of rank 2, 25%", noisy, truth, ring_mask, tenfold.tensor_ring, 2),
        ("noisy ring of rank 2, 25%", noisy, truth, ring_mask, tenfold.tensor_ring, 4),
    ):
        seconds, fit = harness.time_call(fit_function, x, rank, observed=observed)
        error = harness.compute_relative_error(expected[~observed], fit.model.to_dense()[~observed])
        harness.print_row(name, fit_function.__name__, rank, seconds, fit.validation_error, error)


def correct_slides_kernels():
    harness.print_header(
        "kernel", "rank", "ALS error", "sensitivity", "corrected error", "sensitivity"
    )
    for name in KERNELS:
        x = load_kernel(name)
        for bonds in ((6, 10, 5), (10, 10, 10), (9, 18, 12)):
            als_ring = tenfold.tensor_ring(x, bonds, method="als", max_iter=300).model
            corrected = tenfold.correct_sensitivity(x, als_ring, max_iter=100).model
            harness.print_row(name, bonds, *measure_ring(x, als_ring), *measure_ring(x, corrected))


def fit_slides_images():
    """Each method gets the default's bonds, with the largest raised until it meets the error."""
    harness.print_header("image", "method", "rank", "parameters", "error", "sensitivity")
    for name in IMAGES:
        x = harness.load_image(name) / 255
        default_ring = tenfold.tensor_ring(x, rtol=0.1).model
        harness.print_row(
            name,
            "default",
            default_ring.rank,
            default_ring.n_params,
            *measure_ring(x, default_ring),
        )
        for method in ("als", "ssc", "ssm"):
            bonds = list(default_ring.rank)
            while (fit := tenfold.tensor_ring(x, bonds, method=method, max_iter=400)).error > 0.1:
                bonds[int(np.argmax(bonds))] += 1
            harness.print_row(
                name, method, fit.model.rank, fit.model.n_params, *measure_ring(x, fit.model)
            )


if __name__ == "__main__":
    harness.run_benchmarks(
        measure_exact_recovery, compare_real_data, compare_sweeps, compare_trains,
        measure_completion, correct_slides_kernels, fit_slides_images,
    )  # fmt: skip
