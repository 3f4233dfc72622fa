"""Headers from areaDetector's ZeroMQ plugin, whose attributes are not JSON."""

import re

from ingestd.formats.headers import json_object

_BEGINNING = re.compile(rb'\{"htype":\[?"array-1\.0"')
_MEMBER = re.compile(rb'"([^"]*)":(.+?)(?:, ?(?="[^"]*":)|\Z)', re.DOTALL)


def read_header(part):
    """The header's keys, or None if this is no such header."""
    head, _, attributes = bytes(part).partition(b'"ndattr":{')
    header = json_object(memoryview(head + b'"ndattr":{}}'))
    if not (_BEGINNING.match(head) and attributes.endswith(b"}}") and header and header.get("ndattr") == {}):
        return None
    position, attributes = 0, attributes[:-2]
    while member := _MEMBER.match(attributes, position):
        header["ndattr"][member[1].decode(errors="replace")], position = _value(member[2]), member.end()
    return header


def _value(text):
    if len(text) == 1 and not text.isdigit():
        return text[0] if text[0] < 128 else None
    if text in (b"true", b"false"):
        return text == b"true"
    is_quoted = text[:1] == text[-1:] == b'"'
    return (text[1:-1] if is_quoted else text).decode(errors="replace")
