"""One port of PSI's slsReceiver."""

import json
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from ingestd.errors import UserError
from ingestd.simulator.streams.base import Message, Stream

_CLOCK_HZ = 10_000_000
_PACKET_BYTES = 8192
_GENERIC, _JUNGFRAU = 0, 3

# In the order in which slsDetectorPackage 9.2 writes them; the values are those of an end message.
_BLANK_HEADER: dict[str, Any] = {
    **{"jsonversion": 5, "bitmode": 0, "fileIndex": 0, "detshape": [0, 0], "shape": [0, 0], "size": 0},
    **{"acqIndex": 0, "frameIndex": 0, "progress": 0, "fname": "", "data": 0, "completeImage": 0},
    **{"frameNumber": 0, "expLength": 0, "packetNumber": 0, "detSpec1": 0, "timestamp": 0, "modId": 0},
    **{"row": 0, "column": 0, "detSpec2": 0, "detSpec3": 0, "detSpec4": 0, "detType": 0, "version": 0},
    **{"flipRows": 0, "quad": 0, "rx_roi": [0, 0, 0, 0]},
}


@dataclass
class SlsStream(Stream):
    """One port's stream. The ports form one column of modules, and `port`, from 0, is sent as `row`."""

    name = "sls"
    encodings: ClassVar = {"none": "none"}
    has_channels = True
    pixel_types = ("uint8", "uint16", "uint32")

    port: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self._is_big_endian:
            raise UserError("sls carries little-endian pixels only")
        rows, columns = self.frames.shape
        size = rows * columns * self.frames.dtype.itemsize
        self._header = _BLANK_HEADER | {
            "bitmode": 8 * self.frames.dtype.itemsize,
            "fileIndex": self.series,
            "detshape": [1, max(self.channel_count, self.port + 1)],
            "shape": [columns, rows],
            "size": size,
            "fname": "//run" if self.experiment is None else self.experiment.get("source_file", ""),
            "data": 1,
            "completeImage": 1,
            "expLength": round((self.count_time or 0) * _CLOCK_HZ),
            "packetNumber": -(-size // _PACKET_BYTES),
            "modId": 1234 + self.port if self.is_simulated else 0,
            "row": self.port,
            "detType": _JUNGFRAU if self.is_simulated else _GENERIC,
            "version": 2,
            "rx_roi": [0, columns - 1, 0, rows - 1],
            **self.metadata,
        }

    def image(self, frame_number: int) -> Message:
        # The detector's own counter starts at 1, and runs on from one acquisition to the next.
        counter = max(self.series - 1, 0) * self.count + frame_number + 1
        header = self._header | {
            "acqIndex": counter,
            "frameIndex": frame_number,
            "progress": round(100 * (frame_number + 1) / max(self.count, 1), 4),
            "frameNumber": counter,
        }
        if self.frame_time:
            header["timestamp"] = frame_number * round(self.frame_time * _CLOCK_HZ)
        else:
            del header["timestamp"]
        if self.appendix is not None:
            header["addJsonHeader"] = {key: str(value) for key, value in self._appendix(frame_number).items()}
        return [_header_part(header), self._payload(frame_number, self.port)]

    def end(self) -> Message:
        return [_header_part(_BLANK_HEADER)]

    def ports(self) -> list[Self]:
        return [replace(self, port=port) for port in range(self.channel_count)]


def _header_part(header: dict[str, Any]) -> bytes:
    return json.dumps(header, separators=(", ", ":")).encode() + b"\n"
