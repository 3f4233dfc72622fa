"""The compiled scanner gives the reference parsers' answer for every image, however messages are grouped."""

import json
from random import Random

import cbor2
import numpy as np
import pytest

from ingestd.formats.events import Frames
from ingestd.formats.parser import Parser
from ingestd.receive.scanner import Scanner
from ingestd.simulator.streams import make_stream
from tests.formats.reference.images import Image
from tests.formats.senders import adzmq_message, synchronizer_series
from tests.formats.support import (
    FIELDS,
    assert_as_the_reference,
    encode_loosely,
    lay_out,
    mutate,
    read_all,
    regroup,
    unpack_v2,
)

FORMATS = ["dectris-v1", "dectris-v2", "array", "sls"]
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
        random.choice(["bslz4", "lz4", "none"]) if format != "sls" else None,
        series=random.choice([1, 9, 10, 70000]),
        channels=random.choice([1, 2, 3]) if format == "dectris-v2" else 1,
        appendix=random.choice(APPENDICES if "dectris" in format else APPENDICES[2:4]),
        frame_time=random.choice([1e-3, 1e-7]) if (edge := random.choice(EDGES)) < 2**33 else 0,
    )
    first = max(0, edge - random.randrange(60))
    return list(filter(None, [stream.start(), *map(stream.image, range(first, first + 70)), stream.end()]))


def assert_same(messages, random, fields=FIELDS):
    """Returns how many frames the reference has read."""
    expected = read_all([[message] for message in messages], fields=fields, decode=True)
    assert read_all([messages], fields=fields, margin=64) == expected
    assert read_all(regroup(messages, random), fields=fields) == expected
    answers = (assert_as_the_reference(message, fields) or () for message in messages)
    return sum(isinstance(one, Image) for answer in answers for one in answer)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("damage", [0, 0.05, 0.7])
def test_random_series(format, damage):
    frames = 0
    for seed in range(8):
        random = Random(f"{format} {damage} {seed}")
        messages = random_series(format, random) + random_series(random.choice(FORMATS), random)
        messages = [mutate(message, random) if random.random() < damage else message for message in messages]
        frames += assert_same(messages, random, random.choice([FIELDS, {}]))
    assert frames > 400


def examples():
    pixels, appendix = np.ones((2, 2, 4), "u1"), {"monitor": -300, "list": [1.5, 3]}
    for format in FORMATS:
        yield make_stream(format, pixels, "none", appendix=appendix).image(1000)
    yield make_stream("dectris-v2", pixels, channels=2, appendix=json.dumps(appendix)).image(7)
    yield synchronizer_series(pixels[:, None])[1]
    yield adzmq_message(pixels[0], 3, attributes=b'"a":nan,"monitor":\x07,"b":"c:\\"')


@pytest.mark.parametrize("sound", list(examples()), ids=[*FORMATS, "channels", "synchronizer", "adzmq"])
def test_each_byte_of_a_header_changed_and_each_truncation(sound):
    random, fields = Random(0), FIELDS | {"f": "ndattr.monitor"}
    assert isinstance(assert_as_the_reference(sound, fields)[0], Image)
    for part, content in enumerate(sound):
        for at in range(len(content)):
            bytes_ = [random.choice(b'0"\\:.e\x18,-'), content[at] ^ 1, content[at] ^ 0x20]
            for changed in (
                content[:at],
                *(content[:at] + bytes([one]) + content[at + 1 :] for one in bytes_),
            ):
                assert_as_the_reference([*sound[:part], changed, *sound[part + 1 :]], fields)


@pytest.mark.parametrize("seed", range(4))
def test_loosely_encoded_images(seed):
    stream = make_stream("dectris-v2", frames_of_many_sizes(0), channels=2, appendix=APPENDICES[2 + seed % 3])
    messages = [
        [
            encode_loosely(
                unpack_v2(stream.image(number)), Random(f"{seed} {number // 5}"), pieces=number < 100
            )
        ]
        for number in range(200)
    ]
    assert assert_same(messages, Random(seed)) == 400


