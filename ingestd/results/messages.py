"""The daemon's messages as a reader sees them."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypedDict

import numpy as np
from numpy.typing import NDArray

from ingestd.errors import UserError

_VERSION = 1
_NOT_IN_LEDGER = frozenset(
    {"version", "instance", "sent", "seq", "series", "series_uid", "config", "arrays", "warnings", "reloads"}
)


class MessageError(UserError):
    """A message that is not one of ingestd's, or is of a version that this reader does not know."""


class Configuration(TypedDict):
    """What a series ran under: the hash, the settings, and the text of each .poni file by its path."""

    config: str | None
    settings: dict[str, Any]
    poni: dict[str, str]


@dataclass(frozen=True, eq=False)
class Message:
    """Any message. One whose topic is unknown to this version has this type and no other.

    Attributes
    ----------
    lost
        How many messages of this topic the reader missed just before this one.
    restarted
        Whether the daemon was restarted between the previous message and this one.
    """

    topic: str
    header: dict[str, Any]
    arrays: dict[str, NDArray[Any]] = field(default_factory=dict, repr=False)
    lost: int = 0
    restarted: bool = False


class SeriesMessage(Message):
    @property
    def series(self) -> int | None:
        """The sender's number, which can repeat."""
        number: int | None = self.header["series"]
        return number

    @property
    def series_uid(self) -> str:
        return str(self.header["series_uid"])


class AnalysisMessage(SeriesMessage):
    @property
    def name(self) -> str:
        """The analysis's name in the configuration."""
        return self.topic.partition("/")[2].removesuffix("/")

    @property
    def channel(self) -> str:
        return str(self.header["channel"])


class Start(SeriesMessage):
    """A series opened."""

    @property
    def metadata(self) -> dict[str, Any]:
        """What the detector said of the series."""
        return self.header.get("metadata") or {}

    @property
    def settings(self) -> dict[str, Any]:
        return self.header.get("settings") or {}

    @property
    def configuration(self) -> Configuration:
        """The one that the series starts with."""
        return _configuration(self.header)

    @property
    def versions(self) -> dict[str, str]:
        """Those of the daemon's ingestd and pyFAI. Release 0.1.0 sent none."""
        return self.header.get("versions") or {}


class Result(AnalysisMessage):
    """What one analysis made of one batch of frames."""


class Summary(AnalysisMessage):
    """What one analysis gathered over a series."""


class Progress(AnalysisMessage):
    """A summary as it stands while its series runs. It comes only to those who name it in `topics`."""


class End(SeriesMessage):
    """A series closed."""

    @property
    def ledger(self) -> dict[str, Any]:
        """What became of every frame."""
        return with_damaged({key: value for key, value in self.header.items() if key not in _NOT_IN_LEDGER})

    @property
    def reloads(self) -> list[Configuration]:
        """The configurations that the series got after its first, in order."""
        return [_configuration(one) for one in self.header.get("reloads") or ()]

    @property
    def warnings(self) -> list[str]:
        """Sentences about this series that a scientist must know."""
        return list(self.header.get("warnings") or ())


class Saved(Message):
    """A series' files are closed and synced. It follows the series' `End`, and is not one of its messages."""

    @property
    def series_uid(self) -> str:
        return str(self.header["series_uid"])

    @property
    def files(self) -> list[str]:
        """Their paths on the daemon's host."""
        return list(self.header["files"])


class Status(Message):
    """The daemon's state, connections and counters."""


_TYPES: dict[str, type[Message]] = {
    "start": Start,
    "result": Result,
    "summary": Summary,
    "progress": Progress,
    "end": End,
    "saved": Saved,
    "status": Status,
}
#: What a topic has before its first slash.
KINDS = tuple(_TYPES)


def with_damaged(ledger: Mapping[str, Any]) -> dict[str, Any]:
    """Give a ledger of release 0.1.0, which did not list damaged frames, the keys that a newer one has."""
    filled = {**ledger, "damaged": ledger.get("damaged", []), "damaged_count": ledger.get("damaged_count", 0)}
    if "channels" in ledger:
        filled["channels"] = {name: with_damaged(one) for name, one in ledger["channels"].items()}
    return filled


def _configuration(keys: Mapping[str, Any]) -> Configuration:
    return {
        "config": keys.get("config"),
        "settings": keys.get("settings") or {},
        "poni": keys.get("poni") or {},
    }


def decode(parts: Sequence[memoryview]) -> Message:
    """Make a typed message of `[topic, header, array, ...]`. Arrays share the parts' memory."""
    try:
        topic = bytes(parts[0]).decode()
        header = json.loads(bytes(parts[1]))
        if header["version"] != _VERSION:
            raise MessageError(
                f"the daemon sends messages of version {header['version']}, and this ingestd reads version "
                f"{_VERSION}: install the daemon's release here"
            )
        if not isinstance(header["seq"], int) or not isinstance(header["instance"], str):
            raise TypeError("seq or instance has the wrong type")
        arrays = {
            entry["name"]: _array(entry, part)
            for entry, part in zip(header.get("arrays", ()), parts[2:], strict=True)
        }
    except (LookupError, TypeError, ValueError) as error:
        raise MessageError(
            "received a message that is not an ingestd result: "
            "connect to the daemon's output.publish or output.push"
        ) from error
    return _TYPES.get(topic.partition("/")[0], Message)(topic, header, arrays)


def _array(entry: dict[str, Any], part: memoryview) -> NDArray[Any]:
    array = np.frombuffer(part, np.dtype(entry["dtype"])).reshape(entry["shape"])
    # libzmq leaves small parts at any address, and compiled code may not expect that.
    return array if array.flags.aligned else array.copy()
