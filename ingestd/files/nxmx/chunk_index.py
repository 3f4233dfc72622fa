"""The index of a data file's chunks: HDF5's version 1 B-tree, built with NumPy.

HDF5 takes microseconds for each chunk, under a lock that all threads share. This way takes nanoseconds. The
"HDF5 File Format Specification" has the layout, under "Version 1 B-trees".
"""

import numpy as np
from numpy.typing import NDArray

UNDEFINED = 2**64 - 1
_FAN_OUT = 64
# A chunk's key is its size, the filters that it has skipped, and its place: row, 0, 0, 0.
_KEY = [("size", "<u4"), ("skipped", "<u4"), ("row", "<u8"), ("zeros", "<u8", 3)]
ENTRY = np.dtype([*_KEY, ("address", "<u8")])
_NODE = np.dtype(
    [
        *[("signature", "S4"), ("type", "u1"), ("level", "u1"), ("used", "<u2")],
        *[("left", "<u8"), ("right", "<u8"), ("entries", ENTRY, _FAN_OUT), ("last_key", _KEY)],
    ]
)
_CHUNK_NODE = 1

Entries = NDArray[np.void]


class ChunkIndex:
    """Nodes are only ever appended to the file, so the tree that a reader follows never changes under it."""

    def __init__(self, entries: Entries | None = None) -> None:
        self._entries = np.empty(0, ENTRY)
        self._added = [] if entries is None else [entries]
        self._leaves = np.empty(0, ENTRY)
        """An entry for each leaf that is in the file and still right."""

    def add(self, entries: Entries) -> None:
        self._added.append(entries)

    def remove(self, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        """Returns those of the rows that it had."""
        own = self.entries["row"].astype(np.int64)
        is_removed = np.isin(own, rows)
        self._entries, self._leaves = self._entries[~is_removed], self._leaves[:0]
        return own[is_removed]

    @property
    def entries(self) -> Entries:
        """By ascending row."""
        if self._added:
            lowest = min(entries["row"].min() for entries in self._added)
            unchanged = int(self._entries["row"].searchsorted(lowest))
            rest = np.concatenate([self._entries[unchanged:], *self._added])
            rest = rest[rest["row"].argsort(kind="stable")]
            self._entries, self._added = np.concatenate([self._entries[:unchanged], rest]), []
            self._leaves = self._leaves[: max(0, unchanged - 1) // _FAN_OUT]
        return self._entries

    def build(self, address: int, *, whole: bool) -> tuple[bytes, int]:
        """The nodes to write at `address`, and the address of their root.

        Leaves that have not changed are used again, unless `whole` is set. Only a whole tree has all the
        links between siblings, which HDF5 needs to change a dataset but not to read it.
        """
        if not len(entries := self.entries):
            return b"", UNDEFINED
        end_row = int(entries["row"][-1]) + 1
        kept = self._leaves[: 0 if whole else (len(entries) - 1) // _FAN_OUT]
        nodes, above = _level(entries[len(kept) * _FAN_OUT :], 0, end_row, address)
        self._leaves = above = np.concatenate([kept, above])
        levels = [nodes]
        while len(above) > 1:
            address += levels[-1].nbytes
            nodes, above = _level(above, len(levels), end_row, address)
            levels.append(nodes)
        return b"".join(level.tobytes() for level in levels), int(above["address"][0])


def leaf_bytes(entry_count: int) -> int:
    """The size of a whole tree's leaves, which it begins with."""
    return -(-entry_count // _FAN_OUT) * _NODE.itemsize


def read_leaves(leaves: bytes, entry_count: int) -> Entries:
    return np.frombuffer(leaves, _NODE)["entries"].reshape(-1)[:entry_count].copy()


def _level(entries: Entries, level: int, end_row: int, address: int) -> tuple[Entries, Entries]:
    """Nodes for these entries, to be written at `address`, and an entry for each node."""
    count = -(-len(entries) // _FAN_OUT)
    # A node's last key is the next one's first. The very last lies behind the last chunk.
    padded = np.zeros(count * _FAN_OUT + 1, ENTRY)
    padded[: len(entries)], padded["row"][len(entries)] = entries, end_row
    nodes = np.zeros(count, _NODE)
    nodes["signature"], nodes["type"], nodes["level"] = b"TREE", _CHUNK_NODE, level
    nodes["used"] = np.minimum(_FAN_OUT, len(entries) - _FAN_OUT * np.arange(count))
    nodes["entries"] = padded[:-1].reshape(count, _FAN_OUT)
    for name in ("size", "skipped", "row"):
        nodes["last_key"][name] = padded[name][_FAN_OUT::_FAN_OUT]
    above = padded[:-1:_FAN_OUT].copy()
    above["address"] = address + _NODE.itemsize * np.arange(count)
    nodes["left"][0] = nodes["right"][-1] = UNDEFINED
    nodes["left"][1:], nodes["right"][:-1] = above["address"][:-1], above["address"][1:]
    return nodes, above
