"""Messages through a parser in this process, and ways to change them. The fuzzers use these too."""

import bisect
import contextlib
import itertools
from collections import defaultdict
from collections.abc import Mapping

import cbor2
import numpy as np

from ingestd.formats import cbor, dectris_v2
from ingestd.formats.events import BadFrame, FormatError, Frames, Messages, Start, Unreadable
from ingestd.formats.host_decode import decode_into
from ingestd.formats.parser import Parser
from ingestd.formats.runs import Run
from ingestd.receive.scanner import Scanner
from ingestd.results.encoding import encode_message
from tests.formats.reference.images import UNREADABLE, Bad, Image, NotJudged, floats_as_text, read_message

SELF_DESCRIBED = b"\xd9\xd9\xf7"
FIELDS = {
    "a": "monitor",
    "b": "motors.x",
    "c": "header.real_time",
    "d": "stop_time.0",
    "e": "user_data.list.1",
}
_MAX_DECODED_BYTES = 1 << 16


def lay_out(messages, margin=0):
    """Parts with gaps between them, as in a slot. Without a margin the last one ends with the memory."""
    parts = [part for message in messages for part in message]
    sizes = np.array([len(part) for part in parts], np.int64)
    ends = np.cumsum(sizes + 2)
    memory = np.frombuffer(b"".join(b"\0\0" + part for part in parts) + bytes(margin), np.uint8).copy()
    return Messages(memory.data, ends - sizes, ends, np.cumsum([0, *map(len, messages)]))


def read_all(groups, *, fields=FIELDS, margin=0, decode=False, unreadable_apart=False):
    """What a parser makes of groups of messages, in a form that can be compared.

    Channels may interleave in any way, so there is a list for each, and one for all other events.
    So may the unreadable modules of one message: `unreadable_apart` gives their causes a sorted list.
    """
    parser, found = Parser("auto", "0", fields), defaultdict(list)
    for group in groups:
        messages = lay_out(group, margin)
        for event in parser.parse(messages)[0]:
            if isinstance(event, Frames):
                found[event.channel] += _rows(event, messages.view, decode, len(found[None]))
            elif isinstance(event, BadFrame) and event.channel is not None:
                found[event.channel].append(event)
            elif isinstance(event, Unreadable) and unreadable_apart:
                bisect.insort(found[()], event.cause)
            else:
                found[None].append(event)
                if isinstance(event, Start):
                    encode_message("start", {"series": event.key.number, "metadata": event.metadata}, None)
    encode_message("end", {"channels": list(found)}, None)
    return {channel: events for channel, events in found.items() if events}


def _rows(frames, view, decode, events_before):
    source = view if frames.joined is None else memoryview(frames.joined)
    for number, time, offset, size, fields in frames.rows.tolist():
        payload = source[offset : offset + size]
        assert offset >= 0
        assert len(payload) == size
        if decode and frames.layout.frame_bytes <= _MAX_DECODED_BYTES:
            with contextlib.suppress(FormatError):
                decode_into(np.empty(frames.layout.frame_bytes, np.uint8), payload, frames.layout)
        floats = repr([time, *fields.tolist()])
        yield (
            events_before,
            frames.kind._replace(joined=None, metadata=None, port=None, counter_offset=None),
            number,
            floats,
            bytes(payload),
        )


def assert_as_the_reference(message, fields=FIELDS):
    """Returns the reference's answer, or None if the message is no image."""
    try:
        expected = read_message(message, fields.values())
    except NotJudged:
        return None
    messages, found = lay_out([message]), []
    for event in Parser("auto", "0", fields).parse(messages)[0]:
        if isinstance(event, Frames):
            [(number, time, offset, size, values)] = event.rows.tolist()
            payload = bytes((event.joined or messages.view)[offset : offset + size])
            kind, floats = (
                event.kind._replace(joined=None, metadata=None, port=None, counter_offset=None),
                floats_as_text(time, *values.tolist()),
            )
            found.append(Image(kind, None if number < 0 else number, floats, payload))
        elif isinstance(event, BadFrame | Unreadable):
            found.append(
                UNREADABLE if isinstance(event, Unreadable) else Bad(event.key, event.channel, event.number)
            )
    if expected is not None:
        assert found == expected, [part[:400] for part in message]
    elif len(message) == 1:
        assert set(found) <= {UNREADABLE}, message
    return expected


