"""DECTRIS Stream V2: one CBOR map a message."""

import secrets
from typing import Any, ClassVar

import cbor2
import numpy as np
from numpy.typing import NDArray

from ingestd.simulator.streams import dectris
from ingestd.simulator.streams.base import Message, Stream

_CLOCK_HZ = 50_000_000
_SELF_DESCRIBED = b"\xd9\xd9\xf7"
_DATE_TAG, _MATRIX_TAG, _COMPRESSED_TAG = 0, 40, 56500
_TYPED_ARRAY_TAGS = {
    **{"|u1": 64, ">u2": 65, ">u4": 66, "<u2": 69, "<u4": 70},
    **{"|i1": 72, ">i2": 73, ">i4": 74, "<i2": 77, "<i4": 78},
    **{">f4": 81, "<f4": 85},
}
_V2_NAMES = {
    "countrate_correction_applied": "countrate_correction_enabled",
    "countrate_correction_count_cutoff": "saturation_value",
    "description": "detector_description",
    "detector_number": "detector_serial_number",
    "flatfield_correction_applied": "flatfield_enabled",
    "photon_energy": "incident_energy",
    "pixel_mask_applied": "pixel_mask_enabled",
    "virtual_pixel_correction_applied": "virtual_pixel_interpolation_enabled",
    "wavelength": "incident_wavelength",
    "x_pixel_size": "pixel_size_x",
    "y_pixel_size": "pixel_size_y",
}
_UNSIGNED, _BYTES, _ARRAY, _MAP, _TAG = 0x00, 0x40, 0x80, 0xA0, 0xC0


