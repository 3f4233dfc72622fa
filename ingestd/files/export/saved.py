"""Find a curve or an image in a saved series. Arrays stay on disk until they are asked for."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import h5py
from numpy.typing import NDArray

from ingestd.config.fields import file_for
from ingestd.errors import UserError
from ingestd.files.nexus import reader
from ingestd.files.nexus.units import ORIGINAL_UNIT
from ingestd.results.messages import Configuration
from ingestd.results.series_data import SeriesData

_BLOCK_BYTES = 4 << 20
_LOSSES = ("missing_count", "damaged_count", "corrupt", "dropped")


class Choice(NamedTuple):
    """What the user has narrowed the file's results down to."""

    analysis: str | None
    channel: str | None
    part: int | None


class Rows(NamedTuple):
    """Consecutive curves. The average is one row, without a frame number."""

    frames: list[int] | None
    intensity: NDArray[Any]
    sigma: NDArray[Any]


@dataclass(frozen=True)
class Saved:
    """The results or the summary of one analysis on one channel."""

    series: "SavedSeries"
    group: h5py.Group
    analysis: str
    channel: str
    part: int

    @property
    def is_per_frame(self) -> bool:
        return "frame" in self.group

    @property
    def origin(self) -> str:
        return f"{self.series.path.name}, analysis {self.analysis}, channel {self.channel}"

    @property
    def unit(self) -> str:
        """That of the radial axis, in pyFAI's spelling."""
        attributes = self.group["radial"].attrs
        return str(attributes.get(ORIGINAL_UNIT, attributes["units"]))

    @property
    def settings(self) -> dict[str, Any]:
        """Empty if the message that had them was not saved."""
        analyses = self._configuration["settings"].get("analyses") or {}
        return dict(analyses.get(self.analysis, {}))

    @property
    def wavelength_m(self) -> float | None:
        """The one that the integration used, which need not be the one that the detector announced."""
        if from_stream := self.header("wavelength"):
            return float(from_stream)
        poni = self.settings.get("poni")
        text = self._configuration["poni"].get(str(file_for(poni, self.channel)), "")
        # As in pyFAI, the last entry counts.
        entries = re.findall(r"^\s*wavelength\s*:\s*([+.\d]\S*)", text, re.IGNORECASE | re.MULTILINE)
        return float(entries[-1]) if entries else None

    @property
    def _configuration(self) -> Configuration:
        own = (one for one in self.series.data.configurations if one["config"] == self.group.attrs["config"])
        return next(own, Configuration(config=None, settings={}, poni={}))

    @property
    def warnings(self) -> list[str]:
        return self.series.warnings + self.own_warnings

    @property
    def own_warnings(self) -> list[str]:
        """What a summary lacks."""
        own = []
        frames, averaged = self.header("frames"), self.header("averaged")
        if self.header("partial"):
            own.append(f"This summary has only {frames} of the series' frames: it is partial.")
        if averaged is not None and averaged != frames:
            own.append(f"Only {averaged} of {frames} frames are in the average.")
        return own

    def header(self, key: str) -> Any:
        return json.loads(self.group.attrs.get(key, "null"))

    def read(self, name: str, rows: slice = slice(None)) -> NDArray[Any]:
        with _reading(self.series.path):
            values: NDArray[Any] = self.group[name][rows]
        return values

    def blocks(self) -> Iterator[Rows]:
        if not self.is_per_frame:
            yield Rows(None, self.read("intensity")[None], self.read("sigma")[None])
            return
        count, *shape = self.group["intensity"].shape
        step = max(1, _BLOCK_BYTES // (8 * math.prod(shape) + 64))
        for first in range(0, count, step):
            rows = slice(first, first + step)
            yield Rows(
                self.read("frame", rows).tolist(), self.read("intensity", rows), self.read("sigma", rows)
            )


@dataclass(frozen=True)
class SavedSeries:
    path: Path
    data: SeriesData
    """Without any arrays."""
    entry: h5py.Group

    @property
    def warnings(self) -> list[str]:
        ledger = self.data.ledger
        # Without a ledger, the reader has given a warning of its own.
        if ledger["complete"] or "processed" not in ledger:
            return self.data.warnings
        counts = [f"{ledger[key]} {key.removesuffix('_count')}" for key in _LOSSES if ledger.get(key)]
        counts = [f"{ledger['processed']} frames processed", *counts]
        return [f"The series is incomplete: {', '.join(counts)}. See its ledger.", *self.data.warnings]

    @property
    def sample(self) -> str | None:
        return str(self.entry["sample/name"].asstr()[()]) if "sample/name" in self.entry else None

    def curves(self, choice: Choice, *, per_frame: bool) -> Saved:
        of_frames = self._find("results", "azimuthal", "intensity")
        averages = self._find("summaries", "azimuthal", "intensity")
        if not (of_frames or averages):
            raise UserError(
                f"{self.path} has no I(q): process the frames with an analysis of `type: azimuthal`"
                + ", or export its mean image as .edf or .tif" * bool(self._mean_images())
            )
        if per_frame:
            return self._choose("curves of frames", of_frames, choice, "leave out --frames for the average")
        remedy = (
            "add --frames for each frame's curve, or set `average: true` in the analysis and "
            "run `ingestd process` on the frames"
        )
        return self._choose("average", averages, choice, remedy)

    def mean_image(self, choice: Choice) -> Saved:
        remedy = "add an analysis of `type: accumulate`, and run `ingestd process` on the frames"
        return self._choose("mean image", self._mean_images(), choice, remedy)

    def _mean_images(self) -> list[Saved]:
        return self._find("summaries", "accumulate", "mean")

    def _find(self, section: str, kind: str, array: str) -> list[Saved]:
        found, parts = [], Counter[tuple[str, str]]()
        for analysis, groups in self.entry.get(section, {}).items():
            for name in sorted(groups, key=lambda name: (len(name), name)):  # CHANNEL-9 before CHANNEL-10
                group = groups[name]
                key = analysis, str(group.attrs.get("channel"))
                if group.attrs.get("type") == kind and array in group:
                    found.append(Saved(self, group, *key, parts[key]))
                parts[key] += 1
        return found

    def _choose(self, what: str, found: list[Saved], choice: Choice, remedy: str) -> Saved:
        if not found:
            raise UserError(f"{self.path} has no {what}: {remedy}")
        for option, wanted in choice._asdict().items():
            present = list(dict.fromkeys(getattr(one, option) for one in found))
            listed = ", ".join(map(str, present))
            if wanted is not None and wanted not in present:
                raise UserError(
                    f"{self.path} has no {what} for --{option} {wanted}: choose from {listed}"
                    + f"; or {remedy}" * (option == "analysis")
                )
            found = [one for one in found if wanted in (None, getattr(one, option))]
        for option in choice._fields:
            if len(present := list(dict.fromkeys(getattr(one, option) for one in found))) > 1:
                why = ", as after a change of settings within the series" * (option == "part")
                listed = ", ".join(map(str, present))
                raise UserError(
                    f"{self.path} has the {what} of more than one {option}{why}: add --{option} "
                    f"with one of {listed}"
                )
        return found[0]


@contextmanager
def open_series(path: Path) -> Iterator[SavedSeries]:
    data = reader.open(path, analyses=())
    with _reading(path):
        file = h5py.File(path, "r")
    with file:
        yield SavedSeries(path, data, file["entry"])


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, KeyError) as error:
        raise UserError(f"cannot read {path}, which is damaged or in use by a writer: {error}") from error
