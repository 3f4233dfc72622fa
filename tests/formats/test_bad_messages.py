"""Messages that cannot be understood are counted and named, and cost nothing but themselves."""

import json
import re
import sys
from random import Random

import cbor2
import numpy as np
import pytest

from ingestd.simulator.streams import make_stream
from tests.formats.support import mutate, unpack_v2
from tests.harness import Daemon, assert_came_through, random_frames

FRAMES = random_frames((70, 131), "uint16", 3)
# Each test looks for its own cause in the log, so the daemon that they share must not ration its lines.
LOGGING_EVERYTHING = [
    sys.executable,
    "-c",
    "from ingestd.util.logs import RateLimitedLog; RateLimitedLog.__init__.__defaults__ = (0.0, 1); "
    "from ingestd.cli.main import main; main()",
]


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("bad"), command=LOGGING_EVERYTHING) as running:
        yield running
        assert running.status()["counters"]["late"] == 0
        assert running.status()["connections"][0]["connects"] == 1


@pytest.fixture
def stream_of(series_numbers):
    def stream_of(format, encoding=None, **options):
        dialect = {"dialect": "stins"} if format == "array" else {}
        return make_stream(format, FRAMES, encoding, series=next(series_numbers), **dialect, **options)

    return stream_of


def json_part(index, **changes):
    def damage(message):
        part = json.dumps(json.loads(message[index]) | changes).encode()
        return [*message[:index], part, *message[index + 1 :]]

    return damage


def payload(change):
    """Stream V1's, with a header that is honest about its size."""
    return lambda m: json_part(1, size=len(change(m[2])))([*m[:2], change(m[2]), *m[3:]])


def v2_image(**changes):
    return lambda message: [cbor2.dumps(unpack_v2(message) | changes)]


def v2_pixels(content=None, shape=FRAMES.shape[1:], tag=69):
    pixels = cbor2.CBORTag(tag, FRAMES[1].tobytes() if content is None else content)
    return v2_image(data={"threshold_1": cbor2.CBORTag(40, [shape, pixels])})


def compressed(algorithm, modifier, content):
    return cbor2.CBORTag(56500, [algorithm, modifier, content])


