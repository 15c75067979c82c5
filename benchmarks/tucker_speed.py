"""The default `tucker` beside TensorLy and pyttb."""

import statistics
import tracemalloc

import harness
import numpy as np
import pyttb
import tensorly as tl
from tensorly.datasets import load_covid19_serology
from tensorly.decomposition import tucker as tensorly_tucker

import tenfold
from tenfold._linalg.mode_products import multiply_mode


def make_power_law_tensor(shape, seed):
    """Full rank, with singular values that fall as a power law in every mode."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal(shape)
    for size in shape:
        mixing = (
            np.linalg.qr(rng.standard_normal((size, size)))[0] / np.arange(1, size + 1)[:, None]
        )
        x = np.tensordot(x, mixing, axes=(0, 0))
    return x


CASES = {
    "Indian Pines": (lambda: harness.load_tensor("indian_pines"), (40, 40, 10)),
    "noisy 300³": (lambda: harness.make_noisy_tucker((300,) * 3, (20,) * 3, 0.1), (20,) * 3),
    "smooth 256³, rank 8": (lambda: harness.make_grid_function(256), (8,) * 3),
    "smooth 256³, rank 16": (lambda: harness.make_grid_function(256), (16,) * 3),
    "noisy 60⁴": (lambda: harness.make_noisy_tucker((60,) * 4, (8,) * 4, 0.3), (8,) * 4),
    "photograph": (harness.load_photograph, (80, 80, 3)),
    "power law 200³": (lambda: make_power_law_tensor((200,) * 3, 1), (25,) * 3),
    "tall 3000×60×50": (
        lambda: harness.make_noisy_tucker((3000, 60, 50), (15,) * 3, 0.5),
        (10,) * 3,
    ),
    "order 6, 12⁶": (lambda: harness.make_noisy_tucker((12,) * 6, (4,) * 6, 0.1), (4,) * 6),
    "half rank 100³": (lambda: harness.make_noisy_tucker((100,) * 3, (50,) * 3, 0.1), (50,) * 3),
    "COVID serology": (lambda: load_covid19_serology().tensor, (5, 3, 4)),
    "kernel": (lambda: harness.load_tensor("resnet18_layer2_1_conv1"), (32, 5, 32)),
    "small 20³": (lambda: harness.make_noisy_tucker((20,) * 3, (6,) * 3, 0.2), (4,) * 3),
}


def compare_with_peers(x, rank):
    pyttb_tensor = pyttb.tensor(x)
    implementations = {
        "tenfold": lambda: tenfold.tucker(x, rank).model,
        "TensorLy randomized": lambda: tensorly_tucker(
            x, rank, svd="randomized_svd", random_state=0
        ),
        "pyttb hosvd": lambda: pyttb.hosvd(pyttb_tensor, 0, verbosity=0, ranks=list(rank)),
        "pyttb tucker_als": lambda: pyttb.tucker_als(pyttb_tensor, list(rank), printitn=0)[0],
    }
    # On larger inputs TensorLy's exact SVD is the slowest of the peers, by minutes.
    if x.size < 10**6:
        implementations["TensorLy"] = lambda: tensorly_tucker(x, rank, random_state=0)
    results = harness.time_interleaved(implementations)
    return {
        name: (seconds, harness.compute_relative_error(x, to_dense_array(model)))
        for name, (seconds, model) in results.items()
    }


def to_dense_array(model):
    if isinstance(model, tenfold.Tucker):
        return model.to_dense()
    return model.full().data if isinstance(model, pyttb.ttensor) else tl.tucker_to_tensor(model)


def measure_extra_memory(x, rank):
    tracemalloc.start()
    tenfold.tucker(x, rank)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / x.nbytes


def time_mode_product(x, rank):
    """The product along the mode that shrinks most, which any fit must make once."""
    mode = int(np.argmin(np.divide(rank, x.shape)))
    return harness.time_function(multiply_mode, x, np.ones((rank[mode], x.shape[mode])), mode)[0]


def main():
    harness.print_header(
        "input", "rank", "ms", "error", "best peer's error", "fastest peer as accurate", "its ms",
        "ratio", "mode products", "memory / input",
    )  # fmt: skip
    ratios = []
    for name, (build, rank) in harness.select_cases(CASES).items():
        x = build().astype(np.float64)
        peers = compare_with_peers(x, rank)
        seconds, error = peers.pop("tenfold")
        best = min(peer_error for _, peer_error in peers.values())
        baseline = harness.select_baseline(peers, error)
        ratios.append(peers[baseline][0] / seconds)
        harness.print_row(
            name, rank, 1e3 * seconds, f"{error:.5g}", f"{best:.5g}", baseline,
            1e3 * peers[baseline][0],
            f"{ratios[-1]:.1f}", f"{seconds / time_mode_product(x, rank):.1f}",
            f"{measure_extra_memory(x, rank):.2f}",
        )  # fmt: skip
    print(f"\ngeometric mean ratio: {statistics.geometric_mean(ratios):.1f}")


if __name__ == "__main__":
    main()
