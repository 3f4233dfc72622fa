"""The parser never raises, and its fast paths give the full parsers' answer.

Separators in the input mark messages and parts, so that a mutation can change a part's length.
"""

from fuzz.streams import series
from tests.formats.support import read_all

_BETWEEN_MESSAGES, _BETWEEN_PARTS = b"<message>", b"<part>"
# Stream V1's fast path needs a run of images.
_REPEATS = 5


def seeds():
    for messages in series():
        for chosen in (messages, messages[1:3]):
            yield _BETWEEN_MESSAGES.join(map(_BETWEEN_PARTS.join, chosen))


def check(data):
    messages = [message.split(_BETWEEN_PARTS) for message in data.split(_BETWEEN_MESSAGES, 5)]
    groups = [messages * (_REPEATS if len(messages) <= 2 else 1), messages]
    assert read_all(groups, fast=True, margin=len(data) % 2 * 64) == read_all(groups, fast=False, decode=True)
