"""Recorded kernels give the results of the kernels themselves."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from cp_oracles import compute_dense, create_random_cp
from oracles import add_noise

import tenfold
from tenfold._backend import KernelCache, get_adapter

pytestmark = pytest.mark.without_host_offload
X = add_noise(compute_dense(create_random_cp((12, 13, 14), 4, nonnegative=True)), 0.1)
FITS = {
    "ring": partial(tenfold.tensor_ring, rank=2),
    "als": partial(tenfold.tensor_ring, rank=3, method="als", max_iter=12),
    "cp": partial(tenfold.cp, rank=4, n_init=3),
    "nonnegative": partial(tenfold.cp, rank=4, nonnegative=True),
}


@pytest.fixture
def recorded_kernels(backend, monkeypatch):
    template = backend.array(X)
    adapter, kernels = get_adapter(template), []
    if backend.name not in ("torch-cuda", "simulated-gpu"):
        pytest.skip("this backend records no kernels")
    record_kernel = adapter.record_kernel

    def record_and_log(kernel, arguments):
        kernels.append(kernel)
        return record_kernel(kernel, arguments)

    monkeypatch.setattr(adapter, "record_kernel", record_and_log)
    return kernels


def test_results_outlive_later_replays(backend, recorded_kernels):
    cache, results = KernelCache(backend.array(X)), []
    for value in range(4):
        for scale, length in (2, 3), (3, 3), (2, 5):
            kernel = cache.wrap_kernel(scale, lambda x, scale=scale: (x * scale + 1,), 0)
            (result,) = kernel(backend.array(np.full(length, float(value))))
            results.append((result, [value * scale + 1] * length))
    assert len(recorded_kernels) == 3
    for result, expected in results:
        assert backend.host(result).tolist() == expected


@pytest.mark.parametrize("name", FITS)
def test_replayed_fit_equals_the_direct_one(backend, recorded_kernels, name, monkeypatch):
    x = backend.array(X)
    replayed = FITS[name](x)
    assert recorded_kernels
    monkeypatch.setattr(get_adapter(x), "can_record_kernel", lambda x: False)
    np.testing.assert_allclose(replayed.history["error"], FITS[name](x).history["error"], 1e-7)


def test_repeated_fits_reserve_no_more_memory(backend, torch, recorded_kernels):
    reserved_bytes = []
    for _ in range(12):
        FITS["als"](backend.array(X))
        reserved_bytes.append(torch.cuda.memory_reserved())
    assert len(recorded_kernels) == 12
    assert reserved_bytes[-1] == reserved_bytes[3]


def test_concurrent_fits_record_nothing(backend, torch, recorded_kernels):
    with ThreadPoolExecutor(2) as pool:
        fits = list(pool.map(FITS["als"], [backend.array(X)] * 4))
    assert not recorded_kernels
    assert [fit.error for fit in fits] == pytest.approx([FITS["als"](backend.array(X)).error] * 4)
