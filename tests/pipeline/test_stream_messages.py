"""A side stream's messages give the numbers that Python's json gives, or a cause."""

import json
import math
from random import Random

import numpy as np
import pytest

from ingestd.pipeline.streams.messages import PAGE_FRAMES, parse_messages


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        *((text, "not a JSON object") for text in (b"", b"[1]", b"[" * 100_000, b'{"frame": [1,], "x": 1}')),
        (b'{"x": 1}', "no `frame`"),
        (b'{"frame": 1}', "none of x, y"),
        *(
            (b'{"frame": %s, "x": 1}' % frame, "`frame` is not a whole number")
            for frame in (b"1.5", b"-1", b"1e30", b"null", b"true", b'""', b"[[1]]", b"{}")
        ),
        *(
            (b'{"frame": [1], "x": 1, "y": %s}' % value, "`y` is not a number")
            for value in (b'"1"', b"[[1]]", b"{}", b"9" * 400)
        ),
        (b'{"frame": 1, "x": [1, 2]}', "`x` has 2 values, and `frame` has 1"),
        (b'{"frame": 1, "x": 1, "series": []}', "`series` is not a whole number"),
    ],
    ids=lambda value: value[:40].decode() if isinstance(value, bytes) else "",
)
def test_a_malformed_message_is_left_out_with_its_cause(message, cause):
    texts = [b'{"frame": 7, "x": 1, "y": 2}', message, b'{"frame": 8, "y": 4}']
    [block], [given] = parse_messages(texts, ["x", "y"])
    assert cause in given
    assert block.frames.tolist() == [7, 8]
    np.testing.assert_array_equal(block.values, [[1, np.nan], [2, 4]])


def test_messages_as_scripts_write_them():
    text = b'{"frame": [0.0, "1", 2e0], "x": [NaN, null, true], "series": "4", "note": {}}\n'
    [block], causes = parse_messages([text, b'{"frame": [], "x": []}'], ["x", "y"])
    assert (block.series, block.frames.tolist(), causes) == (4, [0, 1, 2], [])
    np.testing.assert_array_equal(block.values, [[np.nan, np.nan, 1], [np.nan] * 3])


def test_the_densest_message_has_room():
    blocks, causes = parse_messages([b'{"frame":[%s0],"x":null}' % (b"0," * 999)], ["x"])
    assert (len(list(blocks)), causes) == (1000, [])


@pytest.mark.parametrize("seed", range(3))
def test_random_messages(seed):
    random, messages = Random(seed), []

    def value():
        scaled = random.uniform(-1, 1) * 10 ** random.randrange(-9, 20)
        return random.choice([scaled, round(scaled, 3), round(scaled), -math.inf, math.nan])

    for _ in range(200):
        first, count = random.choice([0, 1000, 2**62]), random.choice([0, 1, 100])
        frames = list(range(first, first + count))
        columns = {name: [value() for _ in frames] for name in ("größe", "x")}
        messages.append({"series": random.choice([None, 0, 2**60 + 1]), "frame": frames} | columns)
    texts = [json.dumps(one, indent=random.choice([None, 1])).encode() for one in messages]
    blocks, causes = parse_messages(texts, ["x", "größe"])
    blocks = list(blocks)
    assert not causes
    assert [(block.series, frame) for block in blocks for frame in block.frames.tolist()] == [
        (one["series"], frame) for one in messages for frame in one["frame"]
    ]
    expected = [[float(value) for one in messages for value in one[name]] for name in ("x", "größe")]
    np.testing.assert_array_equal(np.hstack([block.values for block in blocks]), expected)
    for block in blocks:
        assert (np.diff(block.frames) > 0).all() and len(set(block.frames // PAGE_FRAMES)) == 1
