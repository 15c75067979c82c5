"""The codec's parts against their definitions."""

import itertools

import numpy as np
import pytest

from tenfold._codec.bases import Basis, transform_pyramid
from tenfold._codec.bits import BitReader, BitWriter
from tenfold._codec.infill import fill_smoothly
from tenfold._codec.integer_arrays import read_array, write_array
from tenfold._codec.statistics import summarize_values
from tenfold._codec.trellis import NEXT_STATE, quantize_lanes


@pytest.mark.parametrize(("length", "block_count"), [(9, 1), (37, 5), (6, 6), (531, 17)])
def test_bases_are_orthonormal(length, block_count):
    vectors = np.triu(np.random.default_rng(0).integers(-3, 4, (4, length)))
    basis = Basis(length, block_count, vectors if block_count == 1 else None)
    rows = basis.analyze(np.eye(length), 0)
    np.testing.assert_allclose(rows.T @ rows, np.eye(length), atol=1e-12)
    np.testing.assert_allclose(basis.synthesize(rows, 0), np.eye(length), atol=1e-12)


def test_pyramid_is_orthonormal():
    x = np.random.default_rng(0).standard_normal((2, 37, 18))
    coefficients = transform_pyramid(x, [1, 2], inverse=False)
    assert np.linalg.norm(coefficients) == pytest.approx(np.linalg.norm(x))
    np.testing.assert_allclose(transform_pyramid(coefficients, [1, 2], inverse=True), x, atol=1e-12)


def test_viterbi_search_finds_the_best_of_all_paths():
    magnitudes = (np.random.default_rng(0).integers(64, 400, (8, 3)) + 0.5) / 16
    _, _, errors = quantize_lanes(magnitudes, np.zeros((8, 3), np.uint8), 1.0, 0.0)
    indices, best = np.arange(20), np.full(3, np.inf)
    for parities in itertools.product([0, 1], repeat=8):
        state, total = 0, 0
        for row, parity in zip(magnitudes, parities, strict=True):
            points = 2 * indices[parity::2] - state % 2
            total += np.min((row[:, None] - points) ** 2, axis=1)
            state = NEXT_STATE[state, parity]
        best = np.minimum(best, total)
    np.testing.assert_allclose(errors, best, atol=0.05)


def encode_integers(array):
    writer = BitWriter()
    write_array(writer, array)
    np.testing.assert_array_equal(read_array(BitReader(writer.to_bytes()), array.shape), array)
    return writer.bit_count


@pytest.mark.parametrize(("scale", "slack"), [(0.15, 1.06), (1, 1.02), (300, 1.02)])
def test_integers_take_about_their_entropy(scale, slack):
    array = np.rint(np.random.default_rng(0).laplace(0, scale, (200, 300))).astype(np.int32)
    counts = np.unique_counts(array).counts
    assert encode_integers(array) < slack * np.sum(counts * np.log2(array.size / counts))


def test_integers_of_every_bit_length_survive():
    powers = np.int64(1) << np.arange(63)
    encode_integers(np.concatenate([powers, powers - 1, -powers, [2**63 - 1, -(2**63)]]))
    encode_integers(np.concatenate([np.zeros(3000, np.int64), [-(2**63), 1, -1, 2**63 - 1]]))


def test_large_sparse_array_takes_about_its_entropy():
    array = np.rint(np.random.default_rng(0).laplace(0, 0.25, (900, 901))).astype(np.int16)
    counts = np.unique_counts(array).counts
    assert encode_integers(array) < 1.05 * np.sum(counts * np.log2(array.size / counts))


def test_infill_follows_a_plane():
    x = np.add.outer(np.arange(30.0), np.arange(30.0))
    missing = np.zeros(x.shape, bool)
    missing[10:16, 12:19] = True
    assert np.abs(fill_smoothly(np.where(missing, 0, x), missing) - x).max() < 2


def test_summaries_merge_without_cancellation():
    x = 1e9 + np.random.default_rng(0).standard_normal(100_000)
    summary = summarize_values(x[:70_000]) + summarize_values(np.append(x[70_000:], np.nan))
    assert (summary.count, summary.minimum, summary.maximum) == (len(x), x.min(), x.max())
    assert summary.std == pytest.approx(x.std(), rel=1e-6)
