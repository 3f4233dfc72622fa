"""The first look at a payload: its size, and the 12-byte header of a chunk of blocks."""

import struct
from itertools import repeat

from ingestd.formats.events import BadFrame, Codec, FormatError, Frames, Layout

HEADER_BYTES = 12
FRAMED_CODECS = (Codec.BSLZ4, Codec.BSZSTD, Codec.LZ4_BLOCKS)
_LZ4_MAX_RATIO = 255
_ZSTD_MAX_RATIO = 40_000

_unpack_header = struct.Struct(">QI").unpack_from


def default_block_bytes(element_bytes: int) -> int:
    return max(128, 8192 // element_bytes // 8 * 8) * element_bytes


def open_chunk(payload: memoryview, layout: Layout) -> tuple[Layout, int]:
    """The layout with its block size, and how many header bytes to step over."""
    total, size = layout.frame_bytes, len(payload)
    if layout.codec in (Codec.RAW, Codec.NIBBLES, Codec.BITSHUFFLE):
        needed = -(-total // 2) if layout.codec is Codec.NIBBLES else total
        if size != needed:
            raise FormatError(f"the payload has {size} bytes where its shape and type need {needed}")
        return layout, 0
    # Refusing what cannot expand that far keeps a lying header from costing memory.
    if size * (_ZSTD_MAX_RATIO if layout.codec is Codec.BSZSTD else _LZ4_MAX_RATIO) < total:
        raise FormatError(f"{size} compressed bytes cannot hold a frame of {total}")
    if layout.codec is Codec.LZ4_WHOLE:
        return layout, 0

    shuffled = layout.codec is not Codec.LZ4_BLOCKS
    group_bytes = 8 * layout.element_bytes if shuffled else 1
    if shuffled and total % layout.element_bytes:
        raise FormatError(f"{total} bytes are no whole number of {layout.element_bytes}-byte elements")
    # A header begins with four zero bytes. A chunk without one begins with a block's length, never zero.
    if size < HEADER_BYTES or payload[:4] != bytes(4) or size == total < group_bytes:
        if not shuffled:
            raise FormatError("the lz4 chunk has no header")
        claimed, block_bytes, skipped = 0, 0, 0
    else:
        (claimed, block_bytes), skipped = _unpack_header(payload), HEADER_BYTES
    if claimed not in (0, total):
        raise FormatError(f"the chunk holds {claimed} bytes where its shape and type need {total}")
    if block_bytes % group_bytes:
        raise FormatError(f"the block size {block_bytes} is no multiple of 8 elements")
    block_bytes = block_bytes or (default_block_bytes(layout.element_bytes) if shuffled else total)
    # A block size beyond the frame means one block, and should not look too large for the device.
    return layout._replace(
        block_bytes=min(block_bytes, max(group_bytes, total - total % group_bytes))
    ), skipped


def open_chunks(frames: Frames, view: memoryview) -> list[Frames | BadFrame]:
    """Split a table where block sizes change and frames are bad. Offsets then point behind the headers."""
    if frames.joined is not None:
        view = memoryview(frames.joined)
    if _all_alike(frames, view):
        # The smallest stands for all: they differ in size alone, and only too small a size is a fault.
        return _open_alike(frames, view, frames.sizes.index(min(frames.sizes))) or _open_each(frames, view)
    return _open_each(frames, view)


def _all_alike(frames: Frames, view: memoryview) -> bool:
    count = len(frames)
    if count == 1 or (
        frames.sizes.count(frames.layout.frame_bytes) == count > 0 and frames.layout.codec is Codec.RAW
    ):
        return True
    if (
        frames.layout.codec not in FRAMED_CODECS
        or min(frames.sizes) <= 8 * frames.layout.element_bytes + HEADER_BYTES
    ):
        return False
    headers = list(map(_unpack_header, repeat(view), frames.offsets))
    return headers.count(headers[0]) == count


def _open_alike(frames: Frames, view: memoryview, example: int) -> list[Frames | BadFrame]:
    offset = frames.offsets[example]
    try:
        frames.layout, skipped = open_chunk(view[offset : offset + frames.sizes[example]], frames.layout)
    except FormatError:
        return []
    if skipped:
        frames.offsets = [offset + skipped for offset in frames.offsets]
        frames.sizes = [size - skipped for size in frames.sizes]
    return [frames]


def _open_each(frames: Frames, view: memoryview) -> list[Frames | BadFrame]:
    opened: list[Frames | BadFrame] = []
    for row, (offset, size) in enumerate(zip(frames.offsets, frames.sizes, strict=True)):
        try:
            layout, skipped = open_chunk(view[offset : offset + size], frames.layout)
        except FormatError as error:
            number = frames.numbers[row] if frames.numbers else None
            opened.append(BadFrame(frames.key, frames.channel, number, str(error)))
            continue
        run = opened[-1] if opened else None
        if not isinstance(run, Frames) or run.layout != layout:
            run = frames.cut(0, 0)
            run.layout = layout
            opened.append(run)
        run.numbers += frames.numbers[row : row + 1]
        run.fields += frames.fields[row : row + 1]
        run.times.append(frames.times[row])
        run.offsets.append(offset + skipped)
        run.sizes.append(size - skipped)
    return opened
