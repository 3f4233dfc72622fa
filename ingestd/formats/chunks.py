"""Checks a payload's size before decoding, and reads the 12-byte header of a chunk of compressed blocks."""

import itertools
import math
import struct

from ingestd.formats.events import PACKED_BITS, UNNUMBERED, BadFrame, Codec, FormatError, Frames, Layout

HEADER_BYTES = 12
FRAMED_CODECS = (Codec.BSLZ4, Codec.BSZSTD, Codec.LZ4_BLOCKS)
_LZ4_MAX_RATIO = 255
_ZSTD_MAX_RATIO = 40_000

_unpack_header = struct.Struct(">QI").unpack_from
_unpack_length = struct.Struct(">I").unpack_from


def default_block_bytes(element_bytes: int) -> int:
    return max(128, 8192 // element_bytes // 8 * 8) * element_bytes


def _longest_payload(layout: Layout) -> int:
    """The largest payload accepted for this layout.

    Even noise, compressed in the smallest blocks, stays below it. Accepting more would only cost device
    memory.
    """
    return 3 * layout.frame_bytes + 1024


def open_chunk(payload: memoryview, layout: Layout) -> Layout:
    """Check a payload, and return `layout` with the chunk's block size and header size filled in.

    Raises FormatError if the payload's size or header does not suit the layout.
    """
    total, size = layout.frame_bytes, len(payload)
    if layout.codec in (Codec.RAW, Codec.BITSHUFFLE) or layout.codec in PACKED_BITS:
        bits = PACKED_BITS.get(layout.codec)
        needed = -(-math.prod(layout.shape) * bits // 8) if bits else total
        if size != needed:
            raise FormatError(f"the payload has {size} bytes where its shape and type need {needed}")
        return layout
    # Refuse a payload too small to expand to the frame, so that a false shape in a header cannot make us
    # allocate much memory.
    if size * (_ZSTD_MAX_RATIO if layout.codec is Codec.BSZSTD else _LZ4_MAX_RATIO) < total:
        raise FormatError(f"{size} compressed bytes cannot hold a frame of {total}")
    if size > _longest_payload(layout):
        raise FormatError(f"{size} compressed bytes are too many for a frame of {total}")
    if layout.codec is Codec.LZ4_WHOLE:
        return layout

    shuffled = layout.codec is not Codec.LZ4_BLOCKS
    group_bytes = 8 * layout.element_bytes if shuffled else 1
    if shuffled and total % layout.element_bytes:
        raise FormatError(f"{total} bytes are no whole number of {layout.element_bytes}-byte elements")
    # A header begins with four zero bytes. A chunk without one begins with a block's length, never zero.
    if size < HEADER_BYTES or payload[:4] != bytes(4) or size == total < group_bytes:
        if not shuffled:
            raise FormatError("the lz4 chunk has no header")
        claimed, block_bytes, header_bytes = 0, 0, 0
    else:
        (claimed, block_bytes), header_bytes = _unpack_header(payload), HEADER_BYTES
    if claimed not in (0, total):
        raise FormatError(f"the chunk holds {claimed} bytes where its shape and type need {total}")
    if block_bytes % group_bytes:
        raise FormatError(f"the block size {block_bytes} is no multiple of 8 elements")
    has_sizes = bool(claimed and block_bytes)
    block_bytes = block_bytes or (default_block_bytes(layout.element_bytes) if shuffled else total)
    # A block size larger than the frame means a single block. Reduce it to the frame's size, or the block
    # could seem too large to decode on the device.
    block_bytes = min(block_bytes, max(group_bytes, total - total % group_bytes))
    return layout._replace(block_bytes=block_bytes, header_bytes=header_bytes, header_has_sizes=has_sizes)


def size_without_padding(payload: memoryview, layout: Layout) -> int:
    """Where a bitshuffle chunk's last byte is, in a payload that may go on behind it.

    A damaged chunk keeps its size, so that it fails later as any other does.
    """
    try:
        layout = open_chunk(payload, layout)
        leftover = layout.frame_bytes % (8 * layout.element_bytes)
        end = layout.header_bytes
        for _ in range(0, layout.frame_bytes - leftover, layout.block_bytes):
            end += 4 + _unpack_length(payload, end)[0]
    except (FormatError, struct.error):
        return len(payload)
    return min(end + leftover, len(payload))


def open_chunks(frames: Frames, view: memoryview, begin_alike: bool) -> list[Frames | BadFrame]:
    """Apply `open_chunk` to each row, and split the table where the block size changes or a frame is bad.

    `begin_alike` says that all the payloads have the same first HEADER_BYTES.
    """
    if frames.joined is not None:
        view = memoryview(frames.joined)

    def open_row(row: int) -> Layout | str:
        offset = frames.offsets.item(row)
        try:
            return open_chunk(view[offset : offset + frames.sizes.item(row)], frames.layout)
        except FormatError as error:
            return str(error)

    # If the chunks differ only in size and none is too large, checking the smallest checks them all.
    smallest = int(frames.sizes.argmin()) if len(frames) > 1 else 0
    if _differ_only_in_size(frames, smallest, begin_alike) and not isinstance(
        found := open_row(smallest), str
    ):
        frames.layout = found
        return [frames]

    opened: list[Frames | BadFrame] = []
    for outcome, group in itertools.groupby(range(len(frames)), open_row):
        rows = list(group)
        run = frames.cut(rows[0], rows[-1] + 1)
        if isinstance(outcome, str):
            numbers = (None if number == UNNUMBERED else number for number in run.numbers.tolist())
            opened += (BadFrame(frames.key, frames.channel, number, outcome) for number in numbers)
        else:
            run.layout = outcome
            opened.append(run)
    return opened


def _differ_only_in_size(frames: Frames, smallest: int, begin_alike: bool) -> bool:
    if len(frames) == 1:
        return True
    if frames.layout.codec not in FRAMED_CODECS:
        return bool(frames.sizes.max() == frames.sizes[smallest])
    if frames.sizes[smallest] <= 8 * frames.layout.element_bytes + HEADER_BYTES:
        return False
    return begin_alike and bool(frames.sizes.max() <= _longest_payload(frames.layout))
