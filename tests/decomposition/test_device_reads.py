"""On a GPU every read back to the host waits for the device, so each iteration makes few."""

from functools import partial

import pytest
from oracles import add_noise, compute_full_tensor, make_random_tucker

import tenfold
from tenfold import riemann

READS = {"item", "tolist", "numpy", "__bool__", "__float__", "__int__", "__complex__", "__array__"}
X = add_noise(compute_full_tensor(make_random_tucker((20, 20, 20), (9, 9, 9))), 0.5)
RING = tenfold.tensor_ring(X, 3, max_iter=5).model


def minimize_least_squares(x, method, **limits):
    start = tenfold.tucker(x, 3, method="hosvd").model
    return riemann.minimize(riemann.LeastSquares(x), 2 * start, method, **limits)


@pytest.mark.without_host_offload
@pytest.mark.parametrize(
    ("call", "max_read_count", "factorization_count"),
    [
        (partial(tenfold.tensor_ring, rank=3, method="als"), 1, 0),
        (partial(tenfold.tensor_ring, rank=3, init=RING), 4, 0),
        (partial(tenfold.cp, rank=12, n_init=4), 0.25, 0),
        (partial(tenfold.cp, rank=12, n_init=4, nonnegative=True), 0.25, 0),
        (partial(tenfold.tucker, rank=3), 9, 3),
        (partial(minimize_least_squares, method="adam"), 11, 0),
        (partial(minimize_least_squares, method="cg"), 14, 0),
    ],
)
def test_reads_per_iteration(backend, torch, call, max_read_count, factorization_count):
    class Counting(torch.overrides.TorchFunctionMode):
        reads = 0

        def __torch_function__(self, function, types, arguments=(), options=None):
            self.reads += function.__name__ in READS
            return function(*arguments, **options or {})

    counts = []
    for iterations in (4, 8):
        with Counting() as counter:
            assert call(backend.array(X), tol=0, max_iter=iterations).iterations == iterations
        counts.append(counter.reads)
    # Only a GPU sends small matrices to the host to be factorised.
    offloaded_count = factorization_count if backend.name == "torch-cuda" else 0
    assert 0 < (counts[1] - counts[0]) / 4 <= max_read_count + offloaded_count
