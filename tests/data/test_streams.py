"""Fits of data that is never in memory at once."""

import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from counting_source import CountingSource
from oracles import (
    add_noise,
    assert_true_error,
    compute_full_tensor,
    compute_relative_error,
    make_grid_function,
    make_random_ring,
    make_random_tucker,
)

import tenfold

GRID = make_grid_function(100)
NOISY = add_noise(compute_full_tensor(make_random_tucker((90, 100, 110), (4, 5, 3))), 0.1)


@pytest.mark.parametrize(
    ("call", "x"),
    [
        (partial(tenfold.tucker, rank=(4, 5, 3)), NOISY),
        (partial(tenfold.tucker, rank=(4, None, 3)), NOISY),
        (partial(tenfold.tucker, rank=10, shared=(0, 2)), GRID),
        (partial(tenfold.tucker, rank=6), np.asfortranarray(GRID.astype("float32"))),
        (partial(tenfold.tucker, rank=5), GRID.reshape(1000, -1) * 1j),
        (partial(tenfold.tucker, rank=3), 1e200 * GRID),
        (partial(tenfold.tucker, rank=3), (1e-25 * GRID).astype("float32")),
        (partial(tenfold.tucker, rank=3), (GRID * 10).astype("uint8")),
        (partial(tenfold.tucker, rank=3), make_grid_function(32, order=4)),
        (partial(tenfold.tucker, max_params=1500), GRID),
        (partial(tenfold.tensor_train, rank=4), NOISY),
        (partial(tenfold.tensor_train, rank=4), GRID.reshape((10,) * 6)),
        (partial(tenfold.tensor_train, max_params=3000), GRID),
        (
            partial(tenfold.tensor_ring, rank=2),
            add_noise(compute_full_tensor(make_random_ring((100,) * 3, 2)), 0.1),
        ),
    ],
)
def test_streaming_is_as_accurate_as_memory(call, x):
    source, expected = CountingSource(x), call(x)
    fit = call(source, memory=2 * x.size * expected.model.dtype.itemsize)
    assert 1 < source.pass_count <= 4
    assert fit.model.dtype == expected.model.dtype
    assert assert_true_error(fit, x) <= 1.005 * expected.error


@pytest.mark.parametrize(
    ("call", "x", "rtol"),
    [
        (tenfold.tucker, GRID, 1e-12),
        (partial(tenfold.tucker, shared=(0, 1, 2)), GRID, 1e-12),
        (partial(tenfold.tucker, shared=(1, 2)), GRID.astype("float32"), 2e-5),
        (tenfold.tucker, NOISY, 0.101),
        (tenfold.tensor_train, GRID, 1e-9),
        (tenfold.tensor_train, GRID.reshape((10,) * 6), 1e-10),
        (tenfold.tensor_ring, GRID, 1e-3),
        (tenfold.compress, GRID, 1e-7),
        (tenfold.compress, GRID.reshape((10,) * 6), 1e-4),
        (tenfold.compress, compute_full_tensor(make_random_ring((100,) * 3, 2)), 1e-6),
    ],
)
def test_rtol_holds_within_four_passes(call, x, rtol):
    fit = call(source := CountingSource(x), rtol=rtol, memory=2.5 * x.nbytes)
    assert 1 < source.pass_count <= 4
    assert assert_true_error(fit, x) <= rtol
    assert fit.model.n_params <= 1.1 * call(x, rtol=rtol).model.n_params


def test_zeros_and_a_rank_far_beyond_the_first_sketch():
    assert tenfold.tucker(CountingSource(0 * GRID), rtol=0.1, memory="8MB").error == 0
    x = compute_full_tensor(make_random_tucker((3000, 2800), (150, 150)))
    fit = tenfold.tucker(CountingSource(x), rtol=1e-6, memory=2.9 * x.nbytes)
    assert assert_true_error(fit, x) <= 1e-6


@pytest.mark.parametrize("dtype", ["float64", "int16"])
def test_array_of_any_backend_stays_within_memory(backend, dtype):
    values = (1000 * NOISY / NOISY.std()).astype(dtype)
    x = backend.array(values)
    # PyTorch and CuPy allocate outside the traced memory, and other libraries convert whole arrays.
    is_traced = backend.name == "simulated-gpu"
    tenfold.tucker(x, 2, memory="3MB")
    tracemalloc.start()
    fit = tenfold.tucker(x, rtol=0.11, memory="3MB")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3e6 or not is_traced
    backend.host(fit.model.core, "float64")
    assert compute_relative_error(values, compute_full_tensor(fit.model)) <= 0.11


