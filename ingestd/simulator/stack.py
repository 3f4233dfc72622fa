"""An HDF5 or NeXus stack of images, or an EIGER master file, as a stream."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ingestd.errors import UserError
from ingestd.files.frames.hdf5 import Hdf5Frames
from ingestd.files.frames.hdf5_metadata import CUTOFF
from ingestd.formats.events import Codec
from ingestd.simulator.compress import compress
from ingestd.simulator.streams import EncodedFrames, Stream, find_format
from ingestd.simulator.streams.base import PIXEL_TYPES
from ingestd.simulator.streams.dectris_v2 import DectrisV2Stream

_ENCODINGS: dict[Codec | None, str] = {
    Codec.BSLZ4: "bslz4",
    Codec.BSZSTD: "bszstd",
    Codec.LZ4_BLOCKS: "lz4-hdf5",
}


@contextmanager
def open_stack(
    path: Path, dataset: str | None, format: str, warn: Callable[[str], None], channel: str | None = None
) -> Iterator[Stream]:
    """Open the file's frames as a stream of one series. Each frame is read when it is sent.

    `channel` picks one of the file's channels, or names the only one.
    """
    stream_type = find_format(format)
    with Hdf5Frames(f"{path}::{dataset or ''}") as frames:
        indices = frames.select_channels(channel)
        if len(indices) > 1 and stream_type is not DectrisV2Stream:
            raise UserError(
                f"{path} has the channels {', '.join(frames.channels)}, and {format} carries one: "
                "choose it with --channel, or use --format dectris-v2"
            )
        names = [channel] if channel else list(frames.channels) or ["threshold_1"]
        masks = {
            name: mask
            for name, index in zip(names, indices, strict=True)
            if (mask := frames.mask_of(index)) is not None
        }
        experiment = _experiment(frames, names, indices, by_channel=stream_type is DectrisV2Stream)
        for warning in frames.warnings:
            warn(warning)
        if not stream_type.describes_detector and (lost := _decisive(experiment, has_mask=bool(masks))):
            warn(f"The format {format} cannot carry the file's {lost}: use dectris-v2, or set `corrections`.")
        payloads = [_Payloads(frames, index, stream_type.encodings.values()) for index in indices]
        frame_time = experiment.pop("frame_time", 0)
        yield stream_type(
            EncodedFrames(frames.shape, payloads[0].dtype, payloads[0].encoding, payloads[0], payloads),
            frames.frame_count,
            frame_time=frame_time if frame_time > 0 else None,
            mask=masks or None,
            channels=names,
            experiment=experiment,
        )


def _experiment(
    frames: Hdf5Frames, names: list[str], indices: list[int], *, by_channel: bool
) -> dict[str, Any]:
    """The file's metadata, with the thresholds of the channels that are sent."""
    experiment = dict(frames.metadata)
    if experiment.get("count_time", 0) < 0:
        del experiment["count_time"]
    if isinstance(stored := experiment.get("threshold_energy"), dict):
        del experiment["threshold_energy"]
        own = zip(names, (frames.channels[index] for index in indices), strict=True)
        if thresholds := {name: stored[channel] for name, channel in own if channel in stored}:
            experiment["threshold_energy"] = thresholds if by_channel else thresholds[names[0]]
    return experiment


def _decisive(experiment: dict[str, Any], *, has_mask: bool) -> str:
    """What the file says about which pixels are valid, in words."""
    stated = {
        "mask": has_mask,
        "saturation value": CUTOFF in experiment,
        "error value": "error_value" in experiment,
    }
    return " or ".join(name for name, is_stated in stated.items() if is_stated)


class _Payloads(Sequence[bytes]):
    """A channel's frames, in its chunks' encoding if the format carries that, else uncompressed."""

    def __init__(self, frames: Hdf5Frames, channel_index: int, carried: Collection[str]) -> None:
        self._frames = frames
        self._channel_index = channel_index
        self._codec = next((codec for codec in frames.codecs if _ENCODINGS.get(codec) in carried), None)
        self.encoding = _ENCODINGS.get(self._codec, "none")
        self.dtype = frames.stored_dtype if frames.stored_dtype.name in PIXEL_TYPES else frames.dtype
        # Leave room, since noise compresses to more than the frame's size.
        self._buffer = np.empty(2 * frames.layout.frame_bytes + 1024, np.uint8)

    def __len__(self) -> int:
        return self._frames.frame_count

    def __getitem__(self, number: Any) -> Any:
        if not 0 <= number < len(self):
            raise IndexError(number)
        image = self._frames.image_of(self._channel_index, number)
        if self._codec:
            (stored,) = self._frames.read(self._buffer, image, image + 1)
            if stored.layout.codec is self._codec:
                return self._buffer[: stored.sizes[0]].tobytes()
        return compress(self._frames.pixels(image, self.dtype), self.encoding)
