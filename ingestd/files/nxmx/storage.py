"""How frames are stored: the HDF5 filter that reads a sender's payloads, and those payloads as chunks."""

import math
import struct
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ingestd.formats.chunks import FRAMED_CODECS, HEADER_BYTES
from ingestd.formats.events import PACKED_BITS, Codec, FormatError, Frames, Layout
from ingestd.formats.host_decode import decode_into

_BITSHUFFLE, _LZ4 = 32008, 32004
_BITSHUFFLE_CODECS = {Codec.BITSHUFFLE: (0,), Codec.BSLZ4: (2,), Codec.BSZSTD: (3, 3)}
_SKIPS_THE_FILTER = 1


class Storage(NamedTuple):
    """What all frames of a data file have in common."""

    shape: tuple[int, int]
    dtype: np.dtype[Any]
    """In the sender's byte order."""
    filter_id: int = 0
    filter_values: tuple[int, ...] = ()

    @classmethod
    def of(cls, layout: Layout) -> "Storage":
        plain = cls(layout.shape, layout.dtype.newbyteorder(">") if layout.big_endian else layout.dtype)
        if _has_no_filter(layout) or layout.codec is Codec.RAW:
            return plain
        if codec := _BITSHUFFLE_CODECS.get(layout.codec):
            # The filter's version, the element size, and 0 for a block size that each chunk gives itself.
            return plain._replace(
                filter_id=_BITSHUFFLE, filter_values=(0, 4, layout.element_bytes, 0, *codec)
            )
        return plain._replace(filter_id=_LZ4, filter_values=(0,))


def fill_value(dtype: np.dtype[Any]) -> NDArray[Any]:
    """What a lost frame reads as: an unsigned type's maximum, a signed type's minimum, or NaN."""
    if dtype.kind == "f":
        return np.array(math.nan, dtype)
    return np.array(np.iinfo(dtype).max if dtype.kind == "u" else np.iinfo(dtype).min, dtype)


class Chunks(NamedTuple):
    """A chunk for each frame of a table. Together the `pieces` are the chunks, end to end."""

    pieces: list[bytes | memoryview]
    sizes: NDArray[np.int64]
    skipped: int = 0
    """HDF5's mask of the filters that do not apply to them."""


def as_chunks(frames: Frames, source: NDArray[np.uint8], storage: Storage) -> Chunks:
    """The pieces are views of `source`, unless no filter reads the frames as they are.

    They are then decoded here, and one that does not decode gets the size 0.
    """
    layout, view = frames.layout, source.data
    places = zip(frames.offsets.tolist(), (frames.offsets + frames.sizes).tolist(), strict=True)
    payloads: list[bytes | memoryview] = [view[start:end] for start, end in places]
    # HDF5's LZ4 filter takes a block of the frame's own size for uncompressed.
    is_ambiguous = layout.codec is Codec.LZ4_WHOLE and bool((frames.sizes == layout.frame_bytes).any())
    if _has_no_filter(layout) or is_ambiguous or Storage.of(layout) != storage:
        return _decoded(payloads, layout, storage)
    if layout.codec is Codec.LZ4_WHOLE:
        heads = [struct.pack(">QII", layout.frame_bytes, layout.frame_bytes, len(one)) for one in payloads]
        return _with_heads(heads, payloads, frames.sizes + HEADER_BYTES + 4)
    if layout.codec in FRAMED_CODECS and not layout.header_has_sizes:
        heads = [struct.pack(">QI", layout.frame_bytes, layout.block_bytes)] * len(payloads)
        bodies = [payload[layout.header_bytes :] for payload in payloads]
        return _with_heads(heads, bodies, frames.sizes + HEADER_BYTES - layout.header_bytes)
    return Chunks(payloads, frames.sizes)


def _has_no_filter(layout: Layout) -> bool:
    return layout.column_major or layout.codec in PACKED_BITS


def _with_heads(heads: list[bytes], bodies: list[bytes | memoryview], sizes: NDArray[np.int64]) -> Chunks:
    return Chunks([piece for pair in zip(heads, bodies, strict=True) for piece in pair], sizes)


def _decoded(payloads: list[bytes | memoryview], layout: Layout, storage: Storage) -> Chunks:
    pieces: list[bytes | memoryview] = []
    sizes = np.zeros(len(payloads), np.int64)
    for index, payload in enumerate(payloads):
        pixels = np.empty(layout.frame_bytes, np.uint8)
        try:
            decode_into(pixels, memoryview(payload), layout)
        except FormatError:
            continue
        pieces.append(pixels.view(layout.dtype).astype(storage.dtype, copy=False).view(np.uint8).data)
        sizes[index] = layout.frame_bytes
    return Chunks(pieces, sizes, _SKIPS_THE_FILTER if storage.filter_id else 0)
