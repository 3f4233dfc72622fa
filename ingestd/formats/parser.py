"""Recognises each message's format, and turns one connection's messages into events."""

import math
import time
from collections.abc import Mapping
from typing import Any

from ingestd.formats import adzmq, array, sls
from ingestd.formats.chunks import open_chunks
from ingestd.formats.dectris_v1 import DectrisV1, kind_of
from ingestd.formats.dectris_v2 import DectrisV2
from ingestd.formats.events import Event, FormatError, Frame, Frames, Messages, Parsed, Unreadable
from ingestd.formats.headers import FrameFields, json_object, read_json

_V1_KINDS = (
    "dheader",
    "dimage",
    "dseries_end",
    "dimage_d",
    "dconfig",
    "dflatfield",
    "dpixelmask",
    "dcountrate_table",
)
_CBOR_MAP, _CBOR_TAG = 5, 6


class Parser:
    def __init__(
        self, wanted_format: str, port: str, field_paths: Mapping[str, str], *, fast: bool = True
    ) -> None:
        """`fast=False` switches the fast paths off. Tests use it to compare them with the full parsers."""
        self._wanted_format = wanted_format
        self._fields = FrameFields(field_paths)
        self._v1 = DectrisV1(self._fields)
        self._v2 = DectrisV2(self._fields, use_templates=fast)
        self._sls = sls.ReceiverStream(port, self._fields)
        self._synchronizer = sls.SynchronizerStream(self._fields)
        self._fast = fast
        self._last: DectrisV1 | DectrisV2 | None = None

    def parse(
        self, messages: Messages, first: int = 0, deadline: float = math.inf
    ) -> tuple[list[Event], int]:
        """Read from message `first` on, until the monotonic clock passes `deadline`.

        Returns the events, and the index of the first message that was not read.
        """
        events: list[Parsed] = []
        index, count = first, len(messages.bounds) - 1
        while index < count:
            if self._fast and self._last and (known := self._last.read_known(messages, index, events)):
                index += known
                continue
            try:
                self._read(messages, index, events)
            except FormatError as error:
                events.append(Unreadable(str(error)))
            index += 1
            if time.monotonic() > deadline:
                break
        opened: list[Event] = []
        for event in _tabulate(events):
            opened += open_chunks(event, messages.view) if isinstance(event, Frames) else (event,)
        return opened, index

    def _read(self, messages: Messages, index: int, events: list[Parsed]) -> None:
        first_part = messages.part(messages.parts_of(index)[0])
        if (header := json_object(first_part)) is None:
            header = adzmq.read_header(first_part)
        if self._v1.continues_header(header):
            self._v1.read(messages, index, header, events)
            return
        self._v1.end_header(events)
        found = _format_of(first_part, header)
        if self._wanted_format not in ("auto", found):
            raise FormatError(f"it is in the format {found}, and input.format is {self._wanted_format}")
        self._last = None
        if header is None:
            self._last = self._v2
            self._v2.read(messages, index, events)
        elif found == "dectris-v1":
            self._last = self._v1
            self._v1.read(messages, index, header, events)
        elif found == "sls":
            stream = self._sls if "jsonversion" in header else self._synchronizer
            stream.read(messages, index, header, events)
        else:
            array.read(messages, index, header, self._fields, events)


def _tabulate(parsed: list[Parsed]) -> list[Event]:
    """Gather frames that were parsed one at a time into tables, so that later steps run once per table."""
    grouped: list[Event | list[Frame]] = []
    latest: dict[str, list[Frame]] = {}
    for item in parsed:
        if not isinstance(item, Frame):
            latest.clear()
            grouped.append(item)
        elif (group := latest.get(item.kind.channel)) and group[0].kind == item.kind and not item.kind.joined:
            group.append(item)
        else:
            if any(other[0].kind.key != item.kind.key for other in latest.values()):
                latest.clear()
            latest[item.kind.channel] = [item]
            grouped.append(latest[item.kind.channel])
    return [Frames.of_frames(item) if isinstance(item, list) else item for item in grouped]


def _format_of(first_part: memoryview, header: dict[str, Any] | None) -> str:
    if header is None:
        if bytes(first_part[:1]) == b"{":
            read_json(first_part)
        if not first_part or first_part[0] >> 5 not in (_CBOR_MAP, _CBOR_TAG):
            raise FormatError(f"it begins with neither JSON nor CBOR but {bytes(first_part[:16])!r}")
        return "dectris-v2"
    if kind_of(header) in _V1_KINDS:
        return "dectris-v1"
    if "jsonversion" in header or sls.is_from_synchronizer(header):
        return "sls"
    if array.recognises(header):
        return "array"
    raise FormatError(f"its header is of no known format (keys: {', '.join(list(header)[:8])})")
