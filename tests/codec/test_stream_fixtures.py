"""Streams of format version 1, which every later release must decode. Never replace one.

`PYTHONPATH=tests python tests/codec/test_stream_fixtures.py` writes those that do not exist yet.
"""

from pathlib import Path

import numpy as np
import pytest
from codec_oracles import assert_within_bound

from tenfold._codec.api import decode, encode

DIRECTORY = Path(__file__).with_name("fixtures")


def create_noise(shape, seed=0):
    """Integers below 256, from a hash that no library's release can change."""
    state = np.arange(seed, seed + np.prod(shape), dtype=np.uint32).reshape(shape)
    for multiplier in 0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35:
        state = (state ^ state >> 15) * np.uint32(multiplier)
    return (state >> 24).astype(np.int64)


def create_waves(shape, noise_divisor=16):
    """Parabolic waves plus noise, in exact arithmetic."""
    total = create_noise(shape) // noise_divisor
    for period in 23, 61, 211:
        phase = sum((k + 1) * index for k, index in enumerate(np.indices(shape))) % (2 * period)
        total += (
            np.where(phase < period, 1, -1) * (phase % period) * (-phase % period) * 8 // period
        )
    return total


def create_patches(shape, threshold):
    """Waves, with strong noise in some blocks of 8 entries a side; these favor lapped bases."""
    is_noisy = create_noise([size // 8 + 1 for size in shape], 77) < threshold
    is_noisy = is_noisy[np.ix_(*(np.arange(size) // 8 for size in shape))]
    return (create_waves(shape) / 8 + is_noisy * (create_noise(shape, 5) - 128) / 4).astype("f4")


def create_low_rank():
    rows, columns = create_noise((24, 2)) - 128, create_noise((20, 2), 999) - 128
    return np.einsum("ir,jr,kr->ijk", rows, rows, columns) / 1024


def create_special():
    x = (create_waves((40, 50)) / 8).astype("f4")
    x[:15, :20], x[30:, :9], x[20, :4] = 1000, np.nan, [np.inf, -np.inf, 1e12, -1e12]
    return np.ma.MaskedArray(x, create_noise(x.shape) < 3)


# For each file: its input, and the arguments of `encode`.
CASES = {
    "lapped-image": (lambda: create_patches((90, 131), 40), {"rmse": 1.0}),
    "corrections": (lambda: create_waves((13, 20, 31)).astype(">i2"), {"atol": 7}),
    "shared-factor": (create_low_rank, {"rmse": 1e-4}),
    "long-signal": (lambda: create_waves((3001,)) / 8, {"atol": 1.5, "chunks": (1700,)}),
    "special-values": (create_special, {"atol": 0.8}),
    "prediction": (lambda: (create_waves((50, 60)) // 200 / 4).astype("f2"), {"atol": 0.01}),
    "lossless-floats": (lambda: create_waves((9, 11)) / 7, {"atol": 0}),
    "raw": (lambda: create_noise((40,)).astype("u1"), {"atol": 0}),
    "constant": (lambda: np.full((3, 1, 2, 2, 2, 2, 2), 2**64 - 1, "u8"), {"rmse": 0}),
    "gaps": (lambda: (create_noise((90, 90)) < 1).astype("i1") * -3, {"atol": 0}),
    "repeats": (lambda: np.tile(create_noise((9, 11)) // 230, (9, 9)).astype("u1"), {"atol": 0}),
    "patterns": (lambda: (create_noise((900, 901)) < 2).astype("i4"), {"atol": 0}),
    "booleans": (lambda: create_waves((30, 40)) > 0, {"atol": 0}),
    "complex": (lambda: create_waves((20, 30)) / 8 + 1j * create_noise((20, 30)), {"atol": 2}),
    "large-core": (lambda: create_patches((900, 1030), 4), {"rmse": 1.2}),
}


@pytest.mark.parametrize("name", CASES)
def test_fixture_decodes_within_its_bound(name):
    create_input, arguments = CASES[name]
    bound = {kind: value for kind, value in arguments.items() if kind != "chunks"}
    x, y = create_input(), decode(DIRECTORY / f"{name}.tfz")
    assert_within_bound(x.real, y.real, **bound)
    assert_within_bound(x.imag, y.imag, **bound)


if __name__ == "__main__":
    for name, (create_input, arguments) in CASES.items():
        if not (path := DIRECTORY / f"{name}.tfz").exists():
            path.write_bytes(encode(create_input(), **arguments))
