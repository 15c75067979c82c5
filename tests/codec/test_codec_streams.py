"""Chunks, regions, files, limits, other array libraries, and streams that are not valid."""

import io
import tracemalloc
import zlib

import numpy as np
import pytest
from codec_oracles import assert_within_bound, compute_rmse, create_field

from tenfold._codec import encoded_array
from tenfold._codec.api import EncodedArray, decode, encode, encode_to
from tenfold._codec.bounds import Bound
from tenfold._codec.container import Header, iter_stream_parts

FIELD = create_field((20, 22, 9)).astype("f4")
CHUNKS = (10, 8, 9)


@pytest.fixture(scope="module")
def stream():
    return encode(FIELD, atol=0.05, chunks=CHUNKS)


@pytest.mark.parametrize(
    ("region", "chunk_count"),
    [
        (np.s_[3], 3),
        (np.s_[12:, 9:15], 1),
        (np.s_[..., -1], 6),
        (np.s_[::-3, 21:2:-18, 1::4], 4),
        (np.s_[5:5], 0),
        (np.s_[-1, 0, 2], 1),
    ],
)
def test_region_decodes_only_the_chunks_that_it_touches(stream, region, chunk_count, monkeypatch):
    expected, calls, decode_chunk = decode(stream)[region], [], encoded_array.decode_chunk
    monkeypatch.setattr(
        encoded_array, "decode_chunk", lambda *a: calls.append(a) or decode_chunk(*a)
    )
    np.testing.assert_array_equal(decode(stream, region=region), expected, strict=True)
    assert len(calls) == chunk_count


def test_file_has_the_same_bytes_and_true_statistics(stream, tmp_path):
    statistics = encode_to(FIELD, tmp_path / "x.tfz", atol=0.05, chunks=CHUNKS)
    assert (tmp_path / "x.tfz").read_bytes() == stream
    y = decode(tmp_path / "x.tfz")
    assert statistics.ratio == FIELD.nbytes / len(stream)
    assert statistics.rmse == pytest.approx(compute_rmse(FIELD, y))
    assert statistics.max_error == np.abs(FIELD.astype(float) - y).max()
    assert statistics.psnr == pytest.approx(20 * np.log10(np.ptp(FIELD) / statistics.rmse))
    assert statistics.relative_error == pytest.approx(
        np.linalg.norm(FIELD - y) / np.linalg.norm(FIELD)
    )


def test_header_is_read_without_decoding():
    encode_to(
        np.ma.masked_less(FIELD[0], 0), file := io.BytesIO(), psnr=41.23456, metadata=b"units"
    )
    array = EncodedArray(file.getvalue())
    assert (array.shape, array.dtype, array.is_masked) == ((22, 9), np.float32, True)
    assert (array.bound, array.metadata) == (("psnr", 41.23), b"units")


def test_memory_map_is_streamed_within_the_limit(tmp_path):
    x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", "f8", (1200, 1000), fortran_order=True)
    x[:] = 0
    x[:100, :200] = create_field((100, 200))
    out = np.lib.format.open_memmap(tmp_path / "y.npy", "w+", x.dtype, x.shape)
    decode(encode(x[:40, :40], atol=0.05))
    tracemalloc.start()
    try:
        encode_to(x, tmp_path / "x.tfz", atol=0.05, memory="9MB")
        decode(tmp_path / "x.tfz", out=out, memory="9MB")
        assert tracemalloc.get_traced_memory()[1] < 9e6 < x.nbytes
    finally:
        tracemalloc.stop()
    assert np.abs(out - x).max() <= 0.05
    with pytest.raises(ValueError, match="give region= or out="):
        decode(tmp_path / "x.tfz", memory="9MB")


def test_timeout_leaves_the_earlier_file(tmp_path):
    (path := tmp_path / "x.tfz").write_bytes(b"earlier")
    with pytest.raises(TimeoutError, match="max_time=0 s passed after 0 of 6 chunks"):
        encode_to(FIELD, path, atol=0.05, chunks=CHUNKS, max_time=0)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"earlier"]


def test_threads_encode_the_same_bytes(stream, monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 8)
    assert encode(FIELD, atol=0.05, chunks=CHUNKS) == stream


def test_progress_counts_chunks(stream, capsys):
    decode(stream, progress=True)
    assert "/6" in capsys.readouterr().err


