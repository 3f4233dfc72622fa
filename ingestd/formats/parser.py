"""Turns one connection's messages into events. The compiled core reads the images, and libraries all else."""

import math
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from ingestd.formats import array, dectris_v1, dectris_v2, sls
from ingestd.formats.events import BadFrame, Event, FormatError, Messages, Unreadable
from ingestd.formats.headers import json_object, read_json
from ingestd.formats.runs import Format, Run
from ingestd.receive.scanner import Scanner

_V1_KINDS = ("dheader", "dseries_end", "dimage_d", "dconfig", "dflatfield", "dpixelmask", "dcountrate_table")
_CBOR_MAP, _CBOR_TAG = 5, 6


class Parser:
    def __init__(
        self, wanted_format: str, port: str, field_paths: Mapping[str, str], *, for_files: bool = False
    ) -> None:
        """`for_files` copies what only `output.files` needs: masks, flat fields and undecodable messages."""
        self._for_files = for_files
        self._read_v2 = partial(dectris_v2.read, keeps_tables=for_files)
        self._wanted_format = wanted_format
        self._scanner = Scanner(field_paths.values())
        self._field_count = len(field_paths)
        self._v1 = dectris_v1.SeriesMessages(keeps_tables=for_files)
        self._sls = sls.ReceiverStream(port)
        self._synchronizer = sls.SynchronizerStream()
        self._run_readers: dict[int, tuple[str, Callable[[Run, list[Event]], None]]] = {
            Format.DECTRIS_V1: ("dectris-v1", dectris_v1.read_images),
            Format.DECTRIS_V2: ("dectris-v2", self._read_v2),
            Format.ARRAY: ("array", array.read_images),
            Format.SLS_RECEIVER: ("sls", self._sls.read_images),
            Format.SLS_SYNCHRONIZER: ("sls", self._synchronizer.read_images),
        }

    def with_headers(self, messages: Messages) -> Messages:
        """Have the core read the headers, unless it did so as the messages came in."""
        return messages if messages.headers else messages._replace(headers=self._scanner.scan(*messages[:4]))

    def parse(
        self, messages: Messages, first: int = 0, deadline: float = math.inf
    ) -> tuple[list[Event], int]:
        """Read from message `first` on, until the monotonic clock passes `deadline`.

        Returns the events, and the index of the first message that was not read.
        """
        events: list[Event] = []
        messages, index, count = self.with_headers(messages), first, len(messages.bounds) - 1
        while index < count:
            index += self._read(messages, index, events)
            if time.monotonic() > deadline:
                break
        return events, index

    def _read(self, messages: Messages, index: int, events: list[Event]) -> int:
        """Returns how many messages it has read."""
        run = self._run_at(messages, index)
        count = run.length if run else 1
        try:
            if run:
                name, read = self._run_readers[run.scanned.format]
                self._begin(name, events)
                self._read_run(read, run, events)
            else:
                self._read_other(messages, messages.parts_of(index), events)
        except FormatError as error:
            events += [Unreadable(str(error))] * count
        return count

    def _read_run(self, read: Callable[[Run, list[Event]], None], run: Run, events: list[Event]) -> None:
        first = len(events)
        read(run, events)
        if self._for_files and (bad := [event for event in events[first:] if isinstance(event, BadFrame)]):
            run.attach_messages(bad)

    def _run_at(self, messages: Messages, index: int) -> Run | None:
        headers = messages.headers
        assert headers is not None
        if (scanned := headers.runs.get(index)) is None:
            return None
        # The table of a Stream V1 header may come in a message of its own, and may look like anything.
        if self._v1.awaits_table and json_object(messages.part(messages.parts_of(index)[0])) is None:
            if scanned.length > 1:
                headers.runs[index + 1] = scanned._replace(
                    first=index + 1, length=scanned.length - 1, first_row=scanned.first_row + scanned.channels
                )
            return None
        return Run.of(scanned, messages, headers, self._field_count)

    def _begin(self, format: str, events: list[Event]) -> None:
        self._v1.end_header(events)
        if self._wanted_format not in ("auto", format):
            raise FormatError(f"it is in the format {format}, and input.format is {self._wanted_format}")

    def _read_other(self, messages: Messages, parts: range, events: list[Event]) -> None:
        first_part = messages.part(parts[0])
        header = json_object(first_part)
        if not self._v1.continues_header(header):
            self._v1.end_header(events)
            self._begin(found := _format_of(first_part, header), events)
        else:
            found = "dectris-v1"
        if found == "dectris-v1":
            if image := self._v1.read(messages, parts, header, events):
                self._read(self.with_headers(messages.regrouped([image.start, image.stop])), 0, events)
        elif header is None:
            # Each part is a CBOR message: some senders put an image behind the start.
            for part in parts:
                self._read_cbor_part(messages.regrouped([part, part + 1]), events)
        elif found == "array":
            array.read_series_message(messages, parts, header, events)
        elif "jsonversion" in header:
            self._sls.end_series(events)
        else:
            self._synchronizer.read_series_message(messages, parts, header, events)

    def _read_cbor_part(self, alone: Messages, events: list[Event]) -> None:
        try:
            run = self._run_at(self.with_headers(alone), 0)
            if not run or run.scanned.format != Format.DECTRIS_V2:
                raise FormatError("a part of a CBOR message is no CBOR map")
            self._read_run(self._read_v2, run, events)
        except FormatError as error:
            events.append(Unreadable(str(error)))


def _format_of(first_part: memoryview, header: dict[str, Any] | None) -> str:
    """The format of a message that the scanner has left."""
    if header is None:
        if bytes(first_part[:1]) == b"{":
            read_json(first_part)
        if not first_part or first_part[0] >> 5 not in (_CBOR_MAP, _CBOR_TAG):
            raise FormatError(f"it begins with neither JSON nor CBOR but {bytes(first_part[:16])!r}")
        return "dectris-v2"
    if dectris_v1.kind_of(header) in _V1_KINDS:
        return "dectris-v1"
    if "jsonversion" in header:
        return "sls"
    if header.get("htype") in ("header", "series_end"):
        return "sls" if "udpPorts" in header else "array"
    raise FormatError(f"its header is of no known format (keys: {', '.join(list(header)[:8])})")
