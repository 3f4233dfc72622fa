"""Where a batch's payloads go on the device: the copies to make, and the table that the decoder reads."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ingestd.calibration.assembly import HEADER_GAP_BYTES
from ingestd.device.feed import frame_stride
from ingestd.device.frame_group import FrameGroup
from ingestd.formats import host_decode
from ingestd.formats.events import FormatError
from ingestd.receive.ring import Slot

# Bytes between two payloads are uploaded with them, since a copy of its own costs more than a short gap.
# From this size on they are skipped: they are then mostly another channel's frame.
_SKIPPED_GAP_BYTES = 128 << 10

PayloadTable = NDArray[np.int64]
"""A row of (offset, size) for each frame of a batch, without the chunks' headers.

An assembled frame has a row for each port, with the size 0 where it lacks that port.
"""


def plan_uploads(groups: list[FrameGroup], table: PayloadTable) -> Iterator[tuple[NDArray[np.uint8], int]]:
    """Yield each stretch of bytes to upload, with its offset in the device's buffer, and fill in `table`."""
    position = row = 0
    for group in groups:
        frames, source = group.frames, group.source
        offsets, sizes, header_bytes = frames.offsets, frames.sizes, frames.layout.header_bytes
        if len(frames) == 1:
            # NumPy's calls below would add to the latency of a lone frame.
            begin, size = offsets.item(), sizes.item()
            table[row] = position + header_bytes, size - header_bytes
            if size:
                yield source[begin : begin + size], position
            position, row = position + size, row + 1
            continue
        gaps = offsets[1:] - offsets[:-1] - sizes[:-1]
        cuts = [0, *(np.flatnonzero(gaps >= _SKIPPED_GAP_BYTES) + 1).tolist(), len(frames)]
        for first, stop in itertools.pairwise(cuts):
            begin, end = offsets.item(first), offsets.item(stop - 1) + sizes.item(stop - 1)
            table[row + first : row + stop, 0] = offsets[first:stop] + (position - begin + header_bytes)
            if end > begin:
                yield source[begin:end], position
            position += end - begin
        table[row : row + len(frames), 1] = sizes - header_bytes
        row += len(frames)


def point_into_ring(groups: list[FrameGroup], table: PayloadTable) -> None:
    """Fill in `table` for a device that reads the ring in place."""
    row = 0
    for group in groups:
        frames, slot = group.frames, group.lease.slots[0]
        assert slot.index is not None
        rows, header_bytes = table[row : row + len(frames)], frames.layout.header_bytes
        rows[:, 0] = frames.offsets + (slot.index * slot.array.size + header_bytes)
        rows[:, 1] = frames.sizes - header_bytes
        row += len(frames)


def plan_assembled_uploads(
    groups: list[FrameGroup], table: PayloadTable
) -> Iterator[tuple[NDArray[np.uint8], int]]:
    """Like `plan_uploads`, for assembled frames."""
    slots, numbers, offsets, size = _payloads_of_ports(groups, table)
    rows = np.lexsort((offsets, numbers))[np.count_nonzero(numbers < 0) :]
    numbers, offsets, position = numbers[rows], offsets[rows], 0
    is_apart = (np.diff(numbers) != 0) | (np.diff(offsets) > size + HEADER_GAP_BYTES)
    for first, stop in itertools.pairwise([0, *(np.flatnonzero(is_apart) + 1).tolist(), len(rows)]):
        begin, end = offsets.item(first), offsets.item(stop - 1) + size
        table[rows[first:stop], 0] = offsets[first:stop] + (position - begin)
        yield slots[numbers[first]].array[begin:end], position
        position += end - begin


def point_assembled_into_ring(groups: list[FrameGroup], table: PayloadTable) -> None:
    slots, numbers, offsets, _ = _payloads_of_ports(groups, table)
    starts = np.array([(slot.index or 0) * slot.array.size for slot in slots])
    table[: len(numbers), 0] = starts[numbers] + offsets


def _payloads_of_ports(
    groups: list[FrameGroup], table: PayloadTable
) -> tuple[list[Slot], NDArray[np.int64], NDArray[np.int64], int]:
    """Fill in the sizes. Returns the slots, each row's position among them or -1, its offset, and size."""
    assembly, slots, numbers, offsets = groups[0].frames.layout.assembly, dict[Slot, int](), [], []
    assert assembly
    for group in groups:
        own = np.array([*(slots.setdefault(slot, len(slots)) for slot in group.lease.slots), -1])
        places = group.frames.rows["places"].reshape(-1, 2)
        numbers.append(own[places[:, 0]])
        offsets.append(places[:, 1])
    by_row = np.concatenate(numbers)
    table[: len(by_row), 1] = (by_row >= 0) * assembly.port_bytes
    return list(slots), by_row, np.concatenate(offsets), assembly.port_bytes


def decode_on_host(
    groups: list[FrameGroup],
    pixels: NDArray[np.uint8],
    table: PayloadTable,
    parallel_map: Callable[..., Iterator[Any]],
) -> dict[int, str]:
    """Decode the frames into `pixels`, and fill in `table`. Returns why frames are corrupt, by position."""
    layout = groups[0].frames.layout
    size, stride = layout.frame_bytes, frame_stride(layout.frame_bytes)
    chunks = [
        group.source.data[offset : offset + length]
        for group in groups
        for offset, length in zip(group.frames.offsets.tolist(), group.frames.sizes.tolist(), strict=True)
    ]
    corrupt = {}

    def decode(position: int) -> None:
        table[position] = position * stride, size
        try:
            host_decode.decode_into(pixels[position * stride :][:size], chunks[position], layout)
        except FormatError as error:
            corrupt[position] = str(error)
            # The device then finds the payload too short, and its kernels pass over the frame.
            table[position, 1] = 0

    # Threads pay only for large frames, for which the libraries release the GIL long enough.
    list((parallel_map if size > 256 << 10 else map)(decode, range(len(chunks))))
    return corrupt
