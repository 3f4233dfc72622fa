"""A JSON header and then the pixels: PSI's array-1.0, MAX IV's STINS, and pyzmq's own idiom."""

import json
from dataclasses import dataclass
from typing import Any, ClassVar

from ingestd.errors import UserError
from ingestd.simulator.streams.base import Message, Stream

DIALECTS = ("array-1.0", "stins", "pyzmq")


@dataclass
class ArrayStream(Stream):
    """A series in one of the DIALECTS. Only `stins` has start and end, and `pyzmq` has no frame numbers."""

    name = "array"
    encodings: ClassVar = {"none": "none", "bslz4": "bslz4", "bszstd": "bszstd", "lz4": "lz4"}

    dialect: str = "array-1.0"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dialect not in DIALECTS:
            raise UserError(f"unknown dialect {self.dialect!r}: choose from {', '.join(DIALECTS)}")
        self._layout = _members(self._layout_fields())
        self._first_message = max(self.series - 1, 0) * (self.count + 2)

    def start(self) -> Message | None:
        if self.dialect != "stins":
            return None
        header = {
            "htype": "header",
            "filename": f"series_{self.series}.h5",
            "msg_number": self._first_message,
        }
        metadata = {**self.metadata, **(self.start_appendix or {})}
        return [json.dumps(part).encode() for part in (header, metadata) if part]

    def image(self, frame_number: int) -> Message:
        members = self._layout
        if self.dialect == "array-1.0":
            members += b', "frame": %d' % frame_number
        elif self.dialect == "stins":
            members += b', "frame": %d, "msg_number": %d' % (
                frame_number,
                self._first_message + 1 + frame_number,
            )
        if self.appendix is not None and (extra := self._appendix(frame_number)):
            members += b", " + _members(extra)
        return [b"{%s}" % members, self._payload(frame_number)]

    def end(self) -> Message | None:
        if self.dialect != "stins":
            return None
        return [
            json.dumps({"htype": "series_end", "msg_number": self._first_message + self.count + 1}).encode()
        ]

    def _layout_fields(self) -> dict[str, Any]:
        frames = self.frames
        encoding = {} if frames.encoding == "none" else {"encoding": frames.encoding}
        if self.dialect == "pyzmq":
            return {"dtype": str(frames.dtype), "shape": frames.shape, **encoding}
        layout = {"type": frames.dtype.name, "shape": frames.shape}
        byte_order = {"endianness": "big"} if self._is_big_endian else {}
        if self.dialect == "stins":
            return {"htype": "image", **layout, "compression": frames.encoding, **byte_order}
        return {"htype": "array-1.0", **layout, "endianness": "little", **byte_order, **encoding}


def _members(fields: dict[str, Any]) -> bytes:
    """A JSON object without its braces."""
    return json.dumps(fields).encode()[1:-1]
