"""The parser never raises, and gives the reference parsers' answer however the messages are grouped.

Separators in the input mark messages and parts, so that a mutation can change a part's length.
"""

from fuzz.streams import series
from tests.formats.support import assert_as_the_reference, read_all

_BETWEEN_MESSAGES, _BETWEEN_PARTS = b"<message>", b"<part>"


def seeds():
    for messages in series():
        for chosen in (messages, messages[1:3], messages[1:2]):
            yield _BETWEEN_MESSAGES.join(map(_BETWEEN_PARTS.join, chosen))


def check(data):
    messages = [message.split(_BETWEEN_PARTS) for message in data.split(_BETWEEN_MESSAGES, 5)]
    together = read_all([messages], unreadable_apart=True)
    assert together == read_all([[message] for message in messages], decode=True, unreadable_apart=True)
    for message in messages:
        assert_as_the_reference(message)
