"""The CBOR reader raises only FormatError, and agrees with cbor2 where both keep a message as it is."""

import cbor2

from fuzz.streams import series
from ingestd.formats.events import FormatError
from tests.formats.support import SELF_DESCRIBED, read_cbor, thaw, unpack_v2


def seeds():
    for messages in series():
        for message in messages:
            if message[0].startswith(SELF_DESCRIBED):
                yield message[0]
                yield cbor2.dumps({k: v for k, v in unpack_v2(message).items() if not k.endswith("_date")})


def _is_plain(item):
    """Whether it is free of what the reader simplifies on purpose, and of what cbor2 interprets."""
    if isinstance(item, dict):
        return all(type(key) in (str, int) and _is_plain(value) for key, value in item.items())
    if isinstance(item, list):
        return all(map(_is_plain, item))
    if isinstance(item, cbor2.CBORTag):
        return _is_plain(item.value)
    return type(item) in (int, float, str, bytes, bool, type(None))


def _has_tag_that_cbor2_interprets(item):
    if isinstance(item, cbor2.CBORTag):
        is_ours = item.tag in (40, 1040, 56500) or 64 <= item.tag <= 87
        return not is_ours or _has_tag_that_cbor2_interprets(item.value)
    members = item.values() if isinstance(item, dict) else item if isinstance(item, list) else ()
    return any(map(_has_tag_that_cbor2_interprets, members))


def check(data):
    try:
        ours = read_cbor(data)
        if _has_tag_that_cbor2_interprets(ours):
            return
        theirs = thaw(cbor2.loads(data))
    except (FormatError, cbor2.CBORDecodeError):
        return
    if _is_plain(theirs):
        assert repr(ours) == repr(theirs)