def test_cluster_encodes_the_same_bytes(stream, tmp_path):
    distributed, dask_array = pytest.importorskip("distributed"), pytest.importorskip("dask.array")
    np.save(tmp_path / "x.npy", FIELD)
    sources = dask_array.from_array(FIELD, 7), np.load(tmp_path / "x.npy", mmap_mode="r")
    options = {"processes": False, "n_workers": 1, "protocol": "tcp", "host": "127.0.0.1"}
    # Without an address of its own, the scheduler's HTTP server would listen on every interface.
    scheduler = {"dashboard_address": "127.0.0.1:0", "dashboard": False}
    with distributed.Client(
        dashboard_address=None, scheduler_kwargs=scheduler, **options
    ) as client:
        for x in sources:
            with distributed.get_task_stream(client) as tasks:
                assert encode(x, atol=0.05, chunks=CHUNKS) == stream
            assert sum("encode_chunk" in str(task["key"]) for task in tasks.data) == 6


@pytest.mark.parametrize("shape", [(20, 36, 9), (3, 530)])
def test_arrays_of_each_library(any_backend, shape):
    x = create_field(shape).astype("f4")
    data = encode(any_backend.array(x), atol=0.05)
    y = decode(data, xp=any_backend.xp, device=any_backend.device)
    assert_within_bound(x, any_backend.host(y, "float32"), atol=0.05)
    assert len(data) == pytest.approx(len(encode(x, atol=0.05)), rel=0.1)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({}, ValueError, "exactly one of atol"),
        ({"atol": 1, "rmse": 1}, ValueError, "not atol=1 and rmse=1"),
        ({"atol": -1}, ValueError, "atol must be at least 0"),
        ({"rmse": float("nan")}, ValueError, "rmse must be"),
        ({"ratio": "2"}, TypeError, "ratio must be a real number"),
        ({"atol": 1, "chunks": (2,)}, ValueError, "chunks must give 3 sizes"),
        ({"atol": 1, "chunks": (20, 22, 9), "memory": 100_000}, ValueError, "memory is 100 kB"),
        ({"atol": 1, "x": FIELD.astype("m8[s]")}, TypeError, "not timedelta64"),
        ({"atol": 1, "x": np.float32(1)}, ValueError, "at least one dimension"),
    ],
)
def test_wrong_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        encode(**{"x": FIELD} | arguments)


@pytest.mark.parametrize("chunks", [None, (3, 9)])
def test_every_truncation_and_bit_flip_is_refused(chunks):
    data = encode(np.repeat([1.0, 2.0], 27).reshape(6, 9), atol=0.1, chunks=chunks)
    flips = [(int.from_bytes(data) ^ 1 << bit).to_bytes(len(data)) for bit in range(8 * len(data))]
    for altered in [*flips, *(data[:size] for size in range(len(data))), data + b"\0"]:
        with pytest.raises(ValueError, match=r"corrupt|not a tenfold stream"):
            decode(altered)


def test_swapped_chunks_are_refused():
    header = Header((2,), np.dtype("u1"), (1,), Bound("atol", 0))
    head, first, second = iter_stream_parts(header, [b"\x2c\0", b"\x4c\0"])
    assert decode(head + first + second).tolist() == [1, 2]
    with pytest.raises(ValueError, match="checksum of chunk 0"):
        decode(head + second + first)


@pytest.mark.parametrize("chunks", [(10**6, 10**6), (1000, 1000)])
def test_huge_shape_is_refused_before_memory_is_spent(chunks):
    header = Header((10**6, 10**6), np.dtype("f8"), chunks, Bound("atol", 1))
    with pytest.raises(ValueError, match="corrupt"):
        decode(b"".join(iter_stream_parts(header, [b"\x0c" + bytes(8)])))


@pytest.mark.parametrize("bound", [{"atol": 0.05}, {"rmse": 0.05}, {"atol": 1e-5}, {"atol": 0}])
def test_fuzzed_payload_with_a_valid_checksum_raises_only_value_error(bound):
    x = np.where(FIELD > 1.5, np.nan, FIELD)[:8, :10]
    data, generator, refused_count = encode(x, **bound)[:-4], np.random.default_rng(0), 0
    for _ in range(25):
        altered = bytearray(data)
        altered[generator.integers(12, min(len(data), 90))] ^= generator.integers(1, 256)
        try:
            y = decode(altered + zlib.crc32(altered).to_bytes(4, "little"))
        except ValueError as error:
            refused_count += "corrupt" in str(error)
        else:
            assert (y.shape, y.dtype) == (x.shape, x.dtype)
    assert refused_count > 5
