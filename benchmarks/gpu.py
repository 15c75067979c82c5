"""Fits on a CUDA GPU beside TensorLy on the same one, under PyTorch and under CuPy."""

from functools import partial

import cupy
import harness
import numpy as np
import tensorly as tl
import torch
from tensorly.decomposition import parafac, tensor_train, tucker

import tenfold
from tenfold import kg
from tenfold._linalg.mode_products import multiply_mode

LIBRARIES = {"pytorch": partial(torch.tensor, device="cuda"), "cupy": cupy.asarray}


def run_synchronized(function):
    result = function()
    cupy.cuda.runtime.deviceSynchronize()
    return result


def compare_fits(name, x, fit_function, peers, to_dense, scored_entries=...):
    """`fit_function` and `peers` take the data on the device; `to_dense` expands their result."""
    cells = []
    for library, to_device in LIBRARIES.items():
        tl.set_backend(library)
        data = to_device(x)
        calls = {
            n: partial(run_synchronized, partial(f, data))
            for n, f in enumerate([fit_function, *peers])
        }
        (seconds, fit), *others = harness.time_interleaved(calls, pause=0).values()

        def compute_error(result, data=data):
            return float(tl.norm((data - result)[scored_entries]) / tl.norm(data[scored_entries]))

        results = {n: (t, compute_error(to_dense(model))) for n, (t, model) in enumerate(others)}
        error, peer_error = compute_error(fit.model.to_dense()), min(e for _, e in results.values())
        peer_seconds, _ = results[harness.select_baseline(results, error)]
        cells += [
            1e3 * seconds,
            1e3 * peer_seconds,
            f"{peer_seconds / seconds:.1f}",
            f"{error / peer_error:.4f}",
        ]
    harness.print_row(name, *cells)


def print_header():
    columns = ("TensorLy's", "ratio", "error / its best")
    harness.print_header("input", "PyTorch, ms", *columns, "CuPy, ms", *columns)


def iter_dense_inputs():
    yield "small 20³", harness.make_noisy_tucker((20,) * 3, (6,) * 3, 0.2), (4,) * 3
    yield "kernel", harness.load_tensor("resnet18_layer2_1_conv1"), (32, 5, 32)
    yield "Indian Pines", harness.load_tensor("indian_pines").astype(np.float64), (40, 40, 10)
    yield "photograph", harness.load_photograph() / 255, (80, 80, 3)
    yield "noisy 300³", harness.make_noisy_tucker((300,) * 3, (20,) * 3, 0.1), (20,) * 3
    yield "smooth 256³", harness.make_grid_function(256), (8,) * 3
    yield "noisy 60⁴", harness.make_noisy_tucker((60,) * 4, (8,) * 4, 0.3), (8,) * 4
    large = harness.make_noisy_tucker((500,) * 3, (40,) * 3, 0.3).astype(np.float32)
    yield "float32 500³", large, (32,) * 3


def list_svd_variants(function, rank, **options):
    return [
        partial(function, rank=rank, svd=f"{svd}_svd", **options)
        for svd in ("truncated", "randomized")
    ]


def compare_tuckers():
    print_header()
    for name, x, rank in iter_dense_inputs():
        peers = list_svd_variants(tucker, rank, random_state=0)
        fit_function = partial(tenfold.tucker, rank=rank)
        compare_fits(f"Tucker, {name}", x, fit_function, peers, tl.tucker_to_tensor)


def compare_trains():
    print_header()
    for name, x, rank in iter_dense_inputs():
        bonds = [1, *rank[1:], 1]
        fit_function = partial(tenfold.tensor_train, rank=bonds)
        compare_fits(
            f"train, {name}",
            x,
            fit_function,
            list_svd_variants(tensor_train, bonds),
            tl.tt_to_tensor,
        )


def compare_rings():
    print_header()
    generator = np.random.default_rng(0)
    kernel = harness.load_tensor("resnet18_layer2_1_conv1").astype(np.float64)
    for name, x, bonds in (
        ("kernel", kernel, (10,) * 3),
        ("4⁸", generator.standard_normal((4,) * 8), (5,) * 8),
        ("300³", harness.make_noisy_tucker((300,) * 3, (30,) * 3, 0.1), (8,) * 3),
        ("90⁴", harness.make_noisy_tucker((90,) * 4, (20,) * 4, 0.1), (10,) * 4),
    ):
        fit_function = partial(tenfold.tensor_ring, rank=bonds, method="als", tol=0, max_iter=20)
        peer = partial(harness.fit_tensorly_ring, bonds=bonds, sweeps=20)
        compare_fits(f"20 ALS sweeps, {name}", x, fit_function, [peer], tl.tr_to_tensor)
    for name, x, bonds in (
        ("kernel", kernel, (10,) * 3),
        ("peppers", harness.load_image("peppers") / 255, (6, 10, 5)),
    ):
        fit_function = partial(tenfold.tensor_ring, rank=bonds)
        peer = partial(harness.fit_tensorly_ring, bonds=bonds, sweeps=1000)
        compare_fits(
            f"default beside 1,000 sweeps, {name}", x, fit_function, [peer], tl.tr_to_tensor
        )


