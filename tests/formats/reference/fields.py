"""`input.frame_fields`: dotted paths, looked up in a frame's appendix or user data, then its header."""

import math

from ingestd.formats.headers import read_appendix

_NAMED_ROOTS = {"appendix": "extra", "user_data": "extra", "header": "header"}


def read_fields(paths, header, extra=None):
    if isinstance(extra, str):
        extra = read_appendix(memoryview(extra.encode("utf-8", "replace")))
    return [_as_number(_find({"extra": extra, "header": header}, path.split("."))) for path in paths]


def _find(roots, path):
    named = [[_NAMED_ROOTS[path[0]], *path[1:]]] if path[0] in _NAMED_ROOTS else []
    for candidate in [["extra", *path], ["header", *path], *named]:
        node = roots
        for step in candidate:
            if isinstance(node, list) and step.isdecimal() and int(step) < len(node):
                node = node[int(step)]
            elif isinstance(node, dict) and step in node:
                node = node[step]
            else:
                break
        else:
            return node
    return None


def _as_number(value):
    # Python alone takes underscores and other scripts' digits.
    if isinstance(value, str) and ("_" in value or not value.isascii() or "\x1c" in value):
        return math.nan
    try:
        return float(value) if isinstance(value, int | float | str) else math.nan
    except (ValueError, OverflowError):
        return math.nan
