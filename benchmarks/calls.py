"""Each model method, file call and command beside its fastest peer, or a floor in plain NumPy.

`python benchmarks/calls.py [PATTERN...]` runs the groups whose names contain a pattern, such as
"train", "torch", "small" or "files". A floor does the least work that the job allows.
Times are processor times on one thread, because the libraries' thread pools delay each other by
more than most of these calls take.
"""

import itertools
import math
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from functools import partial, reduce
from pathlib import Path

import numpy as np
import pyttb
import teneva
import tensorly as tl
import tntorch
import torch
from harness import (
    ROUND_COUNT,
    call_repeatedly,
    make_noisy_tucker,
    print_header,
    print_row,
    select_cases,
)
from threadpoolctl import threadpool_limits

import tenfold

# Shape, rank and number of entries to read. "10x" has ten times the entries of "large" or, for a
# train, ten times its parameters.
SIZES = {
    "tucker": {
        "small": ((13, 17, 11), 4, 100),
        "large": ((170, 190, 130), 23, 50_000),
        "10x": ((370, 410, 280), 37, 500_000),
    },
    "cp": {
        "small": ((13, 17, 11), 4, 100),
        "large": ((170, 190, 130), 29, 50_000),
        "10x": ((370, 410, 280), 61, 500_000),
    },
    "train": {
        "small": ((5, 7, 6, 4), 3, 100),
        "large": ((19, 23, 17, 21, 25), 21, 20_000),
        "10x": ((47,) * 9, 29, 200_000),
    },
    "ring": {"small": ((13, 17, 11), 3, 100), "large": ((170, 190, 130), 7, 50_000)},
}
# Above this many entries, the jobs that need the full tensor are left out.
MAX_DENSE_ENTRIES = 5e7
# A fast call is repeated until one measurement takes this long.
MIN_SECONDS = 0.004


def create_model(kind, shape, rank, seed):
    draw = np.random.default_rng(seed).standard_normal
    if kind in ("tucker", "cp"):
        factors = [draw((size, rank)) for size in shape]
        if kind == "cp":
            return tenfold.CP(draw(rank), factors)
        return tenfold.Tucker(draw((rank,) * len(shape)), factors)
    closing_bond = rank if kind == "ring" else 1
    bonds = itertools.pairwise([closing_bond, *[rank] * (len(shape) - 1), closing_bond])
    return tenfold.TensorRing([draw((a, n, b)) for n, (a, b) in zip(shape, bonds, strict=True)])


def list_own_calls(a, b, x, indices, matrix):
    doubled = a + a
    return {
        "to_dense": a.to_dense,
        "slice": lambda: a[3, 1:],
        "entries": lambda: a.entries(indices),
        "norm": a.norm,
        "inner": lambda: a.inner(b),
        "inner dense": lambda: a.inner(x),
        "sum": a.sum,
        "multiply_mode": lambda: a.multiply_mode(matrix, 1),
        "add": lambda: a + b,
        "multiply": lambda: a * b,
        "round": lambda: doubled.round(rtol=1e-6),
    }


def list_tensorly_calls(kind, a, b, x, indices, matrix):
    model = a.to_tensorly()
    if kind == "tucker":
        return {
            "to_dense": lambda: tl.tucker_to_tensor(model),
            "multiply_mode": lambda: tl.tucker_mode_dot(model, matrix, 1, copy=True),
        }
    if kind == "cp":
        model = tl.cp_tensor.CPTensor(model)
        return {
            "to_dense": model.to_tensor,
            "norm": model.norm,
            "multiply_mode": lambda: model.mode_dot(matrix, 1, copy=True),
        }
    return {"to_dense": partial(tl.tt_to_tensor if kind == "train" else tl.tr_to_tensor, model)}


def list_teneva_calls(kind, a, b, x, indices, matrix):
    if kind != "train":
        return {}
    doubled, a, b = (model.to_tensorly() for model in (a + a, a, b))
    return {
        "to_dense": partial(teneva.full, a),
        "entries": partial(teneva.get_many, a, indices),
        "norm": partial(teneva.norm, a),
        "inner": partial(teneva.mul_scalar, a, b),
        "sum": partial(teneva.sum, a),
        "add": partial(teneva.add, a, b),
        "multiply": partial(teneva.mul, a, b),
        "round": partial(teneva.truncate, doubled, 1e-6),
    }


def list_pyttb_calls(kind, a, b, x, indices, matrix):
    if kind not in ("tucker", "cp"):
        return {}
    a, b = (
        pyttb.ktensor(list(model.factors), model.weights)
        if kind == "cp"
        else pyttb.ttensor(pyttb.tensor(model.core), list(model.factors))
        for model in (a, b)
    )
    x = pyttb.tensor(x)
    calls = {
        "to_dense": a.full,
        "norm": a.norm,
        "inner": lambda: a.innerprod(b),
        "inner dense": lambda: a.innerprod(x),
        "sum": lambda: a.ttv([np.ones(size) for size in a.shape]),
    }
    if kind == "tucker":
        return calls | {"multiply_mode": lambda: a.ttm(matrix, 1)}
    mask = pyttb.sptensor(indices, np.ones((len(indices), 1)), a.shape)
    return calls | {"add": lambda: a + b, "entries": lambda: a.mask(mask)}