def test_regions_are_processed_on_the_device(backend):
    if backend.name not in ("cupy", "torch-cuda", "simulated-gpu"):
        pytest.skip("needs a GPU")
    # A device's own object names its library, where "cuda" would mean CuPy if both are installed.
    device = backend.array([0.0]).device
    fit = tenfold.tucker(CountingSource(NOISY), (4, 5, 3), memory="8MB", device=device)
    backend.host(fit.model.core)
    assert assert_true_error(fit, NOISY) < 0.1


def test_max_params_widens_the_factors_or_is_refused():
    x = compute_full_tensor(make_random_tucker((150, 150, 40), (30, 30, 2)))
    # Twice the even ranks are 28, and the model needs 30.
    fit = tenfold.tucker(CountingSource(x), max_params=7500 + 3400, memory="20MB")
    assert assert_true_error(fit, x) < 1e-12
    x = compute_full_tensor(make_random_tucker((100, 100, 100), (30, 30, 30)))
    with pytest.raises(MemoryError, match="too small for max_params=40000"):
        tenfold.tucker(CountingSource(x), max_params=40_000, memory="6MB")


@pytest.mark.parametrize("options", [{"rank": (4, 5, 3)}, {"rtol": 0.101}, {"max_params": 1300}])
@pytest.mark.parametrize("memory_fraction", [0.5, 2.9])
def test_projecting_one_mode_or_all_of_them_gives_the_same_error(options, memory_fraction):
    source, expected = CountingSource(NOISY), tenfold.tucker(NOISY, **options)
    fit = tenfold.tucker(source, memory=memory_fraction * NOISY.nbytes, **options)
    assert fit.model.rank == expected.model.rank
    assert assert_true_error(fit, NOISY) <= 1.005 * expected.error
    assert source.pass_count <= 4


def test_max_params_on_noise_is_not_refused():
    fit = tenfold.tensor_train(CountingSource(NOISY), max_params=3000, memory="4MB")
    assert fit.error <= 1.01 * tenfold.tensor_train(NOISY, max_params=3000).error


def test_a_streamed_train_of_high_order_is_no_worse_than_its_init():
    x = 1e3 * np.random.default_rng(0).standard_normal((20,) * 4)
    refined = tenfold.tensor_train(x, 2, init=tenfold.tensor_train(x, 2).model, max_iter=30)
    fit_streamed = partial(tenfold.tensor_train, CountingSource(x), 2, memory="2MB")
    assert fit_streamed().error > refined.error
    assert assert_true_error(fit_streamed(init=refined.model), x) <= refined.error * (1 + 1e-12)


def test_loaded_and_lazy_data_arrays_give_one_model(tmp_path):
    xarray = pytest.importorskip("xarray")
    pytest.importorskip("zarr")
    packed = xarray.DataArray(
        (1000 * GRID[:9, :8, :7]).astype("int16"), attrs={"scale_factor": 0.001}
    )
    packed.to_dataset(name="v").to_zarr(tmp_path / "x.zarr", consolidated=False)
    lazy = xarray.open_zarr(
        tmp_path / "x.zarr", mask_and_scale=False, chunks=None, consolidated=False
    ).v
    for x in (lazy, lazy.compute()):
        assert (
            compute_relative_error(
                packed.values * 0.001, compute_full_tensor(tenfold.tucker(x, rtol=1e-9).model)
            )
            <= 1e-9
        )


def test_reads_follow_the_chunks_and_stay_in_the_limit():
    x = make_grid_function(200)
    source = CountingSource(x, chunks=(30, 64, 50))
    tracemalloc.start()
    tenfold.tucker(source, rtol=1e-8, memory="16MB")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 16e6
    for region in source.regions:
        assert all(span.start % side == 0 for span, side in zip(region, source.chunks, strict=True))


def test_a_ring_counts_the_original_sizes_in_its_sensitivity():
    x = compute_full_tensor(truth := make_random_ring((90, 100, 110), 2))
    fit = tenfold.tensor_ring(CountingSource(x), 2, memory="8MB")
    assert assert_true_error(fit, x) < 1e-9
    assert fit.model.sensitivity() == pytest.approx(truth.balance().sensitivity(), rel=0.01)


def test_memory_maps_and_functions(tmp_path):
    np.save(tmp_path / "x.npy", GRID)
    axis = np.arange(1, 101) / 100
    function = tenfold.from_function(lambda x, y, z: 1 / (x + 2 * y + 3 * z), [axis] * 3)
    for source in (np.load(tmp_path / "x.npy", mmap_mode="r"), function):
        for memory in ("10 MiB", None):
            assert assert_true_error(tenfold.tucker(source, rtol=1e-6, memory=memory), GRID) <= 1e-6


