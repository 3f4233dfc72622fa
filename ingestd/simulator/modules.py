"""Where the pixels of a JUNGFRAU of several modules lie, and which port sends them."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ingestd.simulator.geometry import Shape

RAW_MODULE = (512, 1024)

_CHIP = 256
_PLACED_MODULE = (514, 1030)
_PITCH = (550, 1038)


class Port(NamedTuple):
    """One UDP port: a module, or half of one."""

    module: int
    raw_rows: slice
    """Which of the module's rows it sends."""
    row: int
    column: int
    """With `row`, its place in the grid of ports, as the headers give it."""


@dataclass(frozen=True)
class ModuleGrid:
    """Modules are numbered down the columns, as slsDetectorPackage numbers them."""

    rows: int
    columns: int
    interfaces: int = 1

    @property
    def count(self) -> int:
        return self.rows * self.columns

    @property
    def shape(self) -> Shape:
        """That of the assembled detector."""
        top, left = self._origin(self.count - 1)
        return top + _PLACED_MODULE[0], left + _PLACED_MODULE[1]

    @property
    def ports(self) -> list[Port]:
        height = RAW_MODULE[0] // self.interfaces
        return [
            Port(
                module,
                slice(half * height, (half + 1) * height),
                module % self.rows * self.interfaces + half,
                module // self.rows,
            )
            for module in range(self.count)
            for half in range(self.interfaces)
        ]

    def collect(self, light: NDArray[Any], module: int) -> NDArray[Any]:
        """What a module's raw pixels get of an assembled image. Double pixels add their empty neighbours."""
        top, left = self._origin(module)
        seen = light[top : top + _PLACED_MODULE[0], left : left + _PLACED_MODULE[1]]
        for axis, size in enumerate(RAW_MODULE):
            firsts = _places(size)
            firsts[_CHIP::_CHIP] -= 1  # a chip's first pixel begins in the empty place before it
            seen = np.add.reduceat(seen, firsts, axis)
        return seen

    def place(self, raw: NDArray[Any], module: int, assembled: NDArray[Any]) -> None:
        """Put a module's raw pixels into the last two axes of `assembled`."""
        top, left = self._origin(module)
        assembled[..., top + _places(RAW_MODULE[0])[:, None], left + _places(RAW_MODULE[1])] = raw

    def _origin(self, module: int) -> Shape:
        column, row = divmod(module, self.rows)
        return row * _PITCH[0], column * _PITCH[1]


def _places(size: int) -> NDArray[np.int64]:
    """Where each raw row or column lies in its module: two places are left empty between chips."""
    raw = np.arange(size)
    return raw + 2 * (raw // _CHIP)