def list_tntorch_calls(kind, a, b, x, indices, matrix):
    """A Tucker model's core becomes a train, which is exact, and is not timed."""
    if kind == "ring":
        return {}

    def convert_model(model):
        model = model.to(torch)
        if kind == "tucker":
            return tntorch.Tensor(tntorch.Tensor(model.core).cores, list(model.factors))
        if kind == "cp":
            return tntorch.Tensor([model.factors[0] * model.weights, *model.factors[1:]])
        return tntorch.Tensor(list(model.cores))

    a, b, matrix = convert_model(a), convert_model(b), torch.asarray(matrix)
    doubled, x = a + a, None if x is None else torch.asarray(x)
    return {
        "to_dense": a.torch,
        "slice": lambda: a[3, 1:].torch(),
        "entries": lambda: a[indices].torch(),
        "norm": a.norm,
        "inner": lambda: a.dot(b),
        "inner dense": lambda: tntorch.dot(a, x),
        "sum": a.sum,
        "multiply_mode": lambda: tntorch.ttm(a, matrix, 1),
        "add": lambda: a + b,
        "multiply": lambda: a * b,
        "round": lambda: tntorch.round(doubled, eps=1e-6),
    }


def read_clock():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + usage.ru_utime + usage.ru_stime


def time_call(call, count=1):
    """Processor seconds for each of `count` calls, those of subprocesses included; the result."""
    start_time = read_clock()
    result = call_repeatedly(call, count)
    return (read_clock() - start_time) / count, result


def measure_seconds(calls):
    """The median time and the result of each function, taking turns after a warm-up."""
    warm_up = {name: time_call(call) for name, call in calls.items()}
    times = {name: [] for name in calls}
    for name in list(calls) * ROUND_COUNT:
        times[name].append(time_call(calls[name], math.ceil(MIN_SECONDS / warm_up[name][0]))[0])
    return {name: (statistics.median(times[name]), warm_up[name][1]) for name in calls}


def print_comparison(job, own_call, peer_calls):
    results = measure_seconds({"tenfold": own_call} | peer_calls)
    seconds, value = results.pop("tenfold")
    if job in ("norm", "inner", "inner dense", "sum"):
        for _, peer_value in results.values():
            np.testing.assert_allclose(float(value), float(peer_value), rtol=1e-6)
    if not results:
        print_row(job, 1e3 * seconds, "none", "", "")
        return
    name = min(results, key=lambda name: results[name][0])
    print_row(job, 1e3 * seconds, name, 1e3 * results[name][0], results[name][0] / seconds)


def time_methods(kind, size, xp):
    shape, rank, entry_count = SIZES[kind][size]
    rng = np.random.default_rng(0)
    a, b = (create_model(kind, shape, rank, seed).to(xp) for seed in (1, 2))
    is_dense = math.prod(shape) <= MAX_DENSE_ENTRIES
    x = xp.asarray(rng.standard_normal(shape)) if is_dense else None
    indices = rng.integers(shape, size=(entry_count, len(shape)))
    operands = a, b, x, indices, xp.asarray(rng.standard_normal((shape[1], shape[1])))
    tl.set_backend("numpy" if xp is np else "pytorch")
    peers = {"TensorLy": list_tensorly_calls, "tntorch": list_tntorch_calls}
    if xp is np:
        peers |= {"teneva": list_teneva_calls, "pyttb": list_pyttb_calls}
    peers = {name: list_calls(kind, *operands) for name, list_calls in peers.items()}
    skipped = set() if is_dense else {"to_dense", "slice", "inner dense"}
    skipped |= {"round"} if kind == "cp" else set()
    # The ranks multiply, so the product of large models takes gigabytes in every library.
    skipped |= {"multiply"} if size != "small" and kind != "cp" else set()
    # The peers gather a matrix for each entry, which takes gigabytes too.
    unbounded = {"entries"} if size == "10x" and kind != "cp" else set()
    for job, call in list_own_calls(*operands).items():
        if job not in skipped:
            calls = {name: c[job] for name, c in peers.items() if job in c.keys() - unbounded}
            print_comparison(job, call, calls)


def time_transform(size):
    """The floor is one product of the samples with the design matrix."""
    for kind in ("tucker", "cp"):
        model = create_model(kind, *SIZES[kind][size][:2], seed=1)
        x = model.to_dense()
        design = np.ones((x[0].size, model.factors[0].shape[1]))
        floor = {"floor": partial(np.matmul, x.reshape(len(x), -1), design)}
        print_comparison(f"{kind} transform", partial(model.transform, x), floor)
        incomplete = np.where(np.random.default_rng(0).random(x.shape) < 0.1, np.nan, x)
        print_comparison(f"{kind} transform, NaN", partial(model.transform, incomplete), floor)