class DectrisV2Stream(Stream):
    """A Stream V2 series. Images are joined from pre-encoded pieces, several times faster than by cbor2."""

    name = "dectris-v2"
    encodings: ClassVar = {"bslz4": "bslz4", "bszstd": "bszstd", "lz4": "lz4-hdf5", "none": "none"}
    has_channels = True
    describes_detector = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.unique_id = "".join(secrets.choice("0123456789ABCDEFGHJKMNPQRSTVWXYZ") for _ in range(26))
        self.channel_names = (
            [f"threshold_{number + 1}" for number in range(self.channels)]
            if isinstance(self.channels, int)
            else list(self.channels)
        )
        self._date = cbor2.CBORTag(_DATE_TAG, dectris.timestamp())
        self._period_ticks = round((self.frame_time or 0) * _CLOCK_HZ)
        self._exposure_ticks = round((self.count_time or 0) * _CLOCK_HZ)

        constant: dict[str, Any] = {}
        if self._exposure_ticks:
            constant["real_time"] = [self._exposure_ticks, _CLOCK_HZ]
        if self.is_simulated:
            constant["series_date"] = self._date
        # Each time that is known, with its key, and how long after the exposure's start it is.
        self._times = [(_items("start_time") + _head(_ARRAY, 2), 0)] if self.frame_time else []
        if self.frame_time and self._exposure_ticks:
            self._times.append((_items("stop_time") + _head(_ARRAY, 2), self._exposure_ticks))
        self._clock = _head(_UNSIGNED, _CLOCK_HZ)
        self._before_id = (
            _SELF_DESCRIBED
            + _head(_MAP, 5 + len(constant) + len(self._times) + (self.appendix is not None))
            + _items(
                "type", "image", "series_id", self.series, "series_unique_id", self.unique_id, "image_id"
            )
        )
        self._after_id = b"".join(_items(*pair) for pair in constant.items())
        self._before_payloads = [_items(name) + self._matrix_opening() for name in self.channel_names]
        self._before_payloads[0] = _items("data") + _head(_MAP, self.channel_count) + self._before_payloads[0]

    def start(self) -> Message:
        fields: dict[str, Any] = {
            "channels": self.channel_names,
            "image_dtype": self.frames.dtype.name,
            "image_size_x": self.frames.shape[1],
            "image_size_y": self.frames.shape[0],
            "number_of_images": self.count,
            **({"frame_time": self.frame_time} if self.frame_time else {}),
            **self._experiment_fields(),
        }
        if self.is_simulated:
            fields |= {"arm_date": self._date, "virtual_pixel_interpolation_enabled": True}
        if self.header_detail == "all":
            masks = {name: self.mask_of(name) for name in self.channel_names}
            fields["pixel_mask"] = {name: _matrix(mask) for name, mask in masks.items() if mask is not None}
        if self.header_detail == "all" and self.is_simulated:
            fields["countrate_correction_lookup_table"] = _typed_array(np.arange(4096, dtype="<u4"))
            fields["flatfield"] = dict.fromkeys(self.channel_names, _matrix(dectris.flat_field(self)))
        if self.start_appendix is not None:
            fields["user_data"] = self.start_appendix
        fields.update(self.metadata)
        return [_SELF_DESCRIBED + cbor2.dumps(self._identity("start") | dict(sorted(fields.items())))]

    def image(self, frame_number: int) -> Message:
        return [self.image_head(frame_number) + self.image_data(frame_number)]

    def end(self) -> Message:
        return [_SELF_DESCRIBED + cbor2.dumps(self._identity("end"))]

    def image_head(self, frame_number: int) -> bytes:
        """An image message up to its `data` key: all that changes when the same pixels are sent again."""
        start_ticks = frame_number * self._period_ticks
        pieces = [self._before_id, _head(_UNSIGNED, frame_number), self._after_id]
        for key, later_ticks in self._times:
            pieces += (key, _head(_UNSIGNED, start_ticks + later_ticks), self._clock)
        if self.appendix is not None:
            pieces.append(_items("user_data", self._appendix(frame_number)))
        return b"".join(pieces)

    def image_data(self, frame_number: int) -> bytes:
        """The rest of an image message after `image_head`: the `data` key and each channel's pixels."""
        pieces: list[bytes] = []
        for channel, opening in enumerate(self._before_payloads):
            payload = self._payload(frame_number, channel)
            pieces += (opening, _head(_BYTES, len(payload)), payload)
        return b"".join(pieces)

    def _identity(self, kind: str) -> dict[str, Any]:
        return {"type": kind, "series_id": self.series, "series_unique_id": self.unique_id}

    def _experiment_fields(self) -> dict[str, Any]:
        fields = {_V2_NAMES.get(name, name): value for name, value in dectris.experiment(self).items()}
        if (energy := fields.get("threshold_energy")) is not None and not isinstance(energy, dict):
            step = 0.5 if self.is_simulated else 0
            fields["threshold_energy"] = {
                name: energy * (1 + index * step) for index, name in enumerate(self.channel_names)
            }
        # DECTRIS gives the distance only together with the beam centre. Jungfraujoch's `detector_distance`
        # serves where that is not known.
        if {"detector_distance", "beam_center_x", "beam_center_y", "pixel_size_x", "pixel_size_y"} <= set(
            fields
        ):
            center = [fields[f"beam_center_{axis}"] * fields[f"pixel_size_{axis}"] for axis in "xy"]
            fields["detector_translation"] = [*center, -fields.pop("detector_distance")]
        return fields

    def _matrix_opening(self) -> bytes:
        """A channel's tags and shape, up to its byte string."""
        frames = self.frames
        opening = _head(_TAG, _MATRIX_TAG) + _head(_ARRAY, 2) + _items(frames.shape)
        opening += _head(_TAG, _TYPED_ARRAY_TAGS[frames.dtype.str])
        if frames.encoding == "none":
            return opening
        codec = ("lz4", 0) if frames.encoding == "lz4-hdf5" else (frames.encoding, frames.dtype.itemsize)
        return opening + _head(_TAG, _COMPRESSED_TAG) + _head(_ARRAY, 3) + _items(*codec)


def _head(kind: int, number: int) -> bytes:
    """The opening of a CBOR item, in its shortest form."""
    if number < 24:
        return (kind | number).to_bytes()
    if number < 1 << 8:
        return ((kind | 24) << 8 | number).to_bytes(2)
    if number < 1 << 16:
        return ((kind | 25) << 16 | number).to_bytes(3)
    if number < 1 << 32:
        return ((kind | 26) << 32 | number).to_bytes(5)
    return ((kind | 27) << 64 | number).to_bytes(9)


def _items(*values: Any) -> bytes:
    return b"".join(map(cbor2.dumps, values))


def _typed_array(values: NDArray[Any]) -> cbor2.CBORTag:
    return cbor2.CBORTag(_TYPED_ARRAY_TAGS[values.dtype.str], values.tobytes())


def _matrix(values: NDArray[Any]) -> cbor2.CBORTag:
    return cbor2.CBORTag(_MATRIX_TAG, [values.shape, _typed_array(values)])
