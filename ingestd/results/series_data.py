"""All the results of one series, in memory."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ingestd.errors import UserError
from ingestd.results.messages import Configuration
from ingestd.results.tables import frame_order, is_sorted


class Arrays(dict[str, NDArray[Any]]):
    """The arrays of one analysis on one channel, by name.

    Attributes
    ----------
    name, channel
        The analysis's name in the configuration, and the channel.
    units
        Each array's unit, or None.
    header
        What its messages said besides: `type`, the names of `regions`, a summary's `frames` and `partial`.
    """

    def __init__(
        self,
        name: str,
        header: dict[str, Any],
        entries: Sequence[Mapping[str, Any]],
        arrays: Mapping[str, NDArray[Any]],
    ) -> None:
        """`entries` describe the arrays, as `arrays` in a message's header does."""
        super().__init__(arrays)
        self.name = name
        self.channel = str(header["channel"])
        self.header = header
        self.units: dict[str, str | None] = {entry["name"]: entry.get("unit") or None for entry in entries}
        self._ragged = [entry["name"] for entry in entries if entry.get("ragged")]
        self._per_frame = [
            entry["name"] for entry in entries if entry["per_frame"] and not entry.get("ragged")
        ]

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Arrays)
            and (self.name, self.header, self.units) == (other.name, other.header, other.units)
            and self.keys() == other.keys()
            and all(
                array.dtype == other[name].dtype and np.array_equal(array, other[name], equal_nan=True)
                for name, array in self.items()
            )
        )

    def __ne__(self, other: object) -> bool:
        return not self == other


def sort_by_frame(results: Iterable[Arrays]) -> list[str]:
    """Put each table's rows in frame order. Gives a warning for each table where that cannot be done."""
    warnings = []
    for table in results:
        if is_sorted(table["frame"]):
            continue
        orders = frame_order(table["frame"], table.get("count"), [len(table[name]) for name in table._ragged])
        if orders is None:
            warnings.append(
                f"The rows of analysis {table.name!r} on channel {table.channel!r} are in the order of "
                "arrival, since its `count` does not match its ragged arrays."
            )
            continue
        for names, order in zip((table._per_frame, table._ragged), orders, strict=True):
            for name in names:
                table[name] = table[name][order]
    return sorted(warnings)


@dataclass(repr=False, kw_only=True)
class SeriesData:
    """All the results of one series.

    Attributes
    ----------
    series, series_uid
        The sender's number, which can repeat or be None, and a string that never repeats.
    metadata, settings
        What the detector said of the series, and the daemon's settings when it started.
    configurations
        Each that it ran under, in order, with its `config` hash, `settings` and `poni` texts.
    versions
        Those of the ingestd and pyFAI that made the results. Empty for those of release 0.1.0.
    ledger
        What became of every frame. If the series' end was not received, it is `{"complete": False}`.
    warnings
        Sentences that you should read before you trust the numbers.
    results, summaries
        All that `result` and `summary` choose from, ordered by analysis, channel and part.
    """

    series: int | None
    series_uid: str
    metadata: dict[str, Any]
    settings: dict[str, Any]
    configurations: list[Configuration]
    versions: dict[str, str]
    ledger: dict[str, Any]
    warnings: list[str]
    results: list[Arrays]
    summaries: list[Arrays]

    def __post_init__(self) -> None:
        self.ledger = self.ledger or {"complete": False}
        for tables in (self.results, self.summaries):
            tables.sort(key=lambda table: (table.name, table.channel))

    @property
    def analyses(self) -> list[str]:
        """The names of the analyses that gave a result or a summary."""
        return sorted({table.name for table in self.results + self.summaries})

    @property
    def channels(self) -> list[str]:
        """The names of the channels that sent frames."""
        return sorted(
            {*self.ledger.get("channels", ()), *(one.channel for one in self.results + self.summaries)}
        )

    def result(self, name: str, channel: str | None = None, part: int | None = None) -> Arrays:
        """An analysis's arrays for all frames, in frame order.

        `channel` is needed only where the analysis ran on several. `part` is needed only where its settings
        or the shape of its arrays changed within the series, and counts from 0.
        """
        return self._choose("result", self.results, name, channel, part)

    def summary(self, name: str, channel: str | None = None, part: int | None = None) -> Arrays:
        """What an analysis gathered over the series. `channel` and `part` are as in `result`."""
        return self._choose("summary", self.summaries, name, channel, part)

    def __repr__(self) -> str:
        facts = ["unnumbered series" if self.series is None else f"series {self.series}"]
        if "processed" in self.ledger:
            facts.append(f"{self.ledger['processed']} processed")
        if self.ledger.get("damaged_count"):
            facts.append(f"{self.ledger['damaged_count']} damaged")
        facts.append("complete" if self.ledger.get("complete") else "INCOMPLETE")
        lines = [f"<SeriesData: {', '.join(facts)}"]
        for method, tables in (("result", self.results), ("summary", self.summaries)):
            for name in dict.fromkeys(table.name for table in tables):
                arrays = dict.fromkeys(array for table in tables if table.name == name for array in table)
                lines.append(f"  {method}({name!r}): {', '.join(arrays)}")
        if len(self.channels) > 1:
            lines.append(f"  channels: {_listed(self.channels)}")
        return "\n".join(lines + [f"  warning: {warning}" for warning in self.warnings]) + ">"

    def _choose(
        self, what: str, tables: list[Arrays], name: str, channel: str | None, part: int | None
    ) -> Arrays:
        if not (found := [table for table in tables if table.name == name]):
            choices = _listed(table.name for table in tables) or "none"
            raise UserError(
                f"this series has no {what} of {name!r}{self._why_absent(what, name)}; it has: {choices}"
            )

        channels = _listed(table.channel for table in found)
        if channel is not None:
            if not (found := [table for table in found if table.channel == str(channel)]):
                raise UserError(
                    f"{name!r} has no {what} on channel {channel!r}; its channels are: {channels}"
                )
        elif found[0].channel != found[-1].channel:
            raise UserError(f"{name!r} ran on several channels: choose one of {channels} with channel=")

        if part is None and len(found) == 1:
            return found[0]
        if part is not None and part in range(len(found)):
            return found[part]
        parts = ", ".join(f"part={number} ({_extent(table)})" for number, table in enumerate(found))
        if part is None:
            raise UserError(
                f"the {what} of {name!r} is in parts, as after a change of settings or shape: choose {parts}"
            )
        raise UserError(f"the {what} of {name!r} has no part {part!r}: choose {parts}")

    def _why_absent(self, what: str, name: str) -> str:
        if name in self.ledger.get("failed_analyses", ()):
            return ", because that analysis failed (see .warnings)"
        if name in self.analyses:
            return f" (try .{'summary' if what == 'result' else 'result'}({name!r}))"
        if self.ledger.get("processed") == 0:
            return ", because no frame was processed (see .ledger)"
        return " (see .warnings)" if self.warnings else ""


def _listed(names: Iterable[str]) -> str:
    return ", ".join(map(repr, dict.fromkeys(names)))


def _extent(table: Arrays) -> str:
    if "frames" in table.header:
        return f"{table.header['frames']} frames"
    frames = table.get("frame", np.empty(0))
    return f"frames {frames.min()} to {frames.max()}" if frames.size else "no frames"
