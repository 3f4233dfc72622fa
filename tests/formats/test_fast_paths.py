"""The templates give the full parsers' answer for every input, however it is grouped, and are used."""

from random import Random

import cbor2
import numpy as np
import pytest

from ingestd.formats.parser import Parser
from ingestd.simulator.streams import make_stream
from tests.formats.support import FIELDS, encode_loosely, mutate, read_all, regroup, unpack_v2

DECTRIS = ["dectris-v1", "dectris-v2"]
# Where a number grows by a digit or a byte, and the largest that fits.
EDGES = [0, 100, 256, 1000, 65536, 10**6, 2**32, 10**18, 2**63]
APPENDICES = [
    None,
    "free text",
    lambda n: {"monitor": n % 1000 * 7 - 300, "motors": {"x": n % 64 / 8}, "list": [0, n % 30]},
    lambda n: {"monitor": str(n % 10), "note": f"{n % 100:02}"},
    lambda n: f'{{"monitor": {n % 10}}}',
]


def frames_of_many_sizes(seed):
    """Their payloads lie on both sides of 100 and 256 bytes."""
    random = np.random.default_rng(seed)
    return np.stack([random.poisson(mean, (16, 20)) for mean in (0, 0.02, 0.3, 40, 900)]).astype("u2")


def random_series(format, random):
    stream = make_stream(
        format,
        frames_of_many_sizes(random.randrange(9))[: random.choice([1, 5])],
        random.choice(["bslz4", "lz4", "none"]),
        series=random.choice([1, 9, 10, 70000]),
        channels=random.choice([1, 2, 3]) if format == "dectris-v2" else 1,
        appendix=random.choice(APPENDICES),
        frame_time=random.choice([1e-3, 1e-7]) if (edge := random.choice(EDGES)) < 2**33 else 0,
    )
    first = max(0, edge - random.randrange(60))
    return [stream.start(), *map(stream.image, range(first, first + 70)), stream.end()]


FAST_READINGS = 3


def assert_same(messages, random, fields=FIELDS):
    expected = read_all([messages], fast=False, fields=fields, decode=True)
    assert read_all([messages], fast=True, fields=fields, margin=64) == expected
    assert read_all(regroup(messages, random), fast=True, fields=fields) == expected
    assert read_all([[message] for message in messages], fast=True, fields=fields) == expected
    assert read_all(regroup(messages, random), fast=False, fields=fields) == expected


@pytest.fixture
def read_fully(monkeypatch):
    """Gains an entry for each message that a parser with its fast paths on reads the slow way."""
    indices, read = [], Parser._read

    def counting(parser, messages, index, events):
        if parser._fast:
            indices.append(index)
        read(parser, messages, index, events)

    monkeypatch.setattr(Parser, "_read", counting)
    return indices


@pytest.mark.parametrize("format", DECTRIS)
@pytest.mark.parametrize("damage", [0, 0.02, 0.2])
def test_random_series(format, damage, read_fully):
    total = 0
    for seed in range(10):
        random = Random(f"{format} {damage} {seed}")
        messages = random_series(format, random) + random_series(random.choice(DECTRIS), random)
        messages = [mutate(message, random) if random.random() < damage else message for message in messages]
        assert_same(messages, random, random.choice([FIELDS, {}]))
        total += FAST_READINGS * len(messages)
    assert len(read_fully) < 0.9 * total


@pytest.mark.parametrize("format", DECTRIS)
def test_each_byte_of_a_header_changed_among_sound_images(format):
    stream = make_stream(
        format, np.ones((1, 2, 4), "u1"), "none", appendix={"monitor": -300, "list": [1.5, 3]}
    )
    sound = [stream.image(number) for number in range(1000, 1022)]
    random, victim = Random(0), sound[11]
    for part, content in enumerate(victim):
        for at in range(len(content)):
            changed = bytearray(content)
            changed[at] = random.choice([*b'0"\\:.e\x18', content[at] ^ 1, content[at] ^ 0x20])
            messages = [*sound[9:11], [*victim[:part], bytes(changed), *victim[part + 1 :]], *sound[12:]]
            expected = read_all([messages], fast=False)
            assert read_all([messages], fast=True, margin=64) == expected, changed
            assert read_all([[message] for message in messages], fast=True) == expected, changed


@pytest.mark.parametrize("seed", range(4))
def test_loosely_encoded_images(seed, read_fully):
    random = Random(seed)
    stream = make_stream("dectris-v2", frames_of_many_sizes(0), channels=2, appendix=APPENDICES[2])
    messages = [
        [
            encode_loosely(
                unpack_v2(stream.image(number)), Random(f"{seed} {number // 20}"), pieces=number < 20
            )
        ]
        for number in range(200)
    ]
    assert_same(messages, random)
    assert len(read_fully) < FAST_READINGS * len(messages)


@pytest.mark.parametrize(
    "value",
    [
        lambda n: cbor2.CBORTag(100, n),
        lambda n: cbor2.CBORTag(1, n),
        lambda n: -(2**64) + n,
        lambda n: 2**64 - 1 - n,
        lambda n: [n],
        lambda n: bool(n % 8),
    ],
)
def test_fields_that_are_not_plain_numbers(value):
    stream = make_stream("dectris-v2", frames_of_many_sizes(0), appendix=lambda n: {"monitor": value(n)})
    assert_same([stream.image(number) for number in range(300, 340)], Random(0))


@pytest.mark.parametrize(
    ("format", "channels", "group"),
    # A lone V1 message is read by the JSON library, which is sooner done than a template.
    [
        ("dectris-v1", 1, 50),
        ("dectris-v1", 1, 1000),
        *(("dectris-v2", n, g) for n in (1, 3) for g in (1, 50, 1000)),
    ],
)
@pytest.mark.parametrize("appendix", [None, lambda n: {"monitor": 1000 + n, "motors": {"x": n / 7}}])
def test_nearly_all_images_take_the_fast_path(format, channels, appendix, group, read_fully):
    stream = make_stream(
        format, frames_of_many_sizes(0)[1:], count=3000, channels=channels, appendix=appendix
    )
    messages = list(stream.messages())
    found = read_all([messages[at : at + group] for at in range(0, 3002, group)], fast=True, margin=64)
    assert [len(events) for events in found.values()] == [2] + [3000] * channels
    assert len(read_fully) < 60
