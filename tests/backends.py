"""The array libraries under test."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pytest

from tenfold._backend import get_adapter, to_host

NAMES = ("numpy", "strict", "simulated-gpu", "torch", "torch-cuda", "cupy")
# The last two have no float64. Only tests that ask for `any_backend` run on them.
ALL_NAMES = (*NAMES, "jax", "no-float64")


@dataclass(frozen=True)
class Backend:
    name: str
    xp: Any
    device: Any

    def array(self, values):
        """A copy of host values in this library; in NumPy, a read-only one."""
        values = np.array(values)
        if self.xp is np:
            values.flags.writeable = False
            return values
        return (
            self.xp.asarray(values, device=self.device)
            if self.name != "cupy"
            else self.xp.asarray(values)
        )

    @property
    def has_float64(self):
        return self.name in NAMES

    def model(self, model):
        return model.to(xp=self.xp, device=self.device)

    def host(self, array, dtype=None):
        """A result's values, once it is seen to be in this library, on its device, in `dtype`."""
        sample = self.array(np.zeros(1, dtype=dtype or "float32"))
        assert isinstance(array, np.ndarray | np.generic if self.xp is np else type(sample))
        assert array.device == sample.device
        assert dtype is None or array.dtype == sample.dtype
        return np.asarray(to_host(array))


def load(name):
    if name == "numpy":
        return Backend(name, np, "cpu")
    if name == "jax":
        jax = pytest.importorskip("jax")
        return Backend(name, jax.numpy, jax.devices("cpu")[0])
    if name in ("strict", "no-float64"):
        strict = pytest.importorskip("array_api_strict")
        return Backend(name, strict, strict.Device("device1" if name == "strict" else "no_float64"))
    if name == "simulated-gpu":
        # The branches for an accelerator, on a device whose arrays do not mix with the host's.
        strict = pytest.importorskip("array_api_strict")
        device = strict.Device("device2")
        adapter = get_adapter(strict.asarray(0.0))
        adapter.is_on_accelerator = adapter.can_record_kernel = lambda x: x.device == device
        # Like a graph, this recording keeps the constants of the kernel that it was made from.
        adapter.record_kernel = lambda kernel, arguments: kernel
        return Backend(name, strict, device)
    if name == "cupy":
        cupy = pytest.importorskip("cupy", reason="CuPy is not installed")
        if not cupy.cuda.is_available():
            pytest.skip("CuPy finds no CUDA GPU")
        return Backend(name, cupy, cupy.cuda.Device(0))
    torch = pytest.importorskip("torch")
    if name == "torch-cuda" and not torch.cuda.is_available():
        pytest.skip("PyTorch finds no CUDA GPU")
    return Backend(name, torch, "cuda:0" if name == "torch-cuda" else "cpu")
