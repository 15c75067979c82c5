"""`tenfold.encode` against SPERR, SZ3 and TTHRESH: python benchmarks/codec.py [NAME ...]

Every compressor gets the same float32 array in C order. TTHRESH is included if the package
numcodecs-wasm-tthresh is installed; it pins an older numcodecs, so it is in no extra.
"""

import io
import math
import statistics
import tracemalloc
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import h5py
import harness
import hdf5plugin
import iris_sample_data
import numpy as np
from skimage import data as images

import tenfold

RMSE_LEVELS, POINTWISE_LEVELS = (0.1, 0.02), (1e-2, 1e-3)


def read_variable(file_name, variable):
    with h5py.File(Path(iris_sample_data.path, file_name)) as file:
        return file[variable][:]


MAIN_ARRAYS = {
    "vorticity": partial(harness.load_tensor, "vorticity"),
    "air temperature": partial(read_variable, "A1B_north_america.nc", "air_temperature"),
    "potential temperature": partial(
        read_variable, "hybrid_height.nc", "air_potential_temperature"
    ),
    "carphone": partial(harness.load_tensor, "carphone"),
    "Indian Pines": partial(harness.load_tensor, "indian_pines"),
}


def read_ocean():
    """Land is 0, since not every peer takes missing values."""
    x = read_variable("orca2_votemper.nc", "votemper").squeeze()
    return np.where(np.abs(x) < 100, x, 0)


def read_animation():
    from imageio.v3 import imread

    return imread(Path(images.__file__).with_name("no_time_for_that_tiny.gif"), index=None)[..., 1]


def draw_turbulence(size=64):
    """A Gaussian field with Kolmogorov's spectrum."""
    axes = np.ix_(*[np.fft.fftfreq(size, 1 / size)] * 3)
    spectrum = np.fft.fftn(np.random.default_rng(0).standard_normal((size,) * 3))
    return np.fft.ifftn(spectrum / (1 + sum(axis**2 for axis in axes)) ** (11 / 12)).real


# The codec was not tuned on these. The retina, ocean and checkerboard each led to one addition.
OTHER_ARRAYS = {
    "Hubble deep field": lambda: harness.load_photograph()[..., 1],
    "cell": images.cell,
    "coins": images.coins,
    "brick": images.brick,
    "grass": images.grass,
    "retina": lambda: images.retina()[::2, ::2, 0],
    "horse silhouette": images.horse,
    "checkerboard": images.checkerboard,
    "animation": read_animation,
    "faces": images.lfw_subset,
    "ocean temperature": read_ocean,
    "air temperature, E1": partial(read_variable, "E1_north_america.nc", "air_temperature"),
    "Gaussian turbulence": draw_turbulence,
    "binary blobs": lambda: images.binary_blobs(64, n_dim=3, rng=0),
}


def load_array(load):
    return np.ascontiguousarray(load(), np.float32)


def write_hdf5(x, options):
    """An HDF5 file with x as one chunk, and the size of that chunk."""
    with h5py.File(buffer := io.BytesIO(), "w") as file:
        dataset = file.create_dataset("x", data=x, chunks=x.shape, **options)
        file.flush()
        return buffer, dataset.id.get_storage_size()


def read_hdf5(buffer):
    with h5py.File(buffer) as file:
        return file["x"][:]


def create_sperr_options(x, kind, value):
    if kind == "atol":
        return hdf5plugin.Sperr(absolute=value, swap=True)
    return hdf5plugin.Sperr(
        peak_signal_to_noise_ratio=20 * math.log10(np.ptp(x) / value), swap=True
    )


def run_sperr(x, kind, value):
    buffer, size = write_hdf5(x, create_sperr_options(x, kind, value))
    return size, read_hdf5(buffer)


def run_sz3(x, kind, value):
    buffer, size = write_hdf5(x, hdf5plugin.SZ3(absolute=value * (1 if kind == "atol" else 2)))
    return size, read_hdf5(buffer)


def run_tthresh(x, kind, value):
    from numcodecs_wasm_tthresh import Tthresh

    codec = Tthresh(eb_mode="rmse", eb_rmse=value)
    # TTHRESH takes its first dimension as the one that varies fastest.
    data = codec.encode(x.ravel("F").reshape(x.shape))
    return data.nbytes, codec.decode(data).ravel().reshape(x.shape, order="F")


def run_tenfold(x, kind, value):
    data = tenfold.encode(x, **{kind: value})
    return len(data), tenfold.decode(data)


def list_peers(x, kind):
    has_tthresh = kind == "rmse" and x.ndim > 2 and find_spec("numcodecs_wasm_tthresh")
    return {"SPERR": run_sperr, "SZ3": run_sz3} | ({"TTHRESH": run_tthresh} if has_tthresh else {})


def measure_error(x, y, kind):
    errors = np.abs(x.astype(float) - y)
    return float(errors.max() if kind == "atol" else np.sqrt(np.mean(errors**2)))


