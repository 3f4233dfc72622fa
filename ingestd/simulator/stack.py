"""An HDF5 or NeXus stack of images, or an EIGER master file, as a stream."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ingestd.files.frames.hdf5 import Hdf5Frames
from ingestd.formats.events import Codec
from ingestd.simulator.compress import compress
from ingestd.simulator.streams import EncodedFrames, Stream, find_format

_ENCODINGS: dict[Codec | None, str] = {
    Codec.BSLZ4: "bslz4",
    Codec.BSZSTD: "bszstd",
    Codec.LZ4_BLOCKS: "lz4-hdf5",
}


@contextmanager
def open_stack(path: Path, dataset: str | None, format: str, warn: Callable[[str], None]) -> Iterator[Stream]:
    """Open the file's frames as a stream of one series. Each frame is read when it is sent."""
    stream_type = find_format(format)
    with Hdf5Frames(f"{path}::{dataset or ''}") as frames:
        for warning in frames.warnings:
            warn(warning)
        payloads = _Payloads(frames, stream_type.encodings.values())
        experiment = dict(frames.metadata)
        yield stream_type(
            EncodedFrames(frames.shape, frames.stored_dtype, payloads.encoding, payloads),
            frames.count,
            frame_time=max(experiment.pop("frame_time", 0.001), 0.0),
            mask=frames.mask,
            experiment=experiment,
        )


class _Payloads(Sequence[bytes]):
    """A file's frames as payloads, in its chunks' encoding if the format carries that, else uncompressed."""

    def __init__(self, frames: Hdf5Frames, carried: Collection[str]) -> None:
        self._frames = frames
        self._codec = next((codec for codec in frames.codecs if _ENCODINGS.get(codec) in carried), None)
        self.encoding = _ENCODINGS.get(self._codec, "none")
        # Leave room, since noise compresses to more than the frame's size.
        self._buffer = np.empty(2 * frames.layout.frame_bytes + 1024, np.uint8)

    def __len__(self) -> int:
        return self._frames.count

    def __getitem__(self, number: Any) -> Any:
        if not 0 <= number < len(self):
            raise IndexError(number)
        if self._codec:
            (stored,) = self._frames.read(self._buffer, number, number + 1)
            if stored.layout.codec is self._codec:
                return self._buffer[: stored.sizes[0]].tobytes()
        return compress(self._frames.stored_pixels(number), self.encoding)
