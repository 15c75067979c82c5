"""The driver of ring sweeps gives the same iterates in a batch, in a queue and with padding."""

import numpy as np
import pytest
from oracles import add_noise, compute_full_tensor, compute_relative_error, make_random_ring

from tenfold import TensorRing
from tenfold._decomposition.ring.descent import Descent
from tenfold._decomposition.ring.runner import BestState, SweepRunner
from tenfold._decomposition.ring.targets import DenseTarget
from tenfold._models.ring import pad_core
from tenfold._solver.monitor import Monitor

STRENGTHS = np.geomspace(1, 0.01, 25).tolist()


def run_descent(x, rings, expected_strength_count):
    target = DenseTarget(x)
    runner = SweepRunner(target, Monitor(), TensorRing, float, 2.0**-52, False, BestState())
    descent = Descent(runner, [target.create_state(cores) for cores in rings], is_penalized=True)
    for index in range(len(STRENGTHS)):
        assert descent.run_sweep(STRENGTHS[index : index + expected_strength_count])
    return descent.states


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize("shape", [(6, 5, 7), (4, 5, 3, 4)])
def test_queued_batch_of_padded_rings_equals_single_sweeps(backend, shape, dtype):
    x = add_noise(compute_full_tensor(make_random_ring(shape, 2, seed=9, dtype=dtype)), 0.1)
    all_bonds = [(2,) * len(shape), (3, 1, *[2] * (len(shape) - 2)), (3,) * len(shape)]
    starts = [make_random_ring(shape, bonds, dtype=dtype).cores for bonds in all_bonds]
    padded = [[backend.array(pad_core(core, 3, 3)) for core in cores] for cores in starts]
    batch = run_descent(backend.array(x), padded, len(STRENGTHS))
    for cores, state in zip(starts, batch, strict=True):
        (expected,) = run_descent(x, [cores], 1)
        ring = TensorRing([backend.host(core) for core in state.cores])
        assert (
            compute_relative_error(
                compute_full_tensor(TensorRing(expected.cores)), compute_full_tensor(ring)
            )
            < 1e-6
        )
        assert state.squared_error == pytest.approx(
            np.linalg.norm(x - compute_full_tensor(ring)) ** 2
        )
        assert state.sensitivity == pytest.approx(TensorRing(expected.cores).sensitivity(), 1e-5)
