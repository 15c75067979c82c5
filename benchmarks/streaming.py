"""Tensors larger than memory. `time_from_disk` writes an 8.6 GB file to the temporary directory."""

import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import harness
import numpy as np

import tenfold
from tenfold._data.prepare import prepare_input


def compute_reciprocal(x, y, z):
    return 1 / (x + 2 * y + 3 * z)


def create_grid(size, function=compute_reciprocal):
    return tenfold.from_function(function, [np.arange(1, size + 1) / size] * 3)


def run_command(*arguments):
    """Seconds, peak resident MB and the report of one command."""
    # A child's ru_maxrss starts from its parent's, so the command reports its own peak.
    program = "import tenfold._cli as c; c.main(); print(open('/proc/self/status').read())"
    line = [sys.executable, "-c", program, *map(str, arguments), "--memory", "1GB", "--json"]
    seconds, printed = harness.time_call(subprocess.check_output, line, text=True)
    peak = int(printed.partition("VmHWM:")[2].split()[0])
    return seconds, peak * 1024 // 10**6, json.loads(printed.splitlines()[0])


def read_file(path):
    buffer = bytearray(64 << 20)
    with open(path, "rb", buffering=0) as stream:
        while stream.readinto(buffer):
            pass


def time_from_disk():
    harness.print_header("command", "seconds", "peak MB", "error", "seconds to read the file once")
    with tempfile.TemporaryDirectory() as directory:
        data, model, source = Path(directory, "x.npy"), Path(directory, "m.npz"), create_grid(1024)
        with data.open("wb") as stream:
            header = {"descr": "<f8", "fortran_order": False, "shape": source.shape}
            np.lib.format.write_array_header_1_0(stream, header)
            for start in range(0, 1024, 4):
                stream.write(source[slice(start, start + 4), slice(None), slice(None)].tobytes())
            os.fsync(stream.fileno())
        for options in ("--rtol 1e-4", "--rtol 1e-12 --shared 0,1,2"):
            read_seconds, _ = harness.time_function(read_file, data)
            seconds, peak, report = run_command("compress", data, "-o", model, *options.split())
            harness.print_row(f"compress {options}", seconds, peak, report["error"], read_seconds)
        data.unlink()
        harness.print_row("restore", *run_command("restore", model, "-o", data)[:2], "", "")


def time_against_memory():
    harness.print_header(
        "input", "ms in memory", "streamed", "ratio", "passes", "error / that in memory"
    )
    pines = harness.load_tensor("indian_pines") * 1.0
    for name, x, options in (
        (
            "noisy 300³, rank 20",
            harness.make_noisy_tucker((300,) * 3, (20,) * 3, 0.1),
            {"rank": 20},
        ),
        ("noisy 60⁴, rank 6", harness.make_noisy_tucker((60,) * 4, (6,) * 4, 0.1), {"rank": 6}),
        (
            "noisy 4000 × 3000, rank 20",
            harness.make_noisy_tucker((4000, 3000), (20, 20), 0.1),
            {"rank": 20},
        ),
        ("smooth 300³, rtol 1e-10", harness.make_grid_function(300), {"rtol": 1e-10}),
        ("Indian Pines, (30, 30, 10)", pines, {"rank": (30, 30, 10)}),
        ("Indian Pines, rtol 0.05", pines, {"rtol": 0.05}),
        (
            "carphone, (10, 20, 20)",
            harness.load_tensor("carphone").astype("float32"),
            {"rank": (10, 20, 20)},
        ),
    ):
        fit_loaded = partial(tenfold.tucker, x, **options)
        results = harness.time_interleaved(
            {0: fit_loaded, 1: partial(fit_loaded, memory=2.9 * x.nbytes)}
        )
        (seconds, loaded), (streamed_seconds, streamed) = results.values()
        times = 1000 * seconds, 1000 * streamed_seconds, streamed_seconds / seconds
        harness.print_row(name, *times, count_passes(x, options), streamed.error / loaded.error)


def count_passes(x, options):
    stream = prepare_input(x, None, None, 2.9 * x.nbytes, False)
    tenfold.tucker(stream, **options)
    return stream.state.pass_count


def time_missing_entries():
    harness.print_header(
        "missing entries", "size", "ms", "passes", "error", "error at the missing entries"
    )
    x, generator = (
        harness.make_noisy_tucker((600, 150, 150), (8,) * 3, 0.05),
        np.random.default_rng(0),
    )
    masks = {
        "none": np.zeros(x.shape, bool),
        "land, 22%": np.broadcast_to(np.hypot(*np.ogrid[-60:90, -80:70]) < 40, x.shape),
        "random, 20%": generator.random(x.shape) < 0.2,
    }
    for options in ({"rank": 8}, {"rtol": 0.051}):
        for name, mask in masks.items():
            incomplete = np.where(mask, np.nan, x)
            seconds, fit = harness.time_function(
                tenfold.tucker, incomplete, memory=2.9 * x.nbytes, **options
            )
            estimates = fit.model.to_dense()[mask]
            missing_error = harness.compute_relative_error(x[mask], estimates) if mask.any() else ""
            pass_count = count_passes(incomplete, options)
            harness.print_row(name, options, 1000 * seconds, pass_count, fit.error, missing_error)


def compute_costly_values(x, y, z):
    return np.exp(np.sin(x + 2 * y + 3 * z))


def time_workers():
    from distributed import Client, LocalCluster

    harness.print_header("workers", "grid", "seconds", "MB between workers")
    for count, size in ((1, 400), (2, 400), (2, 200)):
        scheduler_options = {"dashboard_address": "127.0.0.1:0", "dashboard": False}
        with (
            LocalCluster(
                n_workers=count,
                threads_per_worker=1,
                host="127.0.0.1",
                scheduler_kwargs=scheduler_options,
            ) as cluster,
            Client(cluster) as client,
        ):
            fit = partial(tenfold.tucker, rank=10, memory="100MB")
            fit(create_grid(100, compute_costly_values))
            get_transferred_bytes = partial(
                client.run, lambda dask_worker: dask_worker.transfer_outgoing_bytes_total
            )
            before = sum(get_transferred_bytes().values())
            seconds, _ = harness.time_call(fit, create_grid(size, compute_costly_values))
            harness.print_row(
                count, f"{size}³", seconds, (sum(get_transferred_bytes().values()) - before) / 1e6
            )


if __name__ == "__main__":
    harness.run_benchmarks(time_from_disk, time_against_memory, time_missing_entries, time_workers)