def read_cbor(data):
    """The outline of a message that is no image, with its byte strings put back, in cbor2's types."""

    def convert(item):
        match item:
            case bytes():
                return bytes(dectris_v2._byte_string(messages.view, *dectris_v2._unpack_place(item)))
            case cbor.Tag(number, value):
                return cbor2.CBORTag(number, convert(value))
            case list():
                return list(map(convert, item))
            case dict():
                return {key: convert(value) for key, value in item.items()}
        return item

    messages = lay_out([[data]])
    headers = Scanner([]).scan(*messages[:4])
    run = Run.of(headers.runs[0], messages, headers, 0) if headers.runs else None
    if run is None or run.channels:
        raise FormatError((run and run.fault) or "an image, not a map, or cut short")
    return convert(cbor.read_cbor(run.outline))


def regroup(messages, random):
    cuts = sorted(random.sample(range(1, len(messages)), random.choice([0, 1, 5, len(messages) // 3])))
    return [messages[start:stop] for start, stop in itertools.pairwise([0, *cuts, len(messages)])]


def mutate_bytes(data, random):
    data, at = bytearray(data), random.randrange(len(data) + 1)
    telling = random.choice(b'0123456789"\\.-e ,{[\x00\x17\x18\x19\x1b\x38\x58\x5f\x7f\xbf\xc1\xf9\xff')
    match random.randrange(6):
        case 0:
            del data[at:]
        case 1:
            del data[at : at + 1]
        case 2:
            data.insert(at, telling)
        case 3:
            data[at : at + 1] = [telling]
        case _:
            data[at : at + 1] = [byte ^ 1 << random.randrange(8) for byte in data[at : at + 1]]
    return bytes(data)


def mutate(message, random):
    parts, at = list(message), random.randrange(len(message))
    match random.randrange(12):
        case 0 if len(parts) > 1:
            del parts[at]
        case 1:
            parts.insert(at, random.choice([b"", *parts]))
        case _:
            parts[at] = mutate_bytes(parts[at], random)
    return parts


def thaw(item):
    """cbor2 makes what stands inside a tag immutable."""
    if isinstance(item, Mapping):
        return {key: thaw(value) for key, value in item.items()}
    if isinstance(item, list | tuple):
        return list(map(thaw, item))
    return cbor2.CBORTag(item.tag, thaw(item.value)) if isinstance(item, cbor2.CBORTag) else item


def unpack_v2(message):
    return thaw(cbor2.loads(message[0].removeprefix(SELF_DESCRIBED)))


def encode_loosely(item, random, *, pieces=True):
    """Valid but untidy CBOR: any key order, indefinite lengths, numbers wider than needed."""

    def head(major, number):
        widths = [width for width in (0, 1, 2, 4, 8) if number < (1 << 8 * width if width else 24)]
        if not (width := random.choice(widths)):
            return bytes([major << 5 | number])
        return bytes([major << 5 | 23 + width.bit_length()]) + number.to_bytes(width)

    def sequence(major, members):
        if random.random() < 0.5:
            return bytes([major << 5 | 31]) + b"".join(members) + b"\xff"
        return head(major, len(members)) + b"".join(members)

    def string(major, value):
        cut = random.randint(0, len(value))
        halves = [half.encode() if major == 3 else half for half in (value[:cut], value[cut:])]
        if pieces and random.random() < 0.5:
            return bytes([major << 5 | 31]) + b"".join(head(major, len(h)) + h for h in halves) + b"\xff"
        return head(major, sum(map(len, halves))) + b"".join(halves)

    def encode(item):
        match item:
            case bool() | None | float():
                return cbor2.dumps(item, canonical=random.random() < 0.5)
            case int():
                return head(0, item) if item >= 0 else head(1, -1 - item)
            case bytes() | str():
                return string(2 if isinstance(item, bytes) else 3, item)
            case list():
                return sequence(4, list(map(encode, item)))
            case dict():
                return sequence(
                    5, [encode(k) + encode(v) for k, v in random.sample([*item.items()], len(item))]
                )
            case cbor2.CBORTag():
                return head(6, item.tag) + encode(item.value)
        return cbor2.dumps(item)

    return encode(item)
