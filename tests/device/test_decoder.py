"""The decoder against the bitshuffle library, on sound and on damaged chunks."""

import struct

import h5py
import lz4.block
import numpy as np
import pytest

from ingestd.formats import host_decode
from ingestd.formats.events import Codec, FormatError, make_layout
from ingestd.simulator.compress import compress
from tests.commands import sample
from tests.harness import random_frames
from tests.processing import Analyser, corrupt_frames


@pytest.fixture(scope="module")
def analyser(tmp_path_factory):
    return Analyser(tmp_path_factory.mktemp("decoder"), analyses={"image": {"type": "image"}})


def test_the_bitshuffle_regression_chunks(analyser):
    decoded = 0
    with h5py.File(sample("bitshuffle/regression_0.1.3.h5")) as file:
        for name, dataset in file["compressed"].items():
            original = file["original"][name][()].tobytes()
            _, chunk = dataset.id.read_direct_chunk((0,))
            size = dataset.dtype.itemsize
            dtype = np.dtype(f"u{size if size in (1, 2, 4) else 1}")
            data = analyser.process_chunks(
                [chunk], (1, len(original) // dtype.itemsize), dtype, element_bytes=size
            )
            assert data.result("image")["image"].tobytes() == original, name
            decoded += 1
    assert decoded == 21


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32"])
@pytest.mark.parametrize("block_elements", [8, 40, pytest.param(128, marks=pytest.mark.kernels), 1000, 0])
def test_chunks_from_the_bitshuffle_library(analyser, dtype, block_elements):
    bitshuffle = pytest.importorskip("bitshuffle")
    frames = random_frames((1, 9003 if block_elements in (0, 1000) else 333), dtype, 2)
    header = struct.pack(">QI", frames[0].nbytes, block_elements * frames.itemsize)
    chunks = [header + bitshuffle.compress_lz4(frame, block_elements).tobytes() for frame in frames]
    np.testing.assert_array_equal(
        analyser.process_chunks(chunks, frames.shape[1:], dtype).result("image")["image"], frames
    )
    layout = make_layout(frames.shape[1:], frames.dtype, Codec.BSLZ4)
    np.testing.assert_array_equal(host_decode.decode_chunk(memoryview(chunks[0]), layout), frames[0])


@pytest.mark.kernels
def test_matches_of_every_period_and_alignment(analyser):
    random = np.random.default_rng(0)
    frames = random.integers(0, 256, (44, 1, 4096), np.uint8)
    for frame, period in zip(
        frames[:, 0], [*range(1, 37), 63, 64, 65, 130, 255, 512, 777, 1024], strict=True
    ):
        start = int(random.integers(0, 9))
        for length in (3 * period + 40, 255, 256, 259, 1500):
            length = min(length, 4096 - start)
            frame[start : start + length] = np.resize(frame[start : start + period], length)
            start = min(start + length + 5, 4000)
    chunks = [compress(frame, "lz4-hdf5", 4096) for frame in frames]
    data = analyser.process_chunks(chunks, (1, 4096), "uint8", Codec.LZ4_BLOCKS)
    np.testing.assert_array_equal(data.result("image")["image"], frames)


@pytest.mark.kernels
def test_frames_of_many_blocks_whose_literals_look_like_lengths(analyser):
    random = np.random.default_rng(1)
    words = random.integers(1, 70, (2, 1, 2500)).astype(">u4")
    words[:, :, ::7] = 0
    frames = words.view(np.uint8)
    chunks = [compress(frame, "lz4-hdf5", 64) for frame in frames]
    data = analyser.process_chunks(chunks, frames.shape[1:], "uint8", Codec.LZ4_BLOCKS)
    np.testing.assert_array_equal(data.result("image")["image"], frames)
    longer = bytearray(chunks[0])
    longer[15] += 1
    damaged = [chunks[0], chunks[0][:-1], chunks[0] + bytes(5), bytes(longer), chunks[0][:12] + bytes(3000)]
    data = analyser.process_chunks(damaged, frames.shape[1:], "uint8", Codec.LZ4_BLOCKS)
    assert corrupt_frames(data) == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("dtype", "encoding"), [("uint16", "bslz4"), ("uint32", "bslz4"), ("uint8", "lz4-hdf5")]
)
@pytest.mark.kernels
def test_damage_is_found_or_decodes_as_the_lz4_library_does(analyser, dtype, encoding):
    random = np.random.default_rng(2)
    frame = random_frames((1, 1027), dtype, 1)[0]
    sound = compress(frame, encoding, 512)
    chunks = [sound]
    for _ in range(60):
        damaged = bytearray(sound)
        for position in random.integers(12, len(sound), random.integers(1, 4)):
            damaged[position] = random.choice([0, 15, 255, random.integers(256)])
        chunks += [bytes(damaged), sound[: random.integers(12, len(sound))]]
    chunks += [sound + b"\0", sound]
    codec = Codec.BSLZ4 if encoding == "bslz4" else Codec.LZ4_BLOCKS
    data = analyser.process_chunks(chunks, frame.shape, dtype, codec)
    result = data.result("image")
    images = dict(zip(result["frame"].tolist(), result["image"], strict=True))

    assert set(range(2, len(chunks) - 2, 2)) | {len(chunks) - 2} <= set(corrupt_frames(data))
    np.testing.assert_array_equal([images[0], images[len(chunks) - 1]], [frame, frame])
    compared = 0
    for index, chunk in enumerate(chunks):
        try:
            expected = host_decode.decode_chunk(
                memoryview(chunk), make_layout(frame.shape, frame.dtype, codec)
            )
        except FormatError:
            continue
        # The library reads zeros for a match at offset 0, which the format forbids.
        if index in images:
            np.testing.assert_array_equal(images[index], expected)
            compared += 1
    assert compared > 10


@pytest.mark.parametrize(
    "block",
    [
        b"",
        b"\x10a\x00\x00\x50abcde",
        b"\x10a\x02\x00\x50abcde",
        b"\xf0" + b"\xff" * 30,
        b"\x1fa\x01\x00" + b"\xff" * 30 + b"\x00",
        b"\x10a\x01",
        b"\x1fa\x01\x00\x2c",
        lz4.block.compress(bytes(63), store_size=False),
        lz4.block.compress(bytes(65), store_size=False),
    ],
)
@pytest.mark.kernels
def test_blocks_that_break_the_rules(analyser, block):
    chunk = struct.pack(">QII", 64, 64, len(block)) + block
    data = analyser.process_chunks([chunk], (1, 64), "uint8")
    assert data.results == []
    assert corrupt_frames(data) == [0]


@pytest.mark.parametrize("dtype", ["uint8", ">u2", ">u4"])
@pytest.mark.parametrize("pixels", [1, pytest.param(7, marks=pytest.mark.kernels), 65539])
def test_uncompressed_frames(analyser, dtype, pixels):
    frames = random_frames((1, pixels), np.dtype(dtype).name, 3).astype(dtype)
    data = analyser.process(frames, lost=[1])
    np.testing.assert_array_equal(data.result("image")["image"], frames[[0, 2]])
    assert corrupt_frames(data) == [1]