CORRUPT = [
    ("dectris-v1", payload(lambda p: p[:-20]), "ends before its last block"),
    ("dectris-v1", payload(lambda p: p + b"more"), "does not end where its blocks do"),
    ("dectris-v1", payload(lambda p: b""), "0 compressed bytes cannot hold"),
    ("dectris-v1", payload(lambda p: p[:16] + b"\xff" * 40 + p[56:]), "block is damaged"),
    ("dectris-v1", payload(lambda p: p[:12] + b"\xff" * 4 + p[16:]), "ends before its last block"),
    ("dectris-v1", payload(lambda p: p[:4] + b"\x7f" + p[5:]), "the chunk holds"),
    ("dectris-v1", payload(lambda p: p[:11] + b"\x01" + p[12:]), "block size 8193"),
    ("dectris-v1", json_part(1, size=10**12), "where its header says 1000000000000"),
    ("dectris-v1", json_part(1, shape=[131, 71]), "where its shape and type need"),
    ("dectris-v1", json_part(1, shape=[16000, 16000]), "cannot hold a frame of 512000000"),
    ("dectris-v1", json_part(1, shape=[2**40, 2**40]), "over the limit of 512 MiB"),
    ("dectris-v1", json_part(1, shape=[-131, -70]), "not a list of positive whole numbers"),
    ("dectris-v1", json_part(1, shape=[131, 35, 2]), "more than two dimensions"),
    ("dectris-v1", json_part(1, type="float64"), "float64 pixels are not supported"),
    ("dectris-v1", json_part(1, encoding="jpeg\nforged line"), "'jpeg?forged line' is not supported"),
    ("dectris-v1", lambda m: m[:2], "only 2 of its 4 parts"),
    ("dectris-v1", lambda m: [m[0], m[1][:-5], *m[2:]], "not JSON"),
    ("dectris-v1", lambda m: [m[0], b"[" * 100_000, *m[2:]], "nested more than 64 deep"),
    ("dectris-v2", lambda m: [m[0][:-100]], "cut short"),
    ("dectris-v2", lambda m: [m[0] + b"\0"], "bytes follow"),
    ("dectris-v2", lambda m: [m[0][: m[0].index(b"ddata") + 5] + b"\x81" * 100_000], "nested more than 64"),
    ("dectris-v2", lambda m: [v2_image()(m)[0].replace(b"pseries_unique_id", b"\x63uid")[:-9]], "cut short"),
    ("dectris-v2", v2_image(data={}), "has no `data`"),
    ("dectris-v2", v2_image(data=dict.fromkeys(range(300))), "more than 256 channels"),
    ("dectris-v2", v2_pixels(b"few"), "has 3 bytes where"),
    ("dectris-v2", v2_pixels(shape=[2**63, 2**63]), "over the limit of 512 MiB"),
    ("dectris-v2", v2_pixels(shape=[0, 0]), "positive whole numbers"),
    ("dectris-v2", v2_pixels(tag=76), "tag 76 is no pixel type"),
    ("dectris-v2", v2_pixels(compressed("trpx", 0, bytes(99))), "'trpx' is not supported"),
    ("dectris-v2", v2_pixels(compressed("bszstd", True, bytes(99))), "True bytes is no element size"),
    ("dectris-v2", v2_pixels(compressed("bszstd", 2, b"\0\0\0\4junk" * 9)), "block is damaged"),
    ("array", lambda m: m[:1], "has no pixels"),
    ("array", json_part(0, type="object"), "'object' is unknown"),
    ("sls", lambda m: [m[0], m[1][:-2]], "where its shape and type need"),
    ("sls", json_part(0, bitmode=12), "where its shape and type need"),
    ("sls", json_part(0, bitmode=24), "'uint24' is unknown"),
]


@pytest.mark.parametrize(("format", "damage", "cause"), CORRUPT, ids=[f"{f}: {c}" for f, _, c in CORRUPT])
def test_a_frame_that_can_be_named_is_corrupt(daemon, stream_of, format, damage, cause):
    stream, logged = stream_of(format), len(daemon.log)
    frames = [stream.image(0), damage(stream.image(1)), stream.image(2)]
    outcome = daemon.run(filter(None, [stream.start(), *frames, stream.end()]))
    assert outcome.counts("processed", "corrupt", "failed", "missing") == (2, 1, [[1, 1]], [])
    np.testing.assert_array_equal(outcome.result("image")["image"], FRAMES[[0, 2]])
    assert re.search(f"frame 1 is corrupt: .*{re.escape(cause)}", daemon.log[logged:])


UNREADABLE = {
    "neither JSON nor CBOR but b''": [b""],
    "neither JSON nor CBOR but b'hello'": [b"hello", b"world"],
    "not JSON": [b'{"htype": "dimage-1.0", "fra'],
    "header is nested more than 64": [b'{"a":' * 100_000],
    "over the limit of 16 MiB": [b'{"a": "' + b"x" * (16 << 20) + b'"}'],
    "no known format (keys: ?)": [b'{"\\ud800": 1}'],
    "belongs inside another": [b'{"htype": "dconfig-1.0"}'],
    "the frame -1 is no frame number": [b'{"htype": "dimage-1.0", "frame": -1}'],
    "is no frame number": [cbor2.dumps({"type": "image", "image_id": 2**63})],
    "message is nested more than 64": [b"\xa1\x00" * 100_000],
    "more than 200000 items": [b"\xa1\x00\x9f" + bytes(300_000)],
    "cut short": [b"\xa1\x64data\x5b" + b"\xff" * 8],
    "no `type`": [cbor2.dumps({})],
}


