"""Compress a frame as detectors do."""

import struct
from collections.abc import Callable, Iterator
from typing import Any

import lz4.block
import numpy as np
import zstandard
from numpy.typing import NDArray

ENCODINGS = ("bslz4", "bszstd", "lz4", "lz4-hdf5", "none")

_CHUNK_HEADER = struct.Struct(">QI")  # decoded bytes, block bytes
_BLOCK_LENGTH = struct.Struct(">I")


def compress(frame: NDArray[Any], encoding: str, block_bytes: int = 8192) -> bytes:
    """Encode the frame's pixels, row-major and in their own byte order.

    `bslz4`, `bszstd` and `lz4-hdf5` give an HDF5 chunk, 12-byte header included. `lz4` gives one bare
    block for the whole frame.
    """
    pixels = frame.tobytes()
    match encoding:
        case "none":
            return pixels
        case "lz4":
            return _lz4_block(pixels)
        case "lz4-hdf5":
            return _hdf5_lz4_chunk(pixels, block_bytes)
        case "bslz4":
            return _bitshuffle_chunk(pixels, frame.itemsize, block_bytes, _lz4_block)
        case "bszstd":
            return _bitshuffle_chunk(pixels, frame.itemsize, block_bytes, zstandard.ZstdCompressor().compress)
    raise ValueError(f"unknown encoding {encoding!r}: choose from {', '.join(ENCODINGS)}")


def _lz4_block(block: bytes) -> bytes:
    return bytes(lz4.block.compress(block, store_size=False))


def _hdf5_lz4_chunk(pixels: bytes, block_bytes: int) -> bytes:
    pieces = [_CHUNK_HEADER.pack(len(pixels), block_bytes)]
    for offset in range(0, len(pixels), block_bytes):
        block = pixels[offset : offset + block_bytes]
        packed = _lz4_block(block)
        # A length equal to the block's size marks an uncompressed block, so compress only if the result is
        # shorter.
        stored = packed if len(packed) < len(block) else block
        pieces += [_BLOCK_LENGTH.pack(len(stored)), stored]
    return b"".join(pieces)


def _bitshuffle_chunk(
    pixels: bytes, element_bytes: int, block_bytes: int, pack: Callable[[bytes], bytes]
) -> bytes:
    group_bytes = 8 * element_bytes
    if block_bytes <= 0 or block_bytes % group_bytes:
        raise ValueError(f"block_bytes must be a positive multiple of {group_bytes}, not {block_bytes}")
    shuffled_bytes = len(pixels) - len(pixels) % group_bytes
    pieces = [_CHUNK_HEADER.pack(len(pixels), block_bytes)]
    for block in _shuffled_blocks(
        np.frombuffer(pixels, np.uint8)[:shuffled_bytes], element_bytes, block_bytes
    ):
        packed = pack(block)
        pieces += [_BLOCK_LENGTH.pack(len(packed)), packed]
    pieces.append(pixels[shuffled_bytes:])
    return b"".join(pieces)


def _shuffled_blocks(pixels: NDArray[np.uint8], element_bytes: int, block_bytes: int) -> Iterator[bytes]:
    whole_bytes = pixels.size - pixels.size % block_bytes
    for span, size in (
        (pixels[:whole_bytes], block_bytes),
        (pixels[whole_bytes:], pixels.size - whole_bytes),
    ):
        if span.size:
            by_byte = span.reshape(-1, size // element_bytes, element_bytes).transpose(0, 2, 1).copy()
            planes = [np.packbits(by_byte & (1 << bit), axis=2, bitorder="little") for bit in range(8)]
            yield from (block.tobytes() for block in np.stack(planes, axis=2))
