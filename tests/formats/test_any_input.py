"""No message makes the parser raise, differ from the reference, or yield what a header cannot hold."""

import json
from random import Random

import cbor2
import numpy as np
import pytest

from ingestd.formats.events import BadFrame, Unreadable
from ingestd.simulator.streams import FORMATS, make_stream
from tests.formats.senders import adzmq_message, synchronizer_series
from tests.formats.support import assert_as_the_reference, mutate, read_all, unpack_v2

PIXELS = np.arange(2 * 6 * 11, dtype="u2").reshape(2, 6, 11)
ODD_VALUES = [
    *(None, True, -1, 0, 1.5, 1e308, float("nan"), 2**63, 2**64 - 1, -(2**64), "", "x" * 300),
    *([], {}, [[]], [0, 0], [2**40, 2**40], [1] * 100, [1.0, 2.0], {"a": [None]}),
]
ODD_IN_JSON = [*ODD_VALUES, 10**400, "\ud800", [10**400, 10**400]]
ODD_IN_CBOR = [*ODD_VALUES, b"", b"\xff", cbor2.CBORTag(40, 1), cbor2.CBORTag(3000, 4), {b"\xff": 1, 2.5: 1}]


def series(format, encoding=None):
    dialect = {"dialect": "stins"} if format == "array" else {}
    stream = make_stream(format, PIXELS, encoding, mask=PIXELS[0] % 3, appendix={"monitor": 1}, **dialect)
    return list(stream.messages())


def variants(item, values):
    """`item` with each member, at any depth, left out or replaced by each value."""
    yield from values
    if isinstance(item, dict):
        for key, member in item.items():
            yield {other: value for other, value in item.items() if other != key}
            yield from (item | {key: variant} for variant in variants(member, values))
    elif isinstance(item, list):
        for at, member in enumerate(item):
            yield from ([*item[:at], variant, *item[at + 1 :]] for variant in variants(member, values))
    elif isinstance(item, cbor2.CBORTag):
        yield from (cbor2.CBORTag(item.tag, variant) for variant in variants(item.value, values))


def outcome(messages):
    assert_as_the_reference(messages[0])
    return [event for events in read_all([messages], decode=True).values() for event in events]


@pytest.mark.parametrize("format", ["dectris-v1", "array", "sls"])
def test_odd_values_anywhere_in_json(format):
    sound = series(format)
    for message in (sound[0], sound[1], sound[-1]):
        for at, part in enumerate(message):
            for variant in variants(json.loads(part), ODD_IN_JSON) if part.startswith(b"{") else ():
                assert outcome([[*message[:at], json.dumps(variant).encode(), *message[at + 1 :]], sound[1]])


def test_odd_values_anywhere_in_a_synchronizers_messages():
    sound = synchronizer_series(PIXELS[:, None])
    for message in sound:
        for at, part in enumerate(message):
            for variant in variants(json.loads(part), ODD_IN_JSON) if part.startswith(b"{") else ():
                changed = [*message[:at], json.dumps(variant).encode(), *message[at + 1 :]]
                assert outcome([changed, changed, sound[1], sound[-1]])


@pytest.mark.parametrize("encoding", ["", "bslz4", "lz4"])
def test_damage_to_adzmqs_messages(encoding):
    random, sound = Random(0), adzmq_message(np.ones((40, 40), "u2"), 1, encoding, b'"a":nan,"b":"\\"')
    for _ in range(500):
        assert outcome([mutate(mutate(sound, random), random)])


def test_odd_values_anywhere_in_cbor():
    sound = series("dectris-v2")
    for message in (sound[0], sound[1], sound[-1]):
        for variant in variants(unpack_v2(message), ODD_IN_CBOR):
            assert outcome([[cbor2.dumps(variant)], sound[1]])


@pytest.mark.parametrize(
    ("format", "encoding"), [(name, encoding) for name, one in FORMATS.items() for encoding in one.encodings]
)
def test_a_sound_image_is_read_whatever_came_before(format, encoding):
    random, sound = Random(format + encoding), series(format, encoding)
    [(channel, [expected])] = read_all([[sound[1]]]).items()
    for _ in range(100):
        messages = [mutate(message, random) for message in sound]
        assert read_all([[*messages, sound[1]]], decode=True)[channel][-1][1:] == expected[1:]


@pytest.mark.parametrize("key", ["shape", "frame", "compression", "endianness"])
def test_nesting_near_the_interpreters_own_limit(key):
    for depth in [65, *range(850, 1010), 100_000]:
        header = f'{{"type": "uint8", "shape": [1], "{key}": {"[" * depth}{"]" * depth}}}'
        assert outcome([[header.encode(), b"1"]]) == [Unreadable("a header is nested more than 64 deep")]


def test_a_shape_of_a_million_ones_is_refused():
    [bad] = outcome([[json.dumps({"type": "uint8", "shape": [1] * 10**6}).encode(), b"1"]])
    assert isinstance(bad, BadFrame)
    assert "more than two dimensions" in bad.cause
