"""Senders that bend their format. Where the meaning is clear, the result is the clean one."""

import json
from random import Random

import cbor2
import numpy as np
import pytest

from ingestd.simulator.streams import make_stream
from tests.formats.support import SELF_DESCRIBED, encode_loosely, unpack_v2
from tests.harness import Daemon, assert_stats, random_frames, valid_pixels

# Several blocks a frame, and enough frames for the fast paths.
FRAMES = random_frames((70, 131), "uint16", 3)
MASK = np.random.default_rng(0).random(FRAMES.shape[1:]) < 0.2
COUNT = 30


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("bent")) as running:
        yield running


@pytest.fixture
def stream_of(series_numbers):
    def stream_of(format, frames=FRAMES, encoding=None, **options):
        return make_stream(
            format, frames, encoding, count=COUNT, series=next(series_numbers), mask=MASK, **options
        )

    return stream_of


@pytest.fixture
def assert_clean(daemon):
    def assert_clean(messages, unreadable=0):
        before = daemon.status()["counters"]
        outcome = daemon.run(messages)
        assert outcome.counts("expected", "processed", "complete") == (COUNT, COUNT, True)
        frames, stats = FRAMES[np.arange(COUNT) % len(FRAMES)], outcome.result("stats")
        np.testing.assert_array_equal(outcome.result("image")["image"], frames)
        assert_stats(stats, frames, valid_pixels(frames) & ~MASK)
        np.testing.assert_allclose(stats["time"], np.arange(COUNT) * 0.001)
        after = daemon.status()["counters"]
        assert (after["series"], after["unreadable"]) == (
            before["series"] + 1,
            before["unreadable"] + unreadable,
        )

    return assert_clean


def with_json_changed(messages, change):
    """`change` makes the bytes of a part from its object."""
    return [[change(json.loads(p)) if p.startswith(b'{"') else p for p in message] for message in messages]


def dump(content, **options):
    return json.dumps(content, **options).encode()


def without(content, *keys):
    return {key: value for key, value in content.items() if key not in keys}


@pytest.mark.parametrize("format", ["dectris-v1", "dectris-v2"])
@pytest.mark.parametrize("appendix", [None, "free text"])
def test_header_and_first_image_in_one_message(stream_of, assert_clean, format, appendix):
    start, first, *rest = stream_of(format, start_appendix=appendix, appendix=appendix).messages()
    assert_clean([start + first, *rest])


@pytest.mark.parametrize("cuts", [*([cut] for cut in range(1, 9)), range(1, 9)], ids=str)
def test_a_header_split_over_several_messages(stream_of, assert_clean, cuts):
    start, *rest = stream_of("dectris-v1", start_appendix={"sample": 7}).messages()
    assert_clean([*(start[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)), *rest])


CHUNK_HEADERS = {
    "absent": lambda chunk: chunk[12:],
    "zeroed": lambda chunk: bytes(12) + chunk[12:],
    "block size 0": lambda chunk: chunk[:8] + bytes(4) + chunk[12:],
    "total 0": lambda chunk: bytes(8) + chunk[8:],
}


@pytest.mark.parametrize("format", ["dectris-v1", "dectris-v2"])
@pytest.mark.parametrize("header", CHUNK_HEADERS)
@pytest.mark.parametrize("bent", [(0, 1, 2), (1,)], ids=["all frames", "some frames"])
def test_bitshuffle_chunk_headers(stream_of, assert_clean, format, header, bent):
    stream = stream_of(format)
    for index in bent:
        stream.frames.payloads[index] = CHUNK_HEADERS[header](stream.frames.payloads[index])
    assert_clean(stream.messages())


JSON_HABITS = {
    "empty hashes": lambda part: dump(part | {"hash": ""} if "hash" in part else part),
    "no hash or size": lambda part: dump(without(part, "hash", "size")),
    "no header_detail": lambda part: dump(without(part, "header_detail")),
    "no series in images": lambda part: dump(without(part, "series") if "frame" in part else part),
    "keys in reverse": lambda part: dump(dict(reversed(part.items()))),
    "unknown keys": lambda part: dump({"extra": {"frame": 99, "size": [1]}} | part | {"nan": float("nan")}),
    "indented": lambda part: b"\n " + dump(part, indent=2) + b"\n",
    "closing NUL": lambda part: dump(part) + b"\0",
    "Latin-1": lambda part: b'{"unit": "\xc5", ' + dump(part)[1:],
    "frame as a float": lambda part: dump(
        part | {"frame": float(part["frame"])} if "frame" in part else part
    ),
    "a third axis": lambda part: dump(part | {"shape": [*part["shape"], 1]} if "shape" in part else part),
}


@pytest.mark.parametrize("habit", JSON_HABITS)
def test_json_habits(stream_of, assert_clean, habit):
    assert_clean(with_json_changed(stream_of("dectris-v1").messages(), JSON_HABITS[habit]))


CBOR_HABITS = {
    "no magic": cbor2.dumps,
    "keys in reverse": lambda item: SELF_DESCRIBED + cbor2.dumps(dict(reversed(item.items()))),
    "unknown keys": lambda item: cbor2.dumps(
        {7: b"?", "spots": [{"x": 1.5}], "t": cbor2.CBORTag(999, 0)} | item
    ),
    "indefinite lengths": lambda item: encode_loosely(item, Random(1), pieces=False),
    "strings in pieces": lambda item: encode_loosely(item, Random(item.get("image_id", 0))),
    "a bare end": lambda item: cbor2.dumps(without(item, "series_unique_id") if len(item) == 3 else item),
    "a mask with no channel": lambda item: cbor2.dumps(
        item | {"pixel_mask": item["pixel_mask"]["threshold_1"]} if "pixel_mask" in item else item
    ),
}


@pytest.mark.parametrize("habit", CBOR_HABITS)
def test_cbor_habits(stream_of, assert_clean, habit):
    assert_clean([[CBOR_HABITS[habit](unpack_v2(message))] for message in stream_of("dectris-v2").messages()])


@pytest.mark.parametrize(
    ("format", "unknown", "unreadable"),
    [
        ("dectris-v2", [cbor2.dumps({"type": "calibration", "data": bytes(100)})], 0),
        ("dectris-v1", [b'{"htype": "dstatus-1.0", "series": 1}', b"more"], 2),
    ],
)
def test_unknown_message_types(stream_of, assert_clean, format, unknown, unreadable):
    messages = list(stream_of(format).messages())
    assert_clean([messages[0], unknown, *messages[1:20], unknown, *messages[20:]], unreadable)


@pytest.mark.parametrize("format", ["dectris-v1", "dectris-v2"])
@pytest.mark.parametrize("encoding", ["bslz4", "none"])
def test_big_endian_pixels(stream_of, assert_clean, format, encoding):
    assert_clean(stream_of(format, FRAMES.astype(">u2"), encoding).messages())


def test_column_major_pixels(stream_of, assert_clean):
    stream = stream_of("dectris-v2", FRAMES.transpose(0, 2, 1))
    messages = list(map(unpack_v2, stream.messages()))
    for image in messages[1:-1]:
        image["data"]["threshold_1"] = cbor2.CBORTag(
            1040, [MASK.shape, image["data"]["threshold_1"].value[1]]
        )
    assert_clean([[cbor2.dumps(message)] for message in messages])


def test_a_header_that_stops_before_its_mask_is_not_a_whole_start(daemon, stream_of):
    start, *rest = stream_of("dectris-v1").messages()
    outcome = daemon.run([start[:4], *rest])
    assert outcome.counts("processed", "started", "complete") == (COUNT, False, False)
    assert "the header ended before its mask" in daemon.log
