"""Every format, type and encoding through one daemon that is never restarted."""

import itertools

import numpy as np
import pytest

from ingestd.simulator.streams import FORMATS, make_stream
from tests.harness import Daemon, assert_came_through, assert_stats, random_frames, valid_pixels

TYPES = ["uint8", "uint16", "uint32", "int8", "int16", "int32", "float32"]
DECTRIS = ["dectris-v1", "dectris-v2"]


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    waits = {"idle_timeout": 0.3, "end_wait": 0.1, "frame_fields": {"monitor": "monitor", "x": "motors.x"}}
    with Daemon(tmp_path_factory.mktemp("formats"), input=waits) as running:
        yield running


@pytest.fixture
def run(daemon, series_numbers):
    def run(format, frames, encoding=None, **options):
        stream = make_stream(format, frames, encoding, series=next(series_numbers), **options)
        return daemon.run(list(stream.messages()))

    return run


@pytest.mark.parametrize(
    ("format", "encoding", "dtype"),
    [
        (name, encoding, dtype)
        for name, stream in FORMATS.items()
        for encoding, dtype in itertools.product(stream.encodings, stream.pixel_types)
    ],
)
def test_each_format_encoding_and_type(run, format, encoding, dtype):
    frames = random_frames((101, 203), dtype, 3)
    dialect = {"dialect": "stins"} if format == "array" else {}
    assert_came_through(run(format, frames, encoding, **dialect), frames, format=format)


@pytest.mark.parametrize("dialect", ["array-1.0", "pyzmq"])
def test_streams_without_an_end_close_when_idle(run, dialect):
    frames = random_frames((33, 47), "int16", 5)
    outcome = run("array", frames, dialect=dialect)
    assert_came_through(outcome, frames, format="array")
    assert outcome.counts("reason", "expected", "series") == ("timeout", None, None)
    assert np.isnan(outcome.result("stats")["time"]).all()


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32"])
def test_every_tail_length(run, dtype):
    block = 8192 // np.dtype(dtype).itemsize
    for pixels in [*range(1, 18), *range(block - 1, block + 10), *range(2 * block + 120, 2 * block + 137)]:
        frames = random_frames((1, pixels), dtype, 2, seed=pixels)
        assert_came_through(run("dectris-v2", frames, "bslz4"), frames)


@pytest.mark.parametrize("shape", [(1, 1), (257, 1), (3, 11), (181, 181), (514, 1030)])
@pytest.mark.parametrize("encoding", ["bslz4", "none"])
def test_odd_shapes(run, shape, encoding):
    frames = random_frames(shape, "uint16", 3)
    assert_came_through(run("dectris-v1", frames, encoding), frames)


@pytest.mark.parametrize("block_bytes", [32, 96, 128, 1056, 4096, 16384, 1 << 18, 1 << 22])
@pytest.mark.parametrize("encoding", ["bslz4", "lz4"])
def test_any_block_size(run, block_bytes, encoding):
    frames = random_frames((301, 457), "uint32", 2)
    assert_came_through(run("dectris-v2", frames, encoding, block_bytes=block_bytes), frames)


@pytest.mark.parametrize("encoding", ["bslz4", "lz4"])
def test_noise_that_does_not_compress_and_frames_of_one_value(run, encoding):
    noise = np.random.default_rng(0).integers(0, 2**16, (200, 300), np.uint16)
    frames = np.stack([noise, np.zeros_like(noise), np.full_like(noise, 65535), np.full_like(noise, 0x1234)])
    assert_came_through(run("dectris-v2", frames, encoding), frames)


@pytest.mark.parametrize("format", [*DECTRIS, "array"])
@pytest.mark.parametrize("encoding", ["bslz4", "lz4", "none"])
@pytest.mark.parametrize("dtype", [">u2", ">f4"])
def test_big_endian_pixels(run, format, encoding, dtype):
    frames = random_frames((31, 45), dtype[1:], 2).astype(dtype)
    dialect = {"dialect": "stins"} if format == "array" else {}
    assert_came_through(run(format, frames, encoding, **dialect), frames, format=format)


