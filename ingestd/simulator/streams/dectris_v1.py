"""DECTRIS SIMPLON Stream V1."""

import hashlib
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from ingestd.simulator.streams import dectris
from ingestd.simulator.streams.base import Message, Stream, compact_json

_IMAGE = b'{"frame":%d,"hash":"%s","htype":"dimage-1.0","series":%d}'
_TIMES = b'{"htype":"dconfig-1.0","real_time":%d,"start_time":%d,"stop_time":%d}'
_START_TIME = b'{"htype":"dconfig-1.0","start_time":%d}'
_NO_TIMES = b'{"htype":"dconfig-1.0"}'


class DectrisV1Stream(Stream):
    name = "dectris-v1"
    encodings: ClassVar = {"bslz4": "bslz4", "lz4": "lz4", "none": "none"}
    describes_detector = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._period_ns = round((self.frame_time or 0) * 1e9)
        self._exposure_ns = round((self.count_time or 0) * 1e9)
        self._descriptions: dict[int, tuple[bytes, bytes]] = {}

    def start(self) -> Message:
        first = {"header_detail": self.header_detail, "htype": "dheader-1.0", "series": self.series}
        parts = [compact_json(first)]
        if self.header_detail != "none":
            parts.append(compact_json(self._configuration()))
        if self.header_detail == "all":
            if self.is_simulated:
                parts += _table_parts("dflatfield-1.0", dectris.flat_field(self))
            if (mask := self.mask_of()) is not None:
                parts += _table_parts("dpixelmask-1.0", mask)
            if self.is_simulated:
                true_rates = np.linspace(0, 4.5e6, 1001)
                table = np.column_stack([true_rates, true_rates * np.exp(-true_rates / 3.7e6)])
                parts += _table_parts("dcountrate_table-1.0", table.astype("<f4"))
        if self.start_appendix is not None:
            parts.append(_appendix_part(self.start_appendix))
        return parts

    def image(self, frame_number: int) -> Message:
        payload = self._payload(frame_number)
        description, digest = self._descriptions.get(len(payload)) or self._describe(len(payload))
        parts = [
            _IMAGE % (frame_number, digest, self.series),
            description,
            payload,
            self._times(frame_number),
        ]
        if self.appendix is not None:
            parts.append(_appendix_part(self._appendix(frame_number)))
        return parts

    def end(self) -> Message:
        return [compact_json({"htype": "dseries_end-1.0", "series": self.series})]

    def _times(self, frame_number: int) -> bytes:
        if not self.frame_time:
            return _NO_TIMES
        start_ns = frame_number * self._period_ns
        if not self._exposure_ns:
            return _START_TIME % start_ns
        return _TIMES % (self._exposure_ns, start_ns, start_ns + self._exposure_ns)

    def _describe(self, size: int) -> tuple[bytes, bytes]:
        """Part 2 for a payload of this size, and its MD5, which is what the detector calls `hash`."""
        frames = self.frames
        codec = {"bslz4": f"bs{8 * frames.dtype.itemsize}-lz4", "lz4": "lz4", "none": ""}[frames.encoding]
        description = compact_json(
            {
                "encoding": codec + (">" if self._is_big_endian else "<"),
                "htype": "dimage_d-1.0",
                "shape": frames.shape[::-1],
                "size": size,
                "type": frames.dtype.name,
            }
        )
        digest = hashlib.md5(description, usedforsecurity=False).hexdigest().encode()
        self._descriptions[size] = description, digest
        return description, digest

    def _configuration(self) -> dict[str, Any]:
        simulated = {
            "auto_summation": True,
            "bit_depth_readout": 16,
            "data_collection_date": dectris.timestamp(),
            "eiger_fw_version": "release-2022.1.1",
            "software_version": "1.8.0",
            "trigger_mode": "ints",
        }
        return {
            **(simulated if self.is_simulated else {}),
            **dectris.experiment(self),
            **({"frame_time": self.frame_time} if self.frame_time else {}),
            "bit_depth_image": 8 * self.frames.dtype.itemsize,
            "compression": self.frames.encoding,
            "nimages": self.count,
            "ntrigger": 1,
            "x_pixels_in_detector": self.frames.shape[1],
            "y_pixels_in_detector": self.frames.shape[0],
            **self.metadata,
        }


def _table_parts(htype: str, table: NDArray[Any]) -> Message:
    return [
        compact_json({"htype": htype, "shape": table.shape[::-1], "type": table.dtype.name}),
        table.tobytes(),
    ]


def _appendix_part(appendix: Any) -> bytes:
    """An appendix is free text, so text goes as it is and anything else as JSON."""
    if isinstance(appendix, bytes):
        return appendix
    return appendix.encode() if isinstance(appendix, str) else compact_json(appendix)
