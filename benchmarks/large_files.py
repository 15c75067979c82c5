"""Peak memory and time of the command on files larger than its memory limit.

`python benchmarks/large_files.py 1 8` runs a 1 GB and an 8 GB file, which need twice their size
in the temporary directory. `0.25` is a quick run.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import harness
import numpy as np

MEMORY, ATOL, SIDE = "1GB", 0.01, 1000


def create_slice(step):
    """Travelling waves with noise as large as the bound, in float32."""
    axis = np.linspace(0, 20, SIDE, dtype=np.float32)
    waves = np.sin(axis[:, None] + 0.3 * axis + step / 20) * np.cos(
        axis * axis[:, None] / 30 - step / 50
    )
    return waves + ATOL * np.random.default_rng(step).standard_normal(waves.shape, np.float32)


def write_netcdf(path, step_count):
    import netCDF4

    with netCDF4.Dataset(path, "w") as file:
        for name, size in zip("tyx", (step_count, SIDE, SIDE), strict=True):
            file.createDimension(name, size)
        variable = file.createVariable("field", "f4", tuple("tyx"), fill_value=False)
        for step in range(step_count):
            variable[step] = create_slice(step)


def run_command(*arguments):
    """Return the report, and the seconds, processor seconds and peak megabytes of the process."""
    line = [sys.executable, "-m", "tenfold", *map(str, arguments), "--memory", MEMORY, "--json"]
    start_time = time.perf_counter()
    with subprocess.Popen(line, stdout=subprocess.PIPE) as process:
        output = process.stdout.read()
        usage = os.wait4(process.pid, 0)[2]
    seconds = time.perf_counter() - start_time
    return (
        json.loads(output),
        seconds,
        usage.ru_utime + usage.ru_stime,
        round(usage.ru_maxrss * 1024 / 1e6),
    )


def measure_file(gigabytes, directory):
    source, store, restored = (Path(directory, name) for name in ("x.nc", "x.zarr", "y.npy"))
    write_netcdf(source, step_count := round(gigabytes * 1e9 / (4 * SIDE**2)))
    report, *usage = run_command("compress", source, "-o", store, "--atol", ATOL)
    harness.print_row(gigabytes, "compress", *usage, report["ratio"], report["max_error"])
    _, *usage = run_command("restore", store, "-o", restored)
    values, steps = np.load(restored, mmap_mode="r"), np.linspace(0, step_count - 1, 8, dtype=int)
    max_error = max(float(np.abs(values[step] - create_slice(int(step))).max()) for step in steps)
    harness.print_row(gigabytes, "restore", *usage, "", max_error)


if __name__ == "__main__":
    harness.print_header(
        "GB", "command", "seconds", "processor seconds", "peak MB", "ratio", "largest error"
    )
    for size in map(float, sys.argv[1:] or ["1", "8"]):
        with tempfile.TemporaryDirectory() as temporary_directory:
            measure_file(size, temporary_directory)
