import struct

import bitshuffle
import h5py
import hdf5plugin
import lz4.block
import numpy as np
import pytest

from ingestd.simulator.compress import compress
from tests.commands import sample


def noise(size, dtype, top=20):
    return np.random.default_rng(size).integers(0, top, size).astype(dtype)


def decode_with_hdf5(chunk, like, compression):
    with h5py.File("chunk", "w", driver="core", backing_store=False) as file:
        dataset = file.create_dataset("pixels", like.shape, like.dtype, chunks=like.shape, **compression)
        dataset.id.write_direct_chunk((0,), chunk)
        del dataset  # or the read would not go through the filter
        return file["pixels"][()]


@pytest.mark.parametrize("dtype", ["u1", "<u2", ">i2", "<u4", "<f4"])
@pytest.mark.parametrize("block_bytes", [64, 8192])
def test_bslz4_decodes_with_the_reference_library(dtype, block_bytes):
    for size in [*range(8, 18), 8192, 20_003]:
        pixels = noise(size, dtype)
        chunk = compress(pixels, "bslz4", block_bytes)
        assert struct.unpack_from(">QI", chunk) == (pixels.nbytes, block_bytes)
        body, block = np.frombuffer(chunk, np.uint8, offset=12), block_bytes // pixels.itemsize
        np.testing.assert_array_equal(bitshuffle.decompress_lz4(body, (size,), pixels.dtype, block), pixels)


@pytest.mark.parametrize("top", [3, 65536], ids=["compressible", "stored"])
@pytest.mark.parametrize(
    ("encoding", "compression"),
    [("bszstd", hdf5plugin.Bitshuffle(cname="zstd")), ("lz4-hdf5", hdf5plugin.LZ4())],
)
def test_chunks_decode_with_hdf5s_filters(encoding, compression, top):
    pixels = noise(20_003, "u2", top)
    np.testing.assert_array_equal(decode_with_hdf5(compress(pixels, encoding), pixels, compression), pixels)


def test_bare_lz4_has_no_header():
    pixels = noise(5000, ">u2")
    assert lz4.block.decompress(compress(pixels, "lz4"), pixels.nbytes) == pixels.tobytes()


def test_a_block_must_hold_whole_bytes_of_each_bit():
    with pytest.raises(ValueError, match="multiple of 16"):
        compress(noise(100, "u2"), "bslz4", 24)


def test_a_real_frame_compresses_as_the_detector_did():
    real = sample("v1_eiger1_4m/streamfile_12").read_bytes()
    pixels = bitshuffle.decompress_lz4(np.frombuffer(real, np.uint8, offset=12), (2167, 2070), np.dtype("u2"))
    ours = compress(pixels, "bslz4")
    assert (ours[:12], ours[-4:]) == (real[:12], real[-4:])
    assert len(ours) == pytest.approx(len(real), rel=0.02)
