"""Tell the user on stderr how a long job is going."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.filesize import decimal
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from ingestd.simulator.playback import Tally

_BAR_PERIOD_S = 0.2
_LINE_PERIOD_S = 10.0


def say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


@contextmanager
def show_progress(verb: str, noun: str, fraction: Callable[[Tally], float] | None = None) -> Iterator[Tally]:
    """Give a tally to count in, and show it: as a bar on a terminal, as a line now and then elsewhere.

    A thread does the showing, so that the job pays nothing for it. The last line gives the totals.
    """
    tally, done, began = Tally(), threading.Event(), time.monotonic()
    console = Console(stderr=True)

    def figures() -> str:
        seconds = max(time.monotonic() - began, 1e-6)
        return (
            f"{verb} {tally.count} {noun}, {decimal(tally.bytes)}, in {seconds:.1f} s "
            f"({tally.count / seconds:,.0f}/s, {decimal(round(tally.bytes / seconds))}/s)"
        )

    def show_lines() -> None:
        shown = 0
        while not done.wait(_LINE_PERIOD_S):
            if tally.count == shown:  # a tool that waits for days must not fill its log
                continue
            shown = tally.count
            say(f"{fraction(tally):.0%}: {figures()}" if fraction else figures())

    def show_bar() -> None:
        columns = BarColumn(), TextColumn("{task.description}"), TimeRemainingColumn()
        with Progress(*columns, console=console, transient=True, auto_refresh=False) as bar:
            task = bar.add_task(figures(), total=1 if fraction else None)
            while not done.wait(_BAR_PERIOD_S):
                bar.update(
                    task, description=figures(), completed=fraction(tally) if fraction else 0, refresh=True
                )

    display = threading.Thread(target=show_bar if console.is_terminal else show_lines, daemon=True)
    display.start()
    try:
        yield tally
    finally:
        done.set()
        display.join()
    say(figures())
