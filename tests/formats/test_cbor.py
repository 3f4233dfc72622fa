"""CBOR through the scanner and its outline, against cbor2 alone, and at the limits."""

import math
from random import Random

import cbor2
import pytest

from ingestd.formats.events import FormatError
from ingestd.formats.headers import MAX_DEPTH
from tests.formats.support import SELF_DESCRIBED, encode_loosely, mutate_bytes, read_cbor, thaw

MAX_ITEMS = 200_000


def random_map(random, depth=0):
    keys = random.sample(["type", "", "größe", "x" * 30, 0, 7, 300, -4], random.randrange(6))
    return {key: random_item(random, depth + 1) for key in keys}


def random_item(random, depth):
    match random.randrange(9 if depth < 4 else 6):
        case 0:
            return random.getrandbits(random.choice([4, 5, 8, 16, 32, 64]))
        case 1:
            return -1 - random.getrandbits(random.choice([4, 5, 8, 16, 32, 64]))
        case 2:
            return random.choice([0.5, -0.0, 65504.0, 2.0**-24, 1e5, math.inf, math.nan, random.random()])
        case 3:
            return random.choice([True, False, None])
        case 4:
            return random.randbytes(random.choice([0, 1, 23, 24, 300]))
        case 5:
            return "".join(random.choices("aÅ€😀\0", k=random.choice([0, 1, 30])))
        case 6:
            return [random_item(random, depth + 1) for _ in range(random.randrange(4))]
        case 7:
            return cbor2.CBORTag(random.choice([40, 69, 1040, 56500]), random_item(random, depth + 1))
    return random_map(random, depth)


@pytest.mark.parametrize("seed", range(3))
def test_it_reads_what_cbor2_reads(seed):
    random = Random(seed)
    for _ in range(400):
        item = random_map(random)
        for data in (cbor2.dumps(item), encode_loosely(item, random)):
            # As text, so that NaN equals NaN and -0.0 does not equal 0.
            assert repr(read_cbor(data)) == repr(read_cbor(SELF_DESCRIBED + data))
            assert repr(read_cbor(data)) == repr(thaw(cbor2.loads(data)))


def test_every_truncation_is_refused():
    random = Random(0)
    for _ in range(30):
        data = encode_loosely(random_map(random), random)
        for size in range(len(data)):
            with pytest.raises(FormatError, match="cut short"):
                read_cbor(data[:size])


def test_damage_is_read_or_refused():
    random, refused = Random(0), 0
    for _ in range(3000):
        try:
            assert isinstance(
                read_cbor(mutate_bytes(encode_loosely(random_map(random), random), random)), dict
            )
        except FormatError:
            refused += 1
    assert 500 < refused < 2900


def test_the_limit_on_depth():
    def nested(depth):
        return b"\xa1\x00" * depth + b"\x00"

    assert read_cbor(nested(MAX_DEPTH)) == cbor2.loads(nested(MAX_DEPTH))
    with pytest.raises(FormatError, match="nested"):
        read_cbor(nested(MAX_DEPTH + 1))


def test_the_limit_on_depth_far_from_the_end():
    def nested(depth):
        return b"\xa2\x00" + b"\xa1\x61x" * (depth - 1) + b"\x00\x01" + cbor2.dumps(bytes(99))

    assert read_cbor(nested(MAX_DEPTH)) == cbor2.loads(nested(MAX_DEPTH))
    with pytest.raises(FormatError, match="nested"):
        read_cbor(nested(MAX_DEPTH + 1))


@pytest.mark.parametrize("canonical", [False, True])
def test_lists_of_small_maps(canonical):
    random = Random(0)
    for _ in range(100):
        keys = ["x" * size for size in random.sample(range(26), random.choice([0, 1, 4, 23, 24]))]
        spots = [{key: random_item(random, 4) for key in keys} for _ in range(30)]
        data = cbor2.dumps({"spots": spots, "data": bytes(random.randrange(99))}, canonical=canonical)
        assert repr(read_cbor(data)) == repr(thaw(cbor2.loads(data)))


@pytest.mark.parametrize(
    ("cause", "data"),
    [
        ("not a map", b"\x81\xa0"),
        ("not a map", b"\xd8\x28\xa0"),
        ("bytes follow", b"\xa0\x00"),
        ("twice", b"\xa2\x64type\x00\x44type\x01"),
        ("no text or number", b"\xa1\x80\x00"),
        ("out of place", b"\xa1\x00\xff"),
        ("foreign piece", b"\xa1\x00\x5f\x61a\xff"),
        ("cut short", b"\xa1\x00\x5b" + b"\xff" * 8),
        ("cut short", b"\xa1\x00\x9b" + b"\xff" * 8),
        ("nested", b"\xc0" * 5000),
        ("nested", b"\xa1\x00" + b"\xc6" * 5000),
        ("items", cbor2.dumps({0: [0] * MAX_ITEMS})),
        ("items", cbor2.dumps({0: [{"x": 0}] * (MAX_ITEMS // 3 + 1), 1: bytes(99)})),
        ("out of place", b"\xa2\x00\xa1\x61x\x1c\x01" + cbor2.dumps(bytes(99))),
        ("16 MiB", cbor2.dumps({0: ["x" * (1 << 20)] * 17})),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_their_cause(cause, data):
    with pytest.raises(FormatError, match=cause):
        read_cbor(data)