def compare_cp():
    print_header()
    for name, x, rank in (
        ("kernel", harness.load_tensor("resnet18_layer2_1_conv1").astype(np.float64), 64),
        ("Indian Pines", harness.load_tensor("indian_pines").astype(np.float64), 20),
        ("noisy 300³", harness.make_noisy_tucker((300,) * 3, (8,) * 3, 0.1), 20),
    ):
        peer = partial(parafac, rank=rank, n_iter_max=200, init="random", random_state=0)
        compare_fits(f"CP, {name}", x, partial(tenfold.cp, rank=rank), [peer], tl.cp_to_tensor)


def time_large_tucker():
    """A noisy 1024³ tensor of rank 32, beside one mode product of it."""
    harness.print_header("library", "dtype", "ms", "error", "mode products")
    for dtype in torch.float64, torch.float32:
        torch.manual_seed(0)
        draw = partial(torch.randn, device="cuda", dtype=dtype)
        x = tenfold.Tucker(draw(32, 32, 32), list(draw(3, 1024, 32))).to_dense()
        x += 0.1 * x.std() * draw(x.shape)
        for library, convert in ("pytorch", torch.asarray), ("cupy", cupy.from_dlpack):
            data, matrix = convert(x), convert(draw(32, 1024))
            calls = partial(tenfold.tucker, data, 32), partial(multiply_mode, data, matrix, 0)
            (seconds, fit), (product_seconds, _) = harness.time_interleaved(
                {n: partial(run_synchronized, call) for n, call in enumerate(calls)}, pause=0
            ).values()
            harness.print_row(library, dtype, 1e3 * seconds, fit.error, seconds / product_seconds)


def time_codec():
    harness.print_header("library", "encode, ms", "decode, ms", "bytes")
    x = harness.load_tensor("indian_pines").astype(np.float32)
    for library, to_device in {"numpy": np.asarray, **LIBRARIES}.items():
        data = to_device(x)
        seconds, stream = harness.time_function(tenfold.encode, data, atol=20)
        placement = {"pytorch": {"xp": torch, "device": "cuda"}, "cupy": {"xp": cupy}}
        decode = partial(tenfold.decode, stream, **placement.get(library, {}))
        decode_seconds, _ = harness.time_function(run_synchronized, decode)
        harness.print_row(library, 1e3 * seconds, 1e3 * decode_seconds, len(stream))


def compare_completion():
    print_header()
    x, rank = harness.load_tensor("indian_pines").astype(np.float64), (20, 20, 8)
    observed = np.random.default_rng(0).random(x.shape) < 0.1

    def peer(data):
        mask = tl.tensor(observed, **tl.context(data))
        start = mask * data + (1 - mask) * float(x[observed].mean())
        return tucker(start, rank, mask=mask, n_iter_max=200, svd="randomized_svd", random_state=0)

    fit_function = partial(tenfold.tucker, rank=rank, observed=observed)
    compare_fits(
        "Indian Pines, 10% observed",
        x,
        fit_function,
        [peer],
        tl.tucker_to_tensor,
        np.nonzero(~observed),
    )


def train_graphs():
    harness.print_header("graph", "library", "epochs", "seconds", "test MRR")
    for name in ("WN18RR", "FB15k-237"):
        graph = harness.load_graph(name)
        for xp in (torch, cupy):
            seconds, fit = harness.time_call(kg.train, graph, device="cuda", xp=xp)
            mrr = kg.evaluate(fit.model, graph)["mrr"]
            harness.print_row(name, xp.__name__, fit.iterations, seconds, f"{mrr:.3f}")


if __name__ == "__main__":
    harness.run_benchmarks(
        compare_tuckers,
        compare_trains,
        compare_rings,
        compare_cp,
        time_large_tucker,
        time_codec,
        compare_completion,
        train_graphs,
    )