def time_files(size):
    model = create_model("tucker", *SIZES["tucker"][size][:2], seed=1)
    with tempfile.TemporaryDirectory() as directory:
        path, plain_path = Path(directory, "model.npz"), Path(directory, "arrays.npz")
        floor = {"np.savez": partial(np.savez, plain_path, *model.arrays)}
        print_comparison("save", partial(tenfold.save, path, model), floor)
        floor = {"np.load": lambda: dict(np.load(plain_path))}
        print_comparison("load", partial(tenfold.load, path), floor)


def time_growth():
    """Calls with no peer here, at sizes ten times apart: seconds and bytes for each entry."""
    print_header("job", "entries or rows", "ms", "ns each", "peak bytes each")

    def print_cost(job, count, call):
        tracemalloc.start()
        result = call()
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        seconds = time_call(call)[0]
        print_row(job, count, 1e3 * seconds, 1e9 * seconds / count, peak_bytes / count)
        return result

    for side in (37, 80, 172):
        x = make_noisy_tucker((side,) * 3, (7, 8, 9), 0.01).astype(np.float32)
        encode = partial(tenfold.encode, x, atol=0.02 * x.std(), chunks=(86,) * 3)
        data = print_cost("encode", x.size, encode)
        print_cost("decode", x.size, partial(tenfold.decode, data))
        print_cost("decode a plane", x.size, partial(tenfold.decode, data, region=5))
    for row_count in (3000, 30_000):
        frame = create_ratings(row_count)
        fit = partial(tenfold.complete_table, frame, ["user", "item"], "rating")
        model = print_cost("complete_table", row_count, fit).model
        print_cost("predict", row_count, partial(model.predict, frame))
        print_cost("recommend", row_count, partial(model.recommend, {"user": "u1"}, "item"))
    for order in (7, 70):
        grids = [np.linspace(0, 1, 27)] * order
        fit = partial(tenfold.cross, lambda *x: np.log(2 + reduce(np.add, x)), grids, rtol=1e-9)
        print_cost("cross", fit().n_evaluations, fit)


def create_ratings(row_count):
    rng, key_count = np.random.default_rng(0), row_count // 40
    users, items = rng.integers(key_count, size=(2, row_count))
    left, right = rng.standard_normal((2, key_count, 3))
    ratings = 3 + np.vecdot(left[users], right[items]) + 0.5 * rng.standard_normal(row_count)
    return {"user": [f"u{user}" for user in users], "item": items, "rating": ratings}


def time_commands():
    """On small inputs, so this shows the cost of starting. The floor is importing the libraries."""
    lines = {
        "--help": "argparse",
        "compress x.npy -o x.tfz --atol 1": "numpy",
        "info x.tfz": "numpy",
        "restore x.tfz -o y.npy": "numpy",
        "compress x.npy -o m.npz --rank 5": "numpy",
        "info m.npz": "numpy",
        "restore m.npz -o y.npy": "numpy",
        "compress x.npy -o x.zarr --atol 1": "zarr",
        "table fit t.csv --keys user,item --value rating -o t.npz": "numpy",
        "table predict t.npz t.csv -o p.csv": "numpy",
    }
    with tempfile.TemporaryDirectory() as directory:
        np.save(Path(directory, "x.npy"), make_noisy_tucker((31, 29, 37), (5, 5, 5), 0.01))
        rows = zip(*create_ratings(1000).values(), strict=True)
        text = "".join(f"{user},{item},{rating}\n" for user, item, rating in rows)
        Path(directory, "t.csv").write_text("user,item,rating\n" + text)
        run = partial(subprocess.run, cwd=directory, check=True, capture_output=True)
        for line, module in lines.items():
            floor = {f"import {module}": partial(run, [sys.executable, "-c", f"import {module}"])}
            call = partial(run, [sys.executable, "-m", "tenfold", *line.split()])
            print_comparison(f"`{line}`", call, floor)


def main():
    torch.set_default_dtype(torch.float64)
    torch.set_num_threads(1)
    threadpool_limits(1)
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    groups = {
        f"{kind} {size} {xp.__name__}": partial(time_methods, kind, size, xp)
        for kind, sizes in SIZES.items()
        for size in sizes
        for xp in (np, torch)
    }
    for size in SIZES["tucker"]:
        groups[f"transform {size}"] = partial(time_transform, size)
        groups[f"files {size}"] = partial(time_files, size)
    for name, run_group in select_cases(groups | {"commands": time_commands}).items():
        print_header(name, "ms", "fastest peer or floor", "ms", "speed-up")
        run_group()
    for run_group in select_cases({"growth": time_growth}).values():
        run_group()


if __name__ == "__main__":
    main()