@pytest.mark.parametrize("cause", UNREADABLE)
def test_any_other_message_is_unreadable(daemon, stream_of, cause):
    before, logged = daemon.status()["counters"]["unreadable"], len(daemon.log)
    messages = list(stream_of("dectris-v2").messages())
    assert_came_through(daemon.run([*messages[:2], UNREADABLE[cause], *messages[2:]]), FRAMES)
    assert daemon.status()["counters"]["unreadable"] == before + 1
    assert re.search(f"cannot be read: .*{re.escape(cause)}", daemon.log[logged:])


def test_odd_metadata_is_published_as_strict_json(daemon, stream_of):
    odd = {"nan": float("nan"), "huge": -(10**30), "text": "\ud800", "\udc00": [1, float("inf")]}
    outcome = daemon.run(stream_of("dectris-v1", start_appendix=odd).messages())
    assert outcome.start["metadata"]["appendix"] == {"nan": None, "huge": None, "text": "?", "?": [1, None]}
    odd = {1: b"bytes", b"\xff": cbor2.CBORTag(999, 0), 2.5: -(2**64), None: cbor2.undefined}
    outcome = daemon.run(stream_of("dectris-v2", start_appendix=odd).messages())
    assert outcome.start["metadata"]["user_data"] == dict.fromkeys(["1", "\ufffd", "2.5", "None"])


def test_the_largest_numbers_and_odd_channel_names(daemon):
    largest, names = 2**63 - 1, ['"\n\0', "x" * 1000, ""]
    stream = make_stream("dectris-v2", FRAMES, series=largest, count=largest, channels=names, frame_time=0)
    outcome = daemon.run([stream.start(), stream.image(0), stream.image(largest), stream.end()])
    assert outcome.counts("series", "expected", "processed") == (largest, 3 * largest, 6)
    assert list(outcome.ledger["channels"]) == ['"\n\0', "x" * 256, ""]
    assert outcome.result("stats", "")["frame"].tolist() == [0, largest]


def test_a_start_that_lies_about_the_shape_harms_no_frame(daemon, stream_of):
    for side in (0, 16000, 2**62):
        stream = stream_of("dectris-v2", metadata={"image_size_x": side, "image_size_y": side})
        assert_came_through(daemon.run(stream.messages()), FRAMES)


def test_no_frame_is_processed_past_a_mask_that_does_not_fit(daemon, stream_of):
    outcome = daemon.run(stream_of("dectris-v2", mask=np.ones((131, 70))).messages())
    assert outcome.counts("dropped", "processed") == (3, 0)
    assert "own mask is 131 x 70 but the frames are 70 x 131" in daemon.log


def test_a_flood_of_damage_is_counted_in_full_and_logged_in_part(start_daemon, stream_of):
    daemon, random = start_daemon(input={"end_wait": 0.1, "idle_timeout": 0.1}), Random(0)
    stream = stream_of("dectris-v1", count=500)
    damaged = [m for n in range(500) for m in (stream.image(n)[:2], [b"noise"])]
    assert daemon.run([stream.start(), *damaged, stream.end()]).ledger["corrupt"] == 500
    status = daemon.status()
    assert status["counters"]["unreadable"] == 500
    for line in ("is corrupt", "cannot be read"):
        assert 0 < daemon.log.count(line) <= 10 * (1 + status["uptime_s"] // 10)

    small = random_frames((5, 9), "uint16", 2)
    for series, format in enumerate(["dectris-v1", "dectris-v2", "array", "sls"] * 10):
        stream = make_stream(format, small, count=20, series=series)
        daemon.send([mutate(message, random) for message in stream.messages()])
    daemon.send(make_stream("dectris-v2", FRAMES, series=10**9).messages())
    while (outcome := daemon.next_outcome()).ledger["series"] != 10**9:
        assert outcome.ledger["reason"] in ("end", "superseded", "timeout")
    assert_came_through(outcome, FRAMES)