@pytest.mark.parametrize(
    "value",
    [
        *(
            cbor2.CBORTag(100, 5),
            cbor2.CBORTag(1, 5),
            -(2**64),
            2**64 - 1,
            -(2**53) - 2,
            [5],
            True,
            None,
            b"5",
        ),
        *(
            0.5,
            -0.0,
            65504.0,
            2.0**-24,
            1e5,
            0.1,
            float("inf"),
            float("nan"),
            " 1e3\n",
            "-inf",
            "0x10",
            "1,5",
            "",
        ),
    ],
    ids=repr,
)
def test_cbor_fields_of_every_kind(value):
    image = unpack_v2(make_stream("dectris-v2", frames_of_many_sizes(0)).image(0))
    for canonical in (False, True):
        encoded = cbor2.dumps(image | {"user_data": {"monitor": value}}, canonical=canonical)
        assert isinstance(assert_as_the_reference([encoded])[0], Image)


@pytest.mark.parametrize(
    "appendix",
    [
        *(
            b'{"monitor": %s}' % number
            for number in (b"-0.0", b"1E+2", b"1e-400", b"1e400", b"9007199254740993")
        ),
        *(b'{"monitor": %s}' % word for word in (b"NaN", b"-Infinity", b"false", b"null", b'"\\u0031\\t"')),
        *(b'{"monitor": %s}' % wrong for wrong in (b"01", b"1.", b".5", b"+1", b"1e", b"-", b"nan", b"1,")),
        rb'{"mon\u0069tor": 1, "gr\u00f6\u00dfe \ud83d\ude00 \u20ac": 2}',
        '{"größe 😀 €": 3}'.encode(),
        b'{"monitor": 1, "monitor": 2}',
        b'\xef\xbb\xbf {"monitor": 1} \n\0\0',
        b'{"monitor": 1, "latin": "\xb5m"}',
        rb'"{\"monitor\": 4}"',
        b"+5",
    ],
)
def test_json_fields_of_every_kind(appendix):
    image = make_stream("dectris-v1", frames_of_many_sizes(0)).image(0)
    fields = {"a": "monitor", "b": "größe 😀 €", "c": "appendix"}
    assert isinstance(assert_as_the_reference([*image, appendix], fields)[0], Image)


def test_decimal_fields_are_rounded_as_python_rounds_them():
    random = Random(0)
    texts = [
        f"{random.uniform(-1, 1) * 10 ** random.randrange(12):.{random.randrange(16)}f}" for _ in range(5000)
    ]
    stream = make_stream("dectris-v1", frames_of_many_sizes(0)[1:], count=len(texts))
    messages = [[*stream.image(at), f'{{"monitor": {text}}}'.encode()] for at, text in enumerate(texts)]
    [table], _ = Parser("auto", "0", FIELDS).parse(lay_out(messages))
    assert list(map(float.hex, table.rows["fields"][:, 0].tolist())) == [float(one).hex() for one in texts]


@pytest.mark.parametrize("format", FORMATS)
def test_images_whose_headers_vary_still_make_one_table(format):
    def appendix(number):
        return {"monitor": number * 7, "spots": [{"x": number / 7}] * (number % 5)}

    frames = frames_of_many_sizes(0)[1:]
    stream = make_stream(format, frames, count=3000, appendix=appendix)
    events, _ = Parser("auto", "0", FIELDS).parse(lay_out(list(stream.messages())))
    [table] = (event for event in events if isinstance(event, Frames))
    assert table.rows["fields"][:, 0].tolist() == list(range(0, 21000, 7))


def test_an_ill_formed_simple_value_in_the_data_leaves_the_frame_its_number():
    [image] = make_stream("dectris-v2", np.ones((1, 3, 7), "u2")).image(5)
    [bad] = assert_as_the_reference([image.replace(b"bslz4\x02", b"bslz4\xf8\x02")])
    assert bad.number == 5


def test_many_images_of_many_channels():
    stream = make_stream("dectris-v2", np.ones((1, 1, 1), "u1"), "none", channels=200)
    found = read_all([[stream.image(number) for number in range(100)]], fields={})
    assert [len(rows) for rows in found.values()] == [100] * 200


@pytest.mark.parametrize(
    ("starts", "ends", "bounds"),
    [
        ([0, 0], [99, 1], [0, 2]),
        ([-1, 0], [9, 1], [0, 2]),
        ([9, 0], [1, 1], [0, 2]),
        ([0, 0], [9, 1], [0, 3]),
    ],
)
def test_parts_outside_the_buffer_are_not_read(starts, ends, bounds):
    view = memoryview(bytearray(b"\xa1\x64type\x62ab"))
    assert Scanner([]).scan(view, np.array([0]), np.array([9]), np.array([0, 1])).runs
    with pytest.raises(ValueError, match="outside"):
        Scanner([]).scan(view, *map(np.array, (starts, ends, bounds)))