@pytest.mark.parametrize("format", DECTRIS)
@pytest.mark.parametrize("detail", ["none", "basic", "all"])
@pytest.mark.parametrize("appendix", [None, "free {text"])
def test_header_details_and_appendices(run, format, detail, appendix):
    frames = random_frames((40, 50), "uint16", 4)
    outcome = run(format, frames, header_detail=detail, start_appendix=appendix, appendix=appendix)
    assert_came_through(outcome, frames)
    assert outcome.start["expected"] == (None if (format, detail) == ("dectris-v1", "none") else 4)
    assert outcome.start["metadata"].get("appendix" if format == "dectris-v1" else "user_data") == appendix
    np.testing.assert_allclose(outcome.result("stats")["time"], np.arange(4) * 0.001)


@pytest.mark.parametrize("format", DECTRIS)
def test_each_series_has_its_own_mask(run, format):
    frames = random_frames((40, 50), "uint16", 3)
    for seed in (1, 2, None, 1):
        mask = np.random.default_rng(seed).choice([0, 0, 0, 1, 16, 2**31], (40, 50)) if seed else None
        outcome = run(format, frames, mask=mask)
        assert_stats(
            outcome.result("stats"), frames, valid_pixels(frames) & (True if mask is None else mask == 0)
        )
        assert outcome.result("image")["image"].tobytes() == frames.tobytes()


def test_several_thresholds(run):
    frames = random_frames((40, 50), "uint16", 5)
    outcome = run("dectris-v2", frames, count=300, channels=2)
    for shift, channel in enumerate(["threshold_1", "threshold_2"]):
        assert_came_through(outcome, np.roll(frames, -shift, axis=0), count=300, channel=channel)
        assert outcome.ledger["channels"][channel]["processed"] == 300
    assert outcome.counts("expected", "processed") == (600, 600)


@pytest.mark.parametrize("format", list(FORMATS))
def test_frame_fields(run, format):
    def appendix(frame):
        return {"monitor": frame * 997 - 50} | ({"motors": {"x": frame / 8}} if frame % 7 else {})

    dialect = {"dialect": "stins"} if format == "array" else {}
    result = run(format, random_frames((8, 8), "uint16", 1), count=100, appendix=appendix, **dialect).result(
        "stats"
    )
    numbers = np.arange(100)
    np.testing.assert_array_equal(result["monitor"], numbers * 997 - 50)
    if format != "sls":
        np.testing.assert_array_equal(result["x"], np.where(numbers % 7, numbers / 8, np.nan))


def test_host_decoding_is_logged_once(run, daemon):
    for _ in range(2):
        run("dectris-v1", random_frames((20, 20), "uint16", 3), "lz4")
    assert daemon.log.count("whole-frame lz4 are decoded on the host") == 1


@pytest.mark.parametrize("format", DECTRIS)
@pytest.mark.parametrize("encoding", ["bslz4", "lz4"])
def test_a_corrupt_frame_is_named_and_its_neighbours_are_unharmed(tmp_path, format, encoding):
    frames = random_frames((100, 120), "uint16", 6)
    stream = make_stream(format, frames, encoding)
    payloads = stream.frames.payloads
    payloads[1] = payloads[1][:-9]
    payloads[4] = payloads[4][:16] + b"\xff" * 40 + payloads[4][56:]
    if (format, encoding) == ("dectris-v1", "lz4"):
        payloads[4] = b"\x00\x09\x00" + payloads[4]
    with Daemon(tmp_path) as daemon:
        outcome = daemon.run(stream.messages())
        assert "frame 1 is corrupt" in daemon.log
        assert "frame 4 is corrupt" in daemon.log
    assert outcome.counts("processed", "corrupt", "failed", "complete") == (4, 2, [[1, 1], [4, 4]], False)
    images = outcome.result("image")
    assert images["frame"].tolist() == [0, 2, 3, 5]
    np.testing.assert_array_equal(images["image"], frames[[0, 2, 3, 5]])
    assert_stats(outcome.result("stats"), images["image"], valid_pixels(images["image"]))
