"""Decoding on the host: for masks, and for frames that a device cannot split among its work-items.

The lz4 and zstandard libraries check their bounds, which the bitshuffle library does not.
"""

import contextlib
import re
from collections.abc import Callable
from typing import Any

import lz4.block
import numpy as np
import zstandard
from numpy.typing import NDArray

from ingestd.formats.chunks import default_block_bytes, open_chunk
from ingestd.formats.events import Codec, FormatError, Layout

_BIT_TRANSPOSE_STEPS = ((7, 0x00AA00AA00AA00AA), (14, 0x0000CCCC0000CCCC), (28, 0x00000000F0F0F0F0))
_CACHED_BYTES = 256 << 10


def decode_chunk(payload: memoryview, layout: Layout) -> NDArray[Any]:
    """Check and decode a whole payload, header included, into a new frame."""
    layout = open_chunk(payload, layout)
    pixels = np.empty(layout.frame_bytes, np.uint8)
    decode_into(pixels, payload, layout)
    return pixels.view(layout.dtype).reshape(layout.shape)


def decode_into(out: NDArray[np.uint8], chunk: memoryview, layout: Layout) -> None:
    """Fill `out` with row-major, little-endian pixels. `layout` is what `open_chunk` returned."""
    codec, payload = layout.codec, chunk[layout.header_bytes :]
    if codec is Codec.NIBBLES:
        packed = np.frombuffer(payload, np.uint8)
        out[0::2], out[1::2] = packed >> 4, (packed & 15)[: out.size // 2]
    elif codec is Codec.TWELVE_BITS:
        _unpack_twelve_bits(out.view(np.uint16), np.frombuffer(payload, np.uint8))
    elif codec is Codec.LZ4_WHOLE:
        # areaDetector's plugin pads a compressed frame to its uncompressed size.
        out.data[:] = _expand(_padded_lz4 if len(payload) == out.size else _lz4, payload, out.size)
    elif codec in (Codec.RAW, Codec.BITSHUFFLE):
        out.data[:] = payload
    else:
        _expand_blocks(out.data, payload, layout)
    if codec in (Codec.BSLZ4, Codec.BSZSTD, Codec.BITSHUFFLE):
        _unshuffle(out, layout.element_bytes, layout.block_bytes or default_block_bytes(layout.element_bytes))
    pixels = out.view(layout.dtype)
    if layout.big_endian:
        pixels.byteswap(inplace=True)
    if layout.column_major:
        pixels[:] = pixels.reshape(layout.shape[::-1]).T.flatten()


def _unpack_twelve_bits(pixels: NDArray[np.uint16], packed: NDArray[np.uint8]) -> None:
    """Two pixels lie in three bytes, the lowest bits first."""
    shared = packed[1::3].astype(np.uint16)
    pixels[0::2] = packed[0::3] | (shared & 15) << 8
    pixels[1::2] = shared[: pixels.size // 2] >> 4 | packed[2::3].astype(np.uint16) << 4


def _padded_lz4(block: memoryview, size: int) -> bytes:
    """Expand a block that may have other bytes behind it.

    LZ4 refuses such a block at its last literals, and its error code is their position. Their number stands
    just before them, and gives the block's end. Walking the sequences in Python would take 100 times longer.
    """
    try:
        return _lz4(block, size)
    except lz4.block.LZ4BlockError as error:
        code = re.search(r"Error code: (\d+)", str(error))
        if not code or not 1 < int(code[1]) <= len(block):
            raise
    literals = int(code[1]) - 1
    last = block[literals - 1]
    # The number is either in a token's high nibble, or 15 plus the bytes behind the token.
    with contextlib.suppress(lz4.block.LZ4BlockError):
        if len(expanded := _lz4(block[: literals + (last >> 4)], size)) == size:
            return expanded
    full_bytes = literals - 1 - len(bytes(block[: literals - 1]).rstrip(b"\xff"))
    return _lz4(block[: literals + 15 + 255 * full_bytes + last], size)


def _lz4(block: memoryview, size: int) -> bytes:
    expanded: bytes = lz4.block.decompress(block, uncompressed_size=size)
    return expanded


def _zstd_reader() -> Callable[[memoryview, int], bytes]:
    decompressor = zstandard.ZstdDecompressor()

    def expand(block: memoryview, size: int) -> bytes:
        # Check the size first: zstandard would allocate whatever size the block claims.
        if zstandard.frame_content_size(block) not in (-1, size):
            return b""
        return decompressor.decompress(block, max_output_size=size)

    return expand


def _expand(reader: Callable[[memoryview, int], bytes], block: memoryview, size: int) -> bytes:
    try:
        expanded = reader(block, size)
    except (lz4.block.LZ4BlockError, zstandard.ZstdError) as error:
        raise FormatError("a compressed block is damaged") from error
    if len(expanded) != size:
        raise FormatError("a compressed block expands to the wrong size")
    return expanded


def _expand_blocks(out: memoryview, payload: memoryview, layout: Layout) -> None:
    shuffled = layout.codec is not Codec.LZ4_BLOCKS
    reader = _zstd_reader() if layout.codec is Codec.BSZSTD else _lz4
    blocked_bytes = len(out) - (len(out) % (8 * layout.element_bytes) if shuffled else 0)
    position = 0
    for start in range(0, blocked_bytes, layout.block_bytes):
        size = min(layout.block_bytes, blocked_bytes - start)
        length = int.from_bytes(payload[position : position + 4], "big")
        position += 4 + length
        if position > len(payload):
            raise FormatError("the payload ends before its last block")
        block = payload[position - length : position]
        out[start : start + size] = block if length == size and not shuffled else _expand(reader, block, size)
    if len(payload) - position != len(out) - blocked_bytes:
        raise FormatError("the payload does not end where its blocks do")
    out[blocked_bytes:] = payload[position:]


def _unshuffle(data: NDArray[np.uint8], element_bytes: int, block_bytes: int) -> None:
    whole = data.size - data.size % block_bytes
    step = max(1, _CACHED_BYTES // block_bytes) * block_bytes
    for start in range(0, whole, step):
        _unshuffle_blocks(data[start : min(start + step, whole)], element_bytes, block_bytes)
    if last := (data.size - whole) // (8 * element_bytes) * (8 * element_bytes):
        _unshuffle_blocks(data[whole : whole + last], element_bytes, last)


def _unshuffle_blocks(data: NDArray[np.uint8], element_bytes: int, block_bytes: int) -> None:
    plane_bytes = block_bytes // (8 * element_bytes)
    planes = data.reshape(-1, element_bytes, 8, plane_bytes)
    # Each word takes one byte from eight planes: an 8 x 8 matrix of bits, which three swaps transpose.
    words = planes.transpose(0, 1, 3, 2).copy().view("<u8")
    for shift, mask in _BIT_TRANSPOSE_STEPS:
        swapped = (words ^ (words >> shift)) & mask
        words ^= swapped ^ (swapped << shift)
    element_parts = words.view(np.uint8).reshape(-1, element_bytes, plane_bytes * 8)
    elements = data.reshape(-1, plane_bytes * 8, element_bytes)
    for byte in range(element_bytes):
        elements[:, :, byte] = element_parts[:, byte]
