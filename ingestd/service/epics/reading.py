"""What a PV is to show, and how that becomes a value of one of EPICS's normative types."""

import functools
import time
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from p4p import Value
from p4p.nt import NTEnum, NTNDArray, NTScalar

from ingestd.util.limits import EPICS_ROW_BYTES
from ingestd.util.logs import encodable

_CODES = dict(
    zip(("b1", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f4", "f8"), "?bBhHiIlLfd", strict=True)
)
_ORIGIN_FIELDS = [("series", "l"), ("frame", "l"), ("channel", "s")]
_ALARM_OF_DEVICE = 1
# An open PV takes only values of the very Type object that it was opened with.
_ENUM_TYPE = NTEnum.buildType()


class Severity(IntEnum):
    NONE = 0
    MINOR = 1
    MAJOR = 2
    INVALID = 3


class Alarm(NamedTuple):
    severity: Severity = Severity.NONE
    message: str = ""


class Origin(NamedTuple):
    """The frame that a result belongs to."""

    series: int
    frame: int
    channel: str
    time: float
    """When the daemon had the result, in Unix seconds."""


class Reading(NamedTuple):
    value: bool | int | float | str | list[str] | NDArray[Any]
    """An array has an `origin`. Without dimensions, it is served as a number."""
    unit: str = ""
    alarm: Alarm = Alarm()
    origin: Origin | None = None
    bin: int = 1

    @property
    def revision(self) -> object:
        """Equal for two readings of a PV if nothing has to be posted. Arrays are not compared."""
        return (self.origin if isinstance(self.value, np.ndarray) else self.value), self.alarm


def as_int64(number: int | None) -> int:
    """-1 stands for a number that the sender did not give, or that no PV can hold."""
    return number if number is not None and 0 <= number < 2**63 else -1


def normative(reading: Reading) -> tuple[str, Any]:
    """A p4p Value, after a word that differs between Values of different types."""
    given, alarm, origin = reading.value, reading.alarm, reading.origin
    if isinstance(given, np.ndarray):
        given, alarm = _servable(given, alarm)
        code = "a" * given.ndim + _CODES[given.dtype.str[1:]]
    else:
        code = {bool: "enum", int: "l", float: "d", str: "s", list: "as"}[type(given)]
    if code == "enum":
        value = Value(_ENUM_TYPE, {"value": {"index": int(bool(given)), "choices": ["No", "Yes"]}})
    elif isinstance(given, np.ndarray) and given.ndim > 1:
        code, value = "image", _image(given, reading)
    else:
        content = given.item() if isinstance(given, np.ndarray) and not given.ndim else _encodable(given)
        value = Value(_scalar_type(code, origin is not None), {"value": content})
        value["display.units"] = reading.unit
        if origin:
            value["series"], value["frame"], value["channel"] = _encodable(list(origin[:3]))
    value["alarm"] = {
        "severity": int(alarm.severity),
        "status": _ALARM_OF_DEVICE if alarm.severity else 0,
        "message": _encodable(alarm.message),
    }
    seconds, fraction = divmod(origin.time if origin else time.time(), 1)
    for field in ("timeStamp", "dataTimeStamp") if code == "image" else ("timeStamp",):
        value[field] = {"secondsPastEpoch": int(seconds), "nanoseconds": int(fraction * 1e9)}
    return code, value


@functools.cache
def _scalar_type(code: str, has_origin: bool) -> Any:
    return NTScalar.buildType(code, display=True, extra=_ORIGIN_FIELDS if has_origin else [])


def _servable(array: NDArray[Any], alarm: Alarm) -> tuple[NDArray[Any], Alarm]:
    """The array in a type that PV Access has, or else an empty one with an alarm that says why."""
    dtype = np.dtype(np.float32) if array.dtype.str[1:] == "f2" else array.dtype.newbyteorder("=")
    if dtype.str[1:] not in _CODES:
        return np.empty(0), Alarm(Severity.INVALID, f"PV Access has no type for {array.dtype}")
    if array.nbytes > EPICS_ROW_BYTES:
        cause = f"over {EPICS_ROW_BYTES >> 20} MiB a frame; bin it, or read it from output.publish"
        return np.empty((0,) * array.ndim, dtype), Alarm(Severity.INVALID, cause)
    return array.astype(dtype, copy=False), alarm


def _image(array: NDArray[Any], reading: Reading) -> Any:
    origin = reading.origin
    # Without ColorMode, p4p takes an axis of length 3 for colours.
    attributes: dict[str, Any] = {"ColorMode": 0, "unit": reading.unit}
    if origin:
        attributes |= {"series": origin.series, "frame": origin.frame, "channel": _encodable(origin.channel)}
    value = NTNDArray().wrap(array.view(array.dtype.str), attrib=attributes)
    value["uniqueId"] = origin.frame % 2**31 if origin else 0
    for dimension in value["dimension"]:
        dimension["binning"] = reading.bin
    return value


def _encodable(content: Any) -> Any:
    if isinstance(content, list):
        return [_encodable(one) for one in content]
    return encodable(content) if isinstance(content, str) else content
