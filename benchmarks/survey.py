"""Fits on awkward inputs, beside the fastest peer and on PyTorch; and the command's start-up."""

import subprocess
import sys
from functools import partial

import harness
import numpy as np
import pyttb
import tensorly as tl
import torch
from tensorly.decomposition import tensor_train, tucker

import tenfold

# Each timing lasts about this long, by repeating the call.
SECONDS = 0.05


def iter_inputs():
    def make_input(shape, rank):
        return harness.make_noisy_tucker(
            shape, [min(rank + 2, size) for size in shape], 0.1, seed=7
        )

    yield "tiny 6×5×4", make_input((6, 5, 4), 2), 2
    yield "small 20³", make_input((20,) * 3, 4), 4
    yield "matrix 1500×1000", make_input((1500, 1000), 20), 20
    yield "tall 20000×12×10", make_input((20_000, 12, 10), 5), 5
    yield "flat 3×400×500", make_input((3, 400, 500), 3), 3
    yield "order 5, 14⁵", make_input((14,) * 5, 4), 4
    yield "order 8, 5⁸", make_input((5,) * 8, 2), 2
    yield "rank near size, 70³", make_input((70,) * 3, 60), 62
    yield "float32 130³", make_input((130,) * 3, 10).astype("float32"), 10
    yield "complex 90³", make_input((90,) * 3, 8) * np.exp(1j * np.arange(90)), 8
    yield "Fortran 130³", np.asfortranarray(make_input((130,) * 3, 10)), 10


def compare_with_peers(name, x, fitter, peers):
    """`peers` maps names to (a fit, how its result becomes dense)."""
    calls = {"tenfold": partial(fitter, x), "PyTorch": partial(fitter, torch.tensor(x))}
    calls |= {peer: fit for peer, (fit, _) in peers.items()}
    error = harness.compute_relative_error(x, fitter(x).model.to_dense())
    repeats = max(int(SECONDS / harness.time_call(fitter, x)[0]), 1)
    results = harness.time_interleaved(
        {n: partial(harness.call_repeatedly, call, repeats) for n, call in calls.items()}
    )
    errors = {
        n: harness.compute_relative_error(x, to_dense_array(results[n][1]))
        for n, (_, to_dense_array) in peers.items()
    }
    baseline = harness.select_baseline({n: (results[n][0], errors[n]) for n in peers}, error)
    own_seconds = results["tenfold"][0]
    ratios = (f"{results[n][0] / own_seconds:.1f}" for n in (baseline, "PyTorch"))
    harness.print_row(
        name, 1e3 * own_seconds / repeats, f"{error / min(errors.values()):.4f}", baseline, *ratios
    )


def print_columns():
    harness.print_header(
        "input", "ms", "error / best peer's", "fastest as accurate", "its time / ours",
        "PyTorch / NumPy",
    )  # fmt: skip


def compare_tuckers():
    print_columns()
    for name, x, rank in iter_inputs():
        ranks = [rank] * x.ndim
        peers = {
            f"TensorLy {svd}": (partial(tucker, x, ranks, svd=f"{svd}_svd"), tl.tucker_to_tensor)
            for svd in ("truncated", "randomized")
            if svd == "randomized" or x.size < 10**6
        }
        if x.dtype.kind != "c":
            pyttb_tensor = pyttb.tensor(x)
            peers["pyttb hosvd"] = (
                partial(pyttb.hosvd, pyttb_tensor, 0, verbosity=0, ranks=ranks),
                lambda model: model.full().data,
            )
            peers["pyttb tucker_als"] = (
                partial(pyttb.tucker_als, pyttb_tensor, ranks, printitn=0),
                lambda result: result[0].full().data,
            )
        if max(x.shape) > 5000:
            # pyttb would form a Gram matrix of the long mode.
            peers = {peer: peer_call for peer, peer_call in peers.items() if "pyttb" not in peer}
        compare_with_peers(name, x, partial(tenfold.tucker, rank=rank), peers)


def compare_trains():
    print_columns()
    for name, x, rank in iter_inputs():
        bonds = [*tenfold.tensor_train(x, rank).model.rank, 1]
        peers = {
            f"TensorLy {svd}": (partial(tensor_train, x, bonds, svd=f"{svd}_svd"), tl.tt_to_tensor)
            for svd in ("truncated", "randomized")
        }
        compare_with_peers(name, x, partial(tenfold.tensor_train, rank=rank), peers)


def time_start_up():
    lines = ["-c", "import numpy"], ["-m", "tenfold", "--help"]
    run = partial(subprocess.run, check=True, capture_output=True)
    numpy, own_seconds = harness.measure_seconds(
        *(partial(run, [sys.executable, *line]) for line in lines)
    )
    harness.print_header("import numpy, seconds", "tenfold --help", "ratio")
    harness.print_row(numpy, own_seconds, f"{own_seconds / numpy:.1f}")


if __name__ == "__main__":
    harness.run_benchmarks(compare_tuckers, compare_trains, time_start_up)