def replace_one_entry(value):
    x = GRID.copy()
    x[70, 3, 9] = value
    return x


class FailingSource(CountingSource):
    def __getitem__(self, region):
        if region[0].start:
            raise RuntimeError("bad checksum")
        return super().__getitem__(region)


@pytest.mark.parametrize(
    ("source", "options", "error", "expected_message"),
    [
        (CountingSource(np.nan * GRID), {}, ValueError, "no observed entry"),
        (CountingSource(replace_one_entry(np.inf)), {}, ValueError, r"infinity at \(70, 3, 9\)"),
        (CountingSource(GRID), {"observed": GRID}, ValueError, "takes no weights"),
        (CountingSource(GRID), {"observed": GRID[0] > 1}, ValueError, "must have the data's shape"),
        (
            CountingSource(GRID, (100, 100, 50)),
            {},
            MemoryError,
            "chunks of 4 MB, which need 10.1 MB",
        ),
        (FailingSource(GRID), {}, OSError, r"cannot read \[\d+:.*bad checksum"),
        (
            CountingSource(GRID),
            {"rank": 80},
            MemoryError,
            r"8 MB is too small for rank \(80, 80, 80\)",
        ),
        (
            CountingSource(NOISY),
            {"rank": None, "rtol": 0.01},
            MemoryError,
            "too small for rtol=0.01",
        ),
        (CountingSource(GRID), {"memory": "lots"}, ValueError, "1GB"),
        (CountingSource(GRID), {"memory": 8}, ValueError, "give a unit"),
    ],
)
def test_streamed_fit_rejects_invalid_input(source, options, error, expected_message):
    with pytest.raises(error, match=expected_message):
        tenfold.tucker(source, **{"rank": 3, "memory": "8MB"} | options)
    assert source.pass_count <= 4


@pytest.mark.parametrize("suffix", ["npy", "h5", "nc", "zarr"])
def test_the_command_streams_both_ways(command, suffix):
    for library in {"npy": (), "h5": ("xarray", "h5py")}.get(suffix, ("xarray", "zarr", "dask")):
        pytest.importorskip(library)
    x = make_grid_function(200)
    tenfold.save("m.npz", tenfold.tucker(x, rtol=1e-13).model)

    def run_round_trip():
        command(f"restore m.npz -o x.{suffix} --memory 24MB")
        return command(f"compress x.{suffix} -o n.npz --rtol 1e-5 --memory 24MB")

    # The first run imports the libraries.
    run_round_trip()
    tracemalloc.start()
    report = run_round_trip()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 24e6 < x.nbytes / 2
    assert report["error"] == pytest.approx(
        compute_relative_error(x, compute_full_tensor(tenfold.load("n.npz"))), rel=0.01
    )
    assert report["error"] <= 1e-5


def test_a_truncated_file_and_a_full_disk_leave_nothing(command, monkeypatch):
    np.save("x.npy", GRID)
    Path("x.npy").write_bytes(Path("x.npy").read_bytes()[:-8])
    assert "truncated" in command("compress x.npy -o m.npz --rank 2 --memory 8MB", fails=True)
    tenfold.save("m.npz", tenfold.tucker(GRID, 2).model)

    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", raise_disk_full)
    assert "No space" in command("restore m.npz -o y.npy --memory 8MB", fails=True)
    assert sorted(path.name for path in Path().iterdir()) == ["m.npz", "x.npy"]


@pytest.mark.parametrize("memory", [None, "100MB"])
@pytest.mark.parametrize("noise", [1e-11, 1e-6])
def test_a_large_offset_does_not_round_the_error_away(memory, noise):
    x = 0.1 + 0.1 * noise * np.random.default_rng(0).standard_normal((170, 170, 170))
    x += 1e-14 * np.arange(170)
    for options in ({"rank": 2}, {"rtol": 1.5 * noise}):
        fit = tenfold.tucker(x, memory=memory, **options)
        true = np.linalg.norm(x - fit.model.to_dense()) / np.linalg.norm(x)
        assert fit.error == pytest.approx(true, rel=0.01)
        assert max(fit.model.rank) <= 2


@pytest.mark.parametrize("seed", range(2))
def test_memory_limit_lowers_the_factors_that_hold_noise(seed):
    model = make_random_tucker((17, 15, 30, 9, 23), (2, 10, 1, 5, 1), seed=seed)
    x = add_noise(compute_full_tensor(model), 0.1).astype(np.float32)
    streamed = tenfold.tucker(x, rtol=0.104, memory=2.9 * x.nbytes)
    assert streamed.model.rank == tenfold.tucker(x, rtol=0.104).model.rank
