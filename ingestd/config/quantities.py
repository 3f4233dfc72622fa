"""Numbers, sizes and durations as people write them. Every parser raises ValueError."""

import re
from decimal import Decimal

KIB, MIB, GIB = 2**10, 2**20, 2**30

_QUANTITY = re.compile(r"([-+]?(?:\d[\d_]*\.?\d*|\.\d+)(?:e[-+]?\d{1,2})?)\s*([^\W\d]*)")

# A lone letter is binary, as it is for systemd, dd and Docker.
_BYTES_PER_UNIT = {"": 1, "b": 1, "byte": 1, "bytes": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}

_SECONDS_PER_UNIT = {
    name: Decimal(seconds)
    for seconds, names in {
        "1e-6": ("us", "\N{MICRO SIGN}s", "\N{GREEK SMALL LETTER MU}s"),
        "1e-3": ("ms", "msec", "millisecond", "milliseconds"),
        "1": ("", "s", "sec", "secs", "second", "seconds"),
        "60": ("m", "min", "mins", "minute", "minutes"),
        "3600": ("h", "hr", "hour", "hours"),
    }.items()
    for name in names
}


def _split(value: object, expected: str) -> tuple[Decimal, str]:
    """The non-negative number and the lower-case unit."""
    match = _QUANTITY.fullmatch(str(value).strip().lower())
    if match is None:
        hint = "; write numbers without commas" if re.search(r"^[\d.]+,\d", str(value)) else ""
        raise ValueError(f"expected {expected}, not {value!r}{hint}")
    number = Decimal(match[1].replace("_", ""))
    if number < 0:
        raise ValueError(f"cannot be negative, and is {value}")
    return number, match[2]


def parse_size(value: object) -> int:
    number, unit = _split(value, "a size such as 64 MiB")
    if unit not in _BYTES_PER_UNIT:
        raise ValueError(f"{value!r} has an unknown unit; use B, KiB, MiB, GiB, kB, MB or GB")
    if _BYTES_PER_UNIT[unit] == 1 and number != int(number):
        raise ValueError(f"{value} is not a whole number of bytes; add a unit, as in {number} MiB")
    return int(number * _BYTES_PER_UNIT[unit])


def parse_duration(value: object) -> float:
    number, unit = _split(value, "a duration such as 2 s or 500 ms")
    if unit not in _SECONDS_PER_UNIT:
        raise ValueError(f"{value!r} has an unknown unit; use us, ms, s, min or h")
    return float(number * _SECONDS_PER_UNIT[unit])


def parse_count(value: object) -> int:
    number, unit = _split(value, "a whole number")
    if unit or number != int(number):
        raise ValueError(f"expected a whole number, not {value!r}")
    return int(number)


def format_size(size_bytes: int) -> str:
    for unit, bytes_per_unit in (("GiB", GIB), ("MiB", MIB), ("KiB", KIB)):
        if size_bytes >= bytes_per_unit:
            return f"{size_bytes / bytes_per_unit:.4g} {unit}"
    return f"{size_bytes} B"