def search_peer_setting(run, x, kind, bound):
    """The size and the parameter of the peer's smallest result within the bound. Its true RMSE
    may be 0.5% above."""
    if kind == "atol":
        return run(x, kind, bound)[0], bound
    value, low, high, sizes = bound, 0, math.inf, []
    for _ in range(14):
        size, y = run(x, kind, value)
        ratio = measure_error(x, y, kind) / bound
        if ratio <= 1.005:
            sizes.append((size, value))
        low, high = (value, high) if ratio < 1 else (low, value)
        if 0.999 <= ratio <= 1.005 or high < 1.002 * low:
            break
        value *= (1.002 / max(ratio, 0.5)) ** 1.3
        value = min(value, 0.9 * float(np.ptp(x)))
        if not low < value < high < math.inf and low and high < math.inf:
            value = math.sqrt(low * high)
    return min(sizes, default=(x.nbytes, bound))


def list_bounds(x, kind):
    scale, levels = (x.std(), RMSE_LEVELS) if kind == "rmse" else (np.ptp(x), POINTWISE_LEVELS)
    return [(level, float(scale) * level) for level in levels]


def compare_sizes(arrays):
    for kind in "rmse", "atol":
        harness.print_header(
            "array", kind, "SPERR", "SZ3", "TTHRESH", "tenfold", "tenfold / smallest"
        )
        ratios = []
        for name, load in arrays.items():
            x = load_array(load)
            for level, bound in list_bounds(x, kind):
                peers = list_peers(x, kind).items()
                sizes = {peer: search_peer_setting(run, x, kind, bound)[0] for peer, run in peers}
                size, y = run_tenfold(x, kind, bound)
                assert measure_error(x, y, kind) <= bound
                ratios.append(size / min(sizes.values()))
                cells = (sizes.get(peer, "") for peer in ("SPERR", "SZ3", "TTHRESH"))
                harness.print_row(name, level, *cells, size, f"{ratios[-1]:.3f}")
        print(
            f"\ngeometric mean {statistics.geometric_mean(ratios):.3f}, maximum {max(ratios):.3f}"
        )


def measure_main_sizes():
    compare_sizes(MAIN_ARRAYS)


def measure_other_sizes():
    compare_sizes(OTHER_ARRAYS)


def measure_speed():
    """Wall-clock time, as multiples of SPERR's."""
    harness.print_header("array", "bound", "SPERR encode, s", "SPERR decode, s", "encode", "decode")
    arrays = {name: MAIN_ARRAYS[name] for name in ("carphone", "Indian Pines")}
    for name, load in (arrays | {"retina": lambda: images.retina()[..., 0]}).items():
        x = load_array(load)
        for kind in "rmse", "atol":
            for level, bound in list_bounds(x, kind):
                _, value = search_peer_setting(run_sperr, x, kind, bound)
                options = create_sperr_options(x, kind, value)
                buffer, data = write_hdf5(x, options)[0], tenfold.encode(x, **{kind: bound})
                peer_encode, peer_decode, encode, decode = harness.measure_seconds(
                    partial(write_hdf5, x, options),
                    partial(read_hdf5, buffer),
                    partial(tenfold.encode, x, **{kind: bound}),
                    partial(tenfold.decode, data),
                )
                ratios = f"{encode / peer_encode:.2f}", f"{decode / peer_decode:.2f}"
                harness.print_row(name, f"{kind} {level:g}", peer_encode, peer_decode, *ratios)


def measure_memory():
    """The peak of allocated bytes for each entry of a chunk, in the cases that need most."""
    harness.print_header("case", "encode", "decode")
    x = harness.load_tensor("carphone")[:80] + np.random.default_rng(0).random((80, 144, 176))
    masked = np.where(x > 60, np.nan, x)
    for name, array, bound in (
        ("float32, atol", x.astype("f4"), {"atol": 2}),
        ("float64, 9 digits", x, {"rmse": 1e-7}),
        ("float64, lossless", x, {"atol": 0}),
        ("float64, mostly NaN", masked, {"atol": 1e-4}),
    ):
        tracemalloc.start()
        data = tenfold.encode(array, **bound)
        encode_peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.reset_peak()
        tenfold.decode(data)
        harness.print_row(name, encode_peak // x.size, tracemalloc.get_traced_memory()[1] // x.size)
        tracemalloc.stop()


def plot_rate_distortion():
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(1, 3, figsize=(11, 3.5), layout="constrained")
    for axis, name in zip(
        axes, ("vorticity", "air temperature", "potential temperature"), strict=True
    ):
        x = load_array(MAIN_ARRAYS[name])
        for label, run in ({"tenfold": run_tenfold} | list_peers(x, "rmse")).items():
            points = []
            for rmse in float(x.std()) * np.geomspace(0.1, 0.01, 4):
                size, y = run(x, "rmse", float(rmse))
                points.append(
                    (x.nbytes / size, 20 * np.log10(np.ptp(x) / measure_error(x, y, "rmse")))
                )
            axis.semilogx(*zip(*points, strict=True), "o-", label=label, markersize=3)
        axis.set(title=name, xlabel="compression ratio, from float32")
        axis.grid(alpha=0.3)
        axis.tick_params(which="minor", labelbottom=False)
    axes[0].set_ylabel("PSNR, dB")
    axes[0].legend()
    figure.savefig(harness.get_figure_path("rate_distortion"), dpi=100)


if __name__ == "__main__":
    harness.run_benchmarks(
        measure_main_sizes, measure_other_sizes, measure_speed, measure_memory, plot_rate_distortion
    )
