"""Fits to a tolerance, on data that is not of low rank, and fits at ten times the usual size."""

from functools import partial

import harness
import numpy as np
import pyttb
import tensorly as tl
import torch
from sizing import count_hosvd_params, count_tt_svd_params
from tensorly.decomposition import tensor_train, tucker

import tenfold


def iter_inputs():
    yield "Indian Pines", harness.load_tensor("indian_pines"), (0.05, 0.01)
    yield "carphone", harness.load_tensor("carphone"), (0.1, 0.01)
    yield "vorticity", harness.load_tensor("vorticity"), (0.1, 1e-5)
    yield "baboon", harness.load_image("baboon"), (0.1, 0.01)
    yield "white noise 80³", np.random.default_rng(0).standard_normal((80,) * 3), (1e-5,)


def list_tucker_peers(x, rtol, model):
    """Each peer's call, and how its result becomes dense; and the size of pyttb's model."""
    call = partial(pyttb.hosvd, pyttb.tensor(x), rtol, verbosity=0)
    return {"pyttb": (call, lambda result: result.full().data)}, count_hosvd_params(x, rtol)


def list_train_peers(x, rtol, model):
    """TensorLy takes no tolerance, so it is given the ranks that tenfold had to find."""
    peers = {
        svd: (partial(tensor_train, x, [*model.rank, 1], svd=svd), tl.tt_to_tensor)
        for svd in ("truncated_svd", "randomized_svd")
    }
    return peers, count_tt_svd_params(x, rtol)


def compare_tolerances(fit, list_peers):
    harness.print_header("input", "rtol", "ms", "ratio", "parameters / peer's", "PyTorch / NumPy")
    for name, x, rtols in iter_inputs():
        x = x.astype(np.float64)
        for rtol in rtols:
            model = fit(x, rtol=rtol).model
            assert harness.compute_relative_error(x, model.to_dense()) <= rtol
            peers, peer_size = list_peers(x, rtol, model)
            calls = {"numpy": partial(fit, x, rtol=rtol)}
            calls["torch"] = partial(fit, torch.tensor(x), rtol=rtol)
            results = harness.time_interleaved(calls | {n: call for n, (call, _) in peers.items()})
            outcomes = {
                n: (results[n][0], harness.compute_relative_error(x, to_dense(results[n][1])))
                for n, (_, to_dense) in peers.items()
            }
            seconds, baseline = results["numpy"][0], harness.select_baseline(outcomes, rtol)
            harness.print_row(
                name, rtol, 1e3 * seconds, f"{outcomes[baseline][0] / seconds:.1f}",
                f"{model.n_params / peer_size:.2f}", f"{results['torch'][0] / seconds:.1f}",
            )  # fmt: skip


def compare_tucker_tolerances():
    compare_tolerances(tenfold.tucker, list_tucker_peers)


def compare_train_tolerances():
    compare_tolerances(tenfold.tensor_train, list_train_peers)


def compare_large_fits():
    """640³ in float32, beside one run of TensorLy with its randomised SVD."""
    rng, size, rank = np.random.default_rng(0), 640, 20
    factors = list(rng.standard_normal((3, size, rank), np.float32))
    x = tenfold.CP(None, factors).to_dense()
    for block in x:
        block += rng.standard_normal(block.shape, np.float32)
    harness.print_header("fit", "seconds", "error", "TensorLy's seconds", "its error", "ratio")
    for fit, peer, peer_rank, to_dense in (
        (tenfold.tucker, tucker, [rank] * 3, tl.tucker_to_tensor),
        (tenfold.tensor_train, tensor_train, [1, rank, rank, 1], tl.tt_to_tensor),
    ):
        seconds, result = harness.time_call(fit, x, rank)
        peer_seconds, model = harness.time_call(peer, x, peer_rank, svd="randomized_svd")
        error, peer_error = (
            compute_error_by_slices(x, dense)
            for dense in (result.model.to_dense(), to_dense(model))
        )
        harness.print_row(
            fit.__name__, seconds, error, peer_seconds, peer_error, f"{peer_seconds / seconds:.1f}"
        )
    for fit, fit_rank in (tenfold.cp, rank), (tenfold.tensor_ring, 5):
        seconds, result = harness.time_call(fit, x, fit_rank)
        error = compute_error_by_slices(x, result.model.to_dense())
        harness.print_row(fit.__name__, seconds, error, "", "", "")


def compute_error_by_slices(x, dense):
    squared_error = sum(float(np.sum((a - b) ** 2)) for a, b in zip(x, dense, strict=True))
    return (squared_error / sum(float(np.sum(a**2)) for a in x)) ** 0.5


if __name__ == "__main__":
    harness.run_benchmarks(compare_tucker_tolerances, compare_train_tolerances, compare_large_fits)
