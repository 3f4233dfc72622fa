"""The demo's figures on a terminal, redrawn in place, or else as plain lines."""

import math
import time
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from rich.console import Console, Group
from rich.live import Live
from rich.panel import Panel
from rich.table import Table
from rich.text import Text

from ingestd.cli.demo.checks import describe_ledger
from ingestd.cli.demo.figures import Figures

_BLOCKS = " ▁▂▃▄▅▆▇█"
_ASCII_BLOCKS = " .#"
_LABEL_WIDTH = 6
_Q_TICK = 10


def plot(q: NDArray[Any], intensity: NDArray[Any], width: int, height: int, blocks: str) -> list[str]:
    """Lines of a bar chart. A column shows the largest of its bins, so that no ring is lost."""
    columns = min(max(width - _LABEL_WIDTH, 10), len(q))
    bars = np.maximum.reduceat(np.nan_to_num(intensity), np.arange(columns) * len(q) // columns)
    # Round the top of the scale up in coarse steps, so that it holds still while the beam flickers.
    top = 5 * max(1, math.ceil(bars.max() / 5))
    steps = len(blocks) - 1
    levels = np.rint(bars / top * height * steps).astype(int)
    lines = []
    for row in reversed(range(height)):
        label = {height - 1: str(top), 0: "0"}.get(row, "")
        cells = "".join(blocks[fill] for fill in np.clip(levels - row * steps, 0, steps))
        lines.append(f"{label:>{_LABEL_WIDTH - 2}} |{cells}".rstrip())
    axis = ""
    for tick in range(_Q_TICK, int(q[-1]) + 1, _Q_TICK):
        axis = f"{axis:<{_LABEL_WIDTH + int(np.searchsorted(q, tick)) * columns // len(q)}}{tick}"
    return [*lines, axis]


class View:
    def __init__(self, figures: Figures) -> None:
        self._figures = figures
        self._console = console = Console(highlight=False, markup=False)
        self._live = Live(console=console, auto_refresh=False) if console.is_interactive else None
        self._interval_s = 0.2 if self._live else 1.0
        self._due = 0.0

    def say(self, line: str, style: str | None = None) -> None:
        self._console.print(line, style=style, soft_wrap=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._live:
            self._live.stop()

    def update(self) -> None:
        """Redraw, if a redraw is due. It is cheap enough to call for each message."""
        if self._figures.curve is None or (now := time.monotonic()) < self._due:
            return
        is_first, self._due = not self._due, now + self._interval_s
        if self._live:
            self._live.update(self._panel(), refresh=True)
            self._live.start()
        elif not is_first:
            self.say("; ".join(f"{name.lower()} {text}" for name, text in self._rows().items()))

    def finish(self) -> None:
        if self._live:
            self._live.update(self._panel())
            self._live.stop()
        elif self._figures.curve:
            self.say("I(q) of the last frame, in counts against q in nm^-1:")
            self.say("\n".join(plot(*self._figures.curve, 78, 10, _ASCII_BLOCKS)))

    def _rows(self) -> dict[str, str]:
        figures = self._figures
        rows = {"Frames": f"{figures.frames:,}", "Speed": figures.speed(), "Ring": "-", "Ledger": "-"}
        if ring := figures.ring:
            rows["Ring"] = f"{ring['slots_in_use']} of {ring['slots']} {ring['memory']} slots in use"
        if figures.ledger:
            rows["Ledger"] = f"of series {figures.series_ended} {describe_ledger(figures.ledger)}"
        return rows

    def _panel(self) -> Panel:
        table = Table.grid(padding=(0, 2))
        table.add_column(style="bold")
        for name, text in self._rows().items():
            table.add_row(name, text.removeprefix("of "))
        console = self._console
        assert self._figures.curve
        blocks = _ASCII_BLOCKS if console.options.ascii_only else _BLOCKS
        lines = plot(*self._figures.curve, console.width - 5, min(max(console.height - 15, 3), 16), blocks)
        curve = Text("\n".join(lines), style="cyan", no_wrap=True)
        return Panel(Group(table, "", curve), title="ingestd", subtitle="I(q), in counts against q in nm^-1")
