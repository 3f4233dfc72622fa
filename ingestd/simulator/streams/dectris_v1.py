"""DECTRIS SIMPLON Stream V1."""

import hashlib
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from ingestd.simulator.streams import dectris
from ingestd.simulator.streams.base import Message, Stream, compact_json

_IMAGE = b'{"frame":%d,"hash":"%s","htype":"dimage-1.0","series":%d}'
_TIMES = b'{"htype":"dconfig-1.0","real_time":%d,"start_time":%d,"stop_time":%d}'


class DectrisV1Stream(Stream):
    name = "dectris-v1"
    encodings: ClassVar = {"bslz4": "bslz4", "lz4": "lz4", "none": "none"}

    def __post_init__(self) -> None:
        super().__post_init__()
        self._period_ns = round(self.frame_time * 1e9)
        self._exposure_ns = round(self.count_time * 1e9)
        self._descriptions: dict[int, tuple[bytes, bytes]] = {}

    def start(self) -> Message:
        first = {"header_detail": self.header_detail, "htype": "dheader-1.0", "series": self.series}
        parts = [compact_json(first)]
        if self.header_detail != "none":
            parts.append(compact_json(self._configuration()))
        if self.header_detail == "all":
            true_rates = np.linspace(0, 4.5e6, 1001)
            table = np.column_stack([true_rates, true_rates * np.exp(-true_rates / 3.7e6)]).astype("<f4")
            parts += _table_parts("dflatfield-1.0", dectris.flat_field(self))
            parts += _table_parts("dpixelmask-1.0", dectris.pixel_mask(self))
            parts += _table_parts("dcountrate_table-1.0", table)
        if self.start_appendix is not None:
            parts.append(_appendix_part(self.start_appendix))
        return parts

    def image(self, frame_number: int) -> Message:
        payload = self._payload(frame_number)
        description, digest = self._descriptions.get(len(payload)) or self._describe(len(payload))
        start_ns = frame_number * self._period_ns
        parts = [
            _IMAGE % (frame_number, digest, self.series),
            description,
            payload,
            _TIMES % (self._exposure_ns, start_ns, start_ns + self._exposure_ns),
        ]
        if self.appendix is not None:
            parts.append(_appendix_part(self._appendix(frame_number)))
        return parts

    def end(self) -> Message:
        return [compact_json({"htype": "dseries_end-1.0", "series": self.series})]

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
        return {
            "auto_summation": True,
            "bit_depth_image": 8 * self.frames.dtype.itemsize,
            "bit_depth_readout": 16,
            "compression": self.frames.encoding,
            "countrate_correction_applied": True,
            "data_collection_date": dectris.timestamp(),
            "eiger_fw_version": "release-2022.1.1",
            "flatfield_correction_applied": True,
            "frame_time": self.frame_time,
            "nimages": self.count,
            "ntrigger": 1,
            "pixel_mask_applied": True,
            "software_version": "1.8.0",
            "trigger_mode": "ints",
            "x_pixels_in_detector": self.frames.shape[1],
            "y_pixels_in_detector": self.frames.shape[0],
            **dectris.experiment(self),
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
