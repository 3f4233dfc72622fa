"""An analysis's recent results, thinned to what a screen can show."""

import itertools
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ingestd.results.encoding import Array
from ingestd.service.dashboard.buffer import FIELDS, Sample
from ingestd.service.dashboard.panel import Panel

WATERFALL_ROWS = 200
WATERFALL_COLUMNS = 1000
CURVE_POINTS = 20_000
TRACE_POINTS = 400
MAX_TRACES = 16
# These bound the work of one refresh, however many results have come since the last.
_MAX_VALUES = 1 << 18
_MAX_TRACE_FRAMES = 1 << 15
_NOT_PLOTTED = {"peaks": ("count", "overflow")}

Flags = dict[tuple[str, str], tuple[int, int]]
"""As in `ChannelState`."""


def _frames(name: str, sample: Sample) -> NDArray[np.int64]:
    return sample.results[name][0][0].values


def _group_ends(count: int, groups: int) -> NDArray[np.intp]:
    """Divide `count` frames into at most `groups` even groups, and return each group's exclusive end."""
    groups = min(count, groups)
    return np.arange(1, groups + 1) * count // groups


def _highest_of_each(curves: NDArray[Any], most: int) -> NDArray[Any]:
    """Reduce the last axis to `most` points by taking maxima, so that a peak one bin wide stays visible."""
    count = curves.shape[-1]
    return curves if count <= most else np.fmax.reduceat(curves, np.arange(most) * count // most, axis=-1)


def _mean_of_sectors(intensity: NDArray[Any]) -> NDArray[Any]:
    if intensity.ndim == 1:
        return intensity
    with np.errstate(invalid="ignore"):
        mean: NDArray[Any] = np.nansum(intensity, axis=0) / np.isfinite(intensity).sum(axis=0)
    return mean


def curve_of(
    intensity: NDArray[Any], unit: str | None, radial: Array, azimuth: Array | None
) -> tuple[dict[str, Any], dict[str, NDArray[Any]]]:
    """The header and the arrays of a panel with one I(q)."""
    curve, count = _mean_of_sectors(intensity), len(radial.values)
    points = min(count, CURVE_POINTS)
    middles = (2 * np.arange(points) + 1) * count // (2 * points)
    header = {
        "radial_unit": radial.unit,
        "unit": unit,
        "sectors": azimuth and len(azimuth.values),
        "bins": count,
    }
    return header, {"curve": _highest_of_each(curve, CURVE_POINTS), "radial": radial.values[middles]}


class Waterfall:
    """I(q) of evenly spaced frames, the newest first."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._rows: deque[NDArray[Any]] = deque(maxlen=WATERFALL_ROWS)
        self._times: deque[float] = deque(maxlen=WATERFALL_ROWS)

    def add(self, samples: list[Sample], most_points: int, flags: Flags) -> Panel:
        name = self._name
        own = {array.name: array for array in samples[-1].results[name][1]}
        intensity = own["intensity"]
        firsts = np.cumsum([0, *(len(_frames(name, sample)) for sample in samples)])
        most_rows = min(most_points, WATERFALL_ROWS, max(1, _MAX_VALUES // intensity.values[0].size))
        picked = _group_ends(firsts[-1], most_rows) - 1
        curves = []
        for position, index in zip(picked, firsts.searchsorted(picked, "right") - 1, strict=True):
            sample, row = samples[index], position - firsts[index]
            curves.append(_mean_of_sectors(sample.results[name][1][0].values[row]))
            self._times.appendleft(sample.at)
        self._rows.extendleft(_highest_of_each(np.array(curves), WATERFALL_COLUMNS))
        header, arrays = curve_of(intensity.values[-1], intensity.unit, own["radial"], own.get("azimuth"))
        last = samples[-1]
        header |= {"frame": str(_frames(name, last)[-1]), "span_s": self._times[0] - self._times[-1]}
        arrays["waterfall"] = np.array(self._rows)
        return Panel("curve", name, last.context.series_number, last.at, header, arrays)


class Traces:
    """Time series of an analysis's per-frame scalars. A point is the mean and range of successive frames."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._points: NDArray[np.float64] | None = None
        """Traces x (mean, lowest, highest) x points."""
        self._marks: deque[tuple[str, int, str]] = deque(maxlen=TRACE_POINTS)
        """Each point's series, its number of frames, and the last of them."""

    def add(self, samples: list[Sample], most_points: int, flags: Flags) -> Panel | None:
        name, last = self._name, samples[-1]
        counts = np.array([len(_frames(name, sample)) for sample in samples])
        too_old = int((counts[::-1].cumsum() > _MAX_TRACE_FRAMES).sum())
        samples, counts = samples[too_old:], counts[too_old:]
        if not samples:
            samples, counts = [last], np.array([len(_frames(name, last))])
        settings = {"type": FIELDS} if name == FIELDS else last.context.analyses[name]
        traces = [*itertools.islice(_traces(self._joined(samples, settings["type"]), settings), MAX_TRACES)]
        if not traces or not counts.sum():
            return None

        values = np.array([column for _, _, column in traces], np.float64)
        # No point has frames of two series.
        uids = np.array([sample.context.series_uid for sample in samples])
        series_ends = counts.cumsum()[:-1][uids[1:] != uids[:-1]]
        ends = np.union1d(_group_ends(values.shape[1], min(most_points, TRACE_POINTS)), series_ends)
        ends = ends[ends > 0]
        starts = np.concatenate([[0], ends[:-1]])
        known = np.isfinite(values)
        with np.errstate(invalid="ignore", over="ignore"):
            totals = np.add.reduceat(np.where(known, values, 0), starts, axis=1)
            mean = totals / np.add.reduceat(known, starts, axis=1, dtype=np.int64)
        points = np.stack([mean, *(end.reduceat(values, starts, axis=1) for end in (np.fmin, np.fmax))], 1)
        if self._points is not None and len(self._points) == len(points):
            points = np.concatenate([self._points, points], axis=2)
        self._points = points = points[:, :, -TRACE_POINTS:]

        frames = np.concatenate([_frames(name, sample) for sample in samples])[ends - 1].astype(str)
        own_uids = uids[counts.cumsum().searchsorted(ends)]
        self._marks.extend(zip(own_uids.tolist(), (ends - starts).tolist(), frames.tolist(), strict=True))
        all_uids, weights, last_frames = zip(*list(self._marks)[-points.shape[2] :], strict=True)
        header = {
            "frames": last_frames,
            "weights": weights,
            "prefix": "" if settings["type"] in ("regions", FIELDS) else f"{name}: ",
            "series_starts": [at for at in range(1, len(all_uids)) if all_uids[at] != all_uids[at - 1]],
            "traces": [
                {"label": label, "unit": unit, "latest": column.item(-1), "flagged": flags.get((name, label))}
                for label, unit, column in traces
            ],
        }
        return Panel("traces", name, last.context.series_number, last.at, header, {"points": points})

    def _joined(self, samples: list[Sample], type_name: str) -> Iterator[Array]:
        """The result arrays that can be plotted as traces, each concatenated over the samples."""
        batches = [sample.results[self._name][1] for sample in samples]
        for index, like in enumerate(batches[-1]):
            is_small = like.values.ndim == 1 or type_name in ("regions", "dpc")
            if like.per_frame and not like.ragged and is_small and like.values.dtype.kind in "biuf":
                pieces = [arrays[index].values for arrays in batches]
                if like.values.ndim > 1:
                    pieces = [piece[:, :MAX_TRACES] for piece in pieces]
                yield Array(like.name, np.concatenate(pieces), unit=like.unit)


def _traces(
    arrays: Iterator[Array], settings: dict[str, Any]
) -> Iterator[tuple[str, str | None, NDArray[Any]]]:
    for array in arrays:
        if settings["type"] == "dpc" and array.values.ndim > 1:
            if array.name == "field":
                yield from (
                    (f"field {name}", array.unit, array.values[:, axis]) for axis, name in enumerate("yx")
                )
            continue
        if settings["type"] != "regions":
            if array.name not in _NOT_PLOTTED.get(settings["type"], ()):
                yield array.name, array.unit, array.values
            continue
        for index, region in enumerate(list(settings["regions"])[:MAX_TRACES]):
            if array.name == "sum":
                yield region, array.unit, array.values[:, index]
            else:
                yield f"{region} CoM y", array.unit, array.values[:, index, 0]
                yield f"{region} CoM x", array.unit, array.values[:, index, 1]
