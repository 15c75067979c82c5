"""Passes on a real Dask cluster, on loopback."""

import os
import shutil
import socket

import numpy as np
import pytest
from oracles import (
    assert_true_error,
    compute_full_tensor,
    compute_relative_error,
    make_grid_function,
)

import tenfold
from tenfold._data import cluster as cluster_module

distributed = pytest.importorskip("distributed")
dask_array = pytest.importorskip("dask.array")
GRID = make_grid_function(100)


@pytest.fixture(scope="module")
def cluster():
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    # Without an address of its own, the scheduler's HTTP server would listen on every interface.
    scheduler = {"dashboard_address": "127.0.0.1:0", "dashboard": False}
    with distributed.LocalCluster(n_workers=2, scheduler_kwargs=scheduler, **options) as started:
        yield started


@pytest.fixture
def client(cluster):
    with distributed.Client(cluster) as connected:
        yield connected


def test_a_dask_array_needs_no_cluster():
    for memory in ("10MB", None):
        fit = tenfold.tucker(dask_array.from_array(GRID, (30, 50, 40)), rtol=1e-9, memory=memory)
        assert assert_true_error(fit, GRID) <= 1e-9


@pytest.mark.parametrize("kind", ["map", "hdf5", "zarr", "dask", "persisted"])
def test_workers_read_every_kind_of_source(client, tmp_path, kind):
    x = GRID[5:, ::-1].T
    if kind == "map":
        np.save(tmp_path / "x.npy", GRID)
        source = np.load(tmp_path / "x.npy", mmap_mode="r")[5:, ::-1].T
    elif kind == "hdf5":
        h5py = pytest.importorskip("h5py")
        with h5py.File(tmp_path / "x.h5", "w") as file:
            file.create_dataset("x", data=x, chunks=(20, 50, 50))
        source = h5py.File(tmp_path / "x.h5")["x"]
    elif kind == "zarr":
        source = pytest.importorskip("zarr").create_array(tmp_path / "x.zarr", data=x.copy())
    else:
        source = dask_array.from_array(x.copy(), (40, 50, 60))
        source = (source + 0).persist() if kind == "persisted" else source
    with distributed.get_task_stream(client) as stream:
        fit = tenfold.tucker(source, rtol=1e-10, shared=(0, 1), memory="20MB")
    assert assert_true_error(fit, x) <= 1e-10
    assert len({task["worker"] for task in stream.data}) == 2


def test_a_killed_worker_changes_nothing(client, tmp_path):
    marker, parent, axis = tmp_path / "killed", os.getpid(), np.arange(1, 101) / 100

    def fit_model(is_fatal):
        def function(x, y, z):
            if is_fatal and os.getpid() != parent and x.max() == 1 and not marker.exists():
                marker.touch()
                os._exit(1)
            return 1 / (x + 2 * y + 3 * z)

        return tenfold.tucker(tenfold.from_function(function, [axis] * 3), 6, memory="10MB").model

    expected, actual = fit_model(False), fit_model(True)
    assert marker.exists()
    assert (
        compute_relative_error(compute_full_tensor(expected), compute_full_tensor(actual)) < 1e-13
    )
    client.wait_for_workers(2)


def test_a_workers_error_is_raised_on_the_client(client):
    with pytest.raises(ValueError, match="infinity"):
        tenfold.tucker(dask_array.from_array(np.where(GRID < 0.17, np.inf, GRID), 50), 2)


def test_workers_impute_missing_entries(client):
    observed = np.broadcast_to(GRID[0] > 0.3, GRID.shape)
    fit = tenfold.tucker(
        dask_array.from_array(GRID, 50), rtol=1e-3, observed=observed, memory="8MB"
    )
    assert fit.error == pytest.approx(
        compute_relative_error(GRID[observed], compute_full_tensor(fit.model)[observed])
    )
    np.testing.assert_array_equal(fit.model.labels.missing_mask, ~observed[:1])


@pytest.fixture
def worker_directory(client, tmp_path, monkeypatch):
    """The workers' working directory, which is not the client's."""
    original = os.getcwd()
    for name in ("client", "worker"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "client")
    client.run(os.chdir, tmp_path / "worker")
    yield tmp_path / "worker"
    client.run(os.chdir, original)


def test_a_relative_zarr_path_is_sent_as_an_absolute_one(worker_directory):
    source = pytest.importorskip("zarr").create_array("x.zarr", data=GRID, chunks=(25, 50, 50))
    assert assert_true_error(tenfold.tucker(source, rtol=1e-6), GRID) <= 1e-6


def test_workers_must_prove_that_a_copy_has_the_same_data(worker_directory):
    zarr = pytest.importorskip("zarr")
    # Dask keeps the relative path, so the workers open another store than the client.
    source = dask_array.from_zarr(zarr.create_array("x.zarr", data=GRID, chunks=(25, 50, 50)))
    with pytest.raises(OSError, match="does not see the client's data"):
        tenfold.tucker(source, 3, memory="8MB")
    shutil.copytree("x.zarr", worker_directory / "x.zarr")
    error = assert_true_error(tenfold.tucker(source, 3, memory="8MB"), GRID)
    assert error == pytest.approx(tenfold.tucker(GRID, 3).error, rel=0.01)
    (worker_directory / "x.zarr/c/1/1/0").unlink()
    with pytest.raises(OSError, match=r"values in \[25:50, 50:100, .* differ"):
        tenfold.tucker(source, 3, memory="8MB")


def test_a_file_that_was_replaced_after_opening_is_detected(client, tmp_path):
    changed = GRID.copy()
    changed[37, 41, 43] += 1
    np.save(tmp_path / "x.npy", GRID)
    source = np.load(tmp_path / "x.npy", mmap_mode="r")
    np.save(tmp_path / "y.npy", changed)
    os.replace(tmp_path / "y.npy", tmp_path / "x.npy")
    with pytest.raises(OSError, match="does not see the client's data"):
        tenfold.tucker(source, 3, memory="8MB")


def test_the_command_takes_a_scheduler(command, cluster, monkeypatch):
    np.save("x.npy", GRID)
    line = "compress x.npy -o m.npz --rtol 1e-6 --scheduler"
    command(f"{line} {cluster.scheduler_address}")
    assert compute_relative_error(GRID, compute_full_tensor(tenfold.load("m.npz"))) <= 1e-6
    monkeypatch.setattr(cluster_module, "CONNECT_TIMEOUT_SECONDS", 1)
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        assert "cannot reach" in command(
            f"{line} 127.0.0.1:{closed_port.getsockname()[1]}", fails=True
        )
