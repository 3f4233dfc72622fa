"""The curve that `azimuthal` subtracts: an average that ingestd has saved, or columns of text."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ingestd.calibration.images import is_hdf5
from ingestd.config.text import read_text
from ingestd.errors import ConfigError, UserError

NORMALIZATION = "normalization"
"""The key of a summary's header with the settings that two curves must share to be subtracted."""

# How far a point may be from its bin's centre, in bin widths. Text has only so many digits.
_SAVED_TOLERANCE, _TEXT_TOLERANCE = 1e-3, 0.05

Values = NDArray[np.float64]


class Curve(NamedTuple):
    intensity: Values
    sigma: Values | None


class _Average(NamedTuple):
    header: dict[str, Any]
    arrays: dict[str, Values]


class SavedBackground:
    """Both kinds raise ConfigError for a file that cannot be used, and UserError for another axis."""

    def __init__(self, path: Path, normalization: dict[str, Any]) -> None:
        self._path = path
        if not (averages := _read_averages(path)):
            raise ConfigError(f"{path} has no averaged curve; save the background with `average: true`")
        self._averages = [one for one in averages if one.header[NORMALIZATION] == normalization]
        if not self._averages:
            theirs = averages[0].header[NORMALIZATION]
            differences = "; ".join(
                f"{key} is {json.dumps(theirs.get(key))} there and {json.dumps(own)} here"
                for key, own in normalization.items()
                if theirs.get(key) != own
            )
            raise ConfigError(f"{path} was made with other settings ({differences}); use the same for both")

    def curve(self, channel: str, radial: Values, azimuth: Values | None) -> Curve:
        averages = self._averages
        if len(channels := {one.header["channel"] for one in averages}) > 1:
            if channel and channel not in channels:
                raise UserError(f"the background {self._path} has no average for channel {channel!r}")
            # Without a name, only the axes are being checked, for channels that are still to come.
            averages = [one for one in averages if one.header["channel"] == (channel or min(channels))]
        alike = [
            one.arrays
            for one in averages
            if _is_same_axis(one.arrays["radial"], radial)
            and _is_same_axis(one.arrays.get("azimuth"), azimuth)
        ]
        if not alike:
            theirs = averages[0].arrays
            raise _other_axis(
                self._path, _described(theirs["radial"], theirs.get("azimuth")), radial, azimuth
            )
        if any(not np.array_equal(one["intensity"], alike[0]["intensity"], equal_nan=True) for one in alike):
            raise UserError(
                f"the background {self._path} has {len(alike)} different averages on this axis, as after a "
                "reload within its series; save one that has a single one"
            )
        return Curve(alike[0]["intensity"], alike[0]["sigma"])


class TextBackground:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._columns = _read_columns(path)

    def curve(self, channel: str, radial: Values, azimuth: Values | None) -> Curve:
        """Bins that the file leaves out are NaN."""
        if azimuth is not None:
            raise UserError(f"the background {self._path} has no sectors; use a .nxs file with their average")
        points, *values = self._columns
        bins = np.rint(np.interp(points, radial, np.arange(len(radial)))).astype(np.intp)
        is_near = np.abs(points - radial[bins]) <= _TEXT_TOLERANCE * _bin_width(radial)
        if not is_near.all() or len(set(bins)) < len(bins):
            raise _other_axis(self._path, _described(points, None), radial, None)
        placed = np.full((len(values), len(radial)), np.nan)
        placed[:, bins] = values
        return Curve(placed[0], placed[1] if len(values) > 1 else None)


def read_background(path: Path, normalization: dict[str, Any]) -> SavedBackground | TextBackground:
    return SavedBackground(path, normalization) if is_hdf5(path) else TextBackground(path)


def _read_averages(path: Path) -> list[_Average]:
    import h5py

    try:
        with h5py.File(path, "r") as file:
            groups = [
                one for analysis in file.get("entry/summaries", {}).values() for one in analysis.values()
            ]
            return [
                _Average(
                    {
                        NORMALIZATION: json.loads(group.attrs[NORMALIZATION]),
                        "channel": group.attrs["channel"],
                    },
                    {
                        name: group[name][...]
                        for name in ("intensity", "sigma", "radial", "azimuth")
                        if name in group
                    },
                )
                for group in groups
                if group.attrs.get("type") == "azimuthal"
            ]
    except (OSError, RuntimeError, LookupError, ValueError, AttributeError) as error:
        raise ConfigError(f"cannot read {path}, which is damaged or still being written: {error}") from error


def _read_columns(path: Path) -> Values:
    """The radial position, the intensity and perhaps its error. Text may come before and after them."""
    lines = [re.split(r"[#!]", line)[0].strip() for line in read_text(path).split("\n")]
    rows = {number: _numbers_in(line) for number, line in enumerate(lines, 1) if line}
    if not (numbered := [number for number, row in rows.items() if len(row) >= 2]):
        raise ConfigError(
            f"{path} holds no curve; give a .nxs with an average, or columns of position, intensity, error"
        )
    width = len(rows[numbered[0]])
    table = {number: row for number, row in rows.items() if numbered[0] <= number <= numbered[-1]}
    for number, row in table.items():
        if len(row) != width or not np.isfinite(row[0]):
            raise ConfigError(f"{path}:{number}: expected {width} numbers, as in line {numbered[0]}")
    return np.array(list(table.values())).T[:3]


def _numbers_in(line: str) -> list[float]:
    """Empty for a line of text."""
    # Beside semicolons, or inside words that spaces divide, a comma is a decimal mark.
    has_decimal_comma = ";" in line or (re.search(r"\s", line) and not re.search(r"\.|,\s|\s,", line))
    try:
        words = re.split(r"[\s,;]+", line.replace(",", ".") if has_decimal_comma else line)
        return [float(word.strip('"')) for word in words if word]
    except ValueError:
        return []


def _bin_width(axis: Values) -> float:
    return float(np.ptp(axis) / (len(axis) - 1) if len(axis) > 1 else abs(axis[0]))


def _is_same_axis(theirs: Values | None, own: Values | None) -> bool:
    if theirs is None or own is None:
        return theirs is own
    return theirs.shape == own.shape and bool(
        np.abs(theirs - own).max() <= _SAVED_TOLERANCE * _bin_width(own)
    )


def _described(radial: Values, azimuth: Values | None) -> str:
    sectors = "" if azimuth is None else f" in {len(azimuth)} sectors from {azimuth[0]:g} to {azimuth[-1]:g}"
    return f"{len(radial)} points from {radial[0]:g} to {radial[-1]:g}{sectors}"


def _other_axis(path: Path, theirs: str, radial: Values, azimuth: Values | None) -> UserError:
    return UserError(
        f"the background {path} has another radial axis: {theirs}, and not {_described(radial, azimuth)}; "
        "give both the same unit, bins and radial_range"
    )
