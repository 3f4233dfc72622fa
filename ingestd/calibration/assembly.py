"""Where each pixel of a PSI detector's ports lies in the assembled frame."""

from __future__ import annotations

import functools
import json
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

CHIP_PIXELS = 256
NO_PIXEL = -1
HEADER_GAP_BYTES = 2048
"""Payloads that are no further apart, as with only a header between them, are uploaded in one copy."""

Pair = tuple[int, int]


class Port(NamedTuple):
    name: str
    origin: Pair
    """The first row and column that it takes up."""
    part: Pair
    """Which part of its module it is, down and across."""
    turns: int = 0
    """Quarter turns, in the sense of NumPy's rot90."""
    flips_rows: bool = False


class Module(NamedTuple):
    """What all ports of a detector have in common."""

    port_shape: Pair
    parts: Pair = (1, 1)
    """How many ports a module has, down and across."""
    has_double_pixels: bool = False
    has_gain_bits: bool = False
    """Its raw words are not counts, so they cannot be divided among places."""
    bits: int = 16

    def start_of(self, axis: int, part: int) -> int:
        """Where a part begins within its module. With the number of parts, it is the module's length."""
        raw = part * self.port_shape[axis]
        if not (self.has_double_pixels and part):
            return raw
        return raw + 2 * (raw // CHIP_PIXELS) - (2 if part == self.parts[axis] else 1)

    def shape_of(self, port: Port) -> Pair:
        """The rows and columns that a port takes up."""
        rows, columns = (
            self.start_of(axis, part + 1) - self.start_of(axis, part) for axis, part in enumerate(port.part)
        )
        return (columns, rows) if port.turns % 2 else (rows, columns)


class PixelMap(NamedTuple):
    """Each array has the assembled shape. A double pixel has two places, and four where two edges cross."""

    sources: NDArray[np.int32]
    """The pixel that a place belongs to, counted through all ports in turn, or NO_PIXEL."""
    counts: NDArray[np.uint8]
    """How many places that pixel has."""
    ranks: NDArray[np.uint8]
    """Which of them this one is. Place 0 is the pixel's own, and the others lie between the chips."""


class Assembly(NamedTuple):
    shape: Pair
    module: Module
    ports: tuple[Port, ...]
    double_pixels: str = "keep"

    @property
    def port_bytes(self) -> int:
        return -(-self.module.port_shape[0] * self.module.port_shape[1] * self.module.bits // 8)

    @property
    def wire_bytes(self) -> int:
        """The most that is uploaded for one frame."""
        return len(self.ports) * (self.port_bytes + HEADER_GAP_BYTES)

    @property
    def pixel_map(self) -> PixelMap:
        return _pixel_map(self)

    @property
    def sources(self) -> NDArray[np.int32]:
        """Like those of `pixel_map`, with NO_PIXEL in the places that `double_pixels` leaves empty."""
        sources, _, ranks = self.pixel_map
        return sources if self.double_pixels == "split" else np.where(ranks, NO_PIXEL, sources)

    @property
    def shares(self) -> NDArray[np.uint8] | None:
        """Among how many places each pixel's signal is divided. None if no pixel's is."""
        is_split = self.double_pixels == "split" and self.module.has_double_pixels
        return self.pixel_map.counts if is_split else None

    @property
    def masked(self) -> NDArray[np.bool_]:
        masked: NDArray[np.bool_] = self.sources == NO_PIXEL
        return masked | (self.pixel_map.counts > 1) if self.double_pixels == "mask" else masked

    def place(self, ports: NDArray[Any], fill: Any) -> NDArray[Any]:
        """Assemble values of the shape (..., ports, rows, columns). Each of a pixel's places gets a copy."""
        sources = self.sources
        placed: NDArray[Any] = ports.reshape(*ports.shape[:-3], -1).take(sources, axis=-1)
        placed[..., sources == NO_PIXEL] = fill
        return placed

    def take_apart(self, assembled: NDArray[Any]) -> NDArray[Any]:
        """The reverse of `place`, by the value in each pixel's own place."""
        sources, _, ranks = self.pixel_map
        is_own = (sources != NO_PIXEL) & (ranks == 0)
        ports = np.empty((*assembled.shape[:-2], np.count_nonzero(is_own)), assembled.dtype)
        ports[..., sources[is_own]] = assembled[..., is_own]
        return ports.reshape(*assembled.shape[:-2], len(self.ports), *self.module.port_shape)

    def to_json(self) -> str:
        own = {"module": self.module._asdict(), "ports": [port._asdict() for port in self.ports]}
        return json.dumps(self._asdict() | own)

    @classmethod
    def from_json(cls, text: str | bytes) -> Assembly:
        def with_tuples(fields: dict[str, Any]) -> dict[str, Any]:
            return {key: tuple(one) if isinstance(one, list) else one for key, one in fields.items()}

        fields = json.loads(text, object_hook=with_tuples)
        own = {"module": Module(**fields["module"]), "ports": tuple(Port(**one) for one in fields["ports"])}
        return cls(**fields | own)


@functools.lru_cache(2)
def _pixel_map(assembly: Assembly) -> PixelMap:
    module, shape = assembly.module, assembly.shape
    whole = PixelMap(np.full(shape, NO_PIXEL, np.int32), np.ones(shape, np.uint8), np.zeros(shape, np.uint8))
    rows, columns = module.port_shape
    for index, port in enumerate(assembly.ports):
        y, y_counts, y_ranks = (values[:, None] for values in _along(module, 0, port.part[0]))
        x, x_counts, x_ranks = _along(module, 1, port.part[1])
        sources = (index * rows + (rows - 1 - y if port.flips_rows else y)) * columns + x
        (top, left), (height, width) = port.origin, module.shape_of(port)
        own = sources, y_counts * x_counts, y_ranks * x_counts + x_ranks
        for array, values in zip(list[NDArray[Any]](whole), own, strict=True):
            array[top : top + height, left : left + width] = np.rot90(values, port.turns)
    return whole


def _along(module: Module, axis: int, part: int) -> tuple[NDArray[Any], ...]:
    """The three arrays of `PixelMap`, along one axis of one port."""
    length = module.port_shape[axis]
    raw = part * length + np.arange(length)
    ends_chip = (raw % CHIP_PIXELS == CHIP_PIXELS - 1) & (raw < module.parts[axis] * length - 1)
    begins_chip = (raw % CHIP_PIXELS == 0) & (raw > 0)
    counts = 1 + (ends_chip | begins_chip) * module.has_double_pixels
    pixels = np.arange(length).repeat(counts)
    is_second = np.diff(pixels, prepend=-1) == 0
    return pixels, counts[pixels], (counts[pixels] == 2) & (is_second == ends_chip[pixels])
