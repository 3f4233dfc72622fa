"""What CrystFEL needs beside the frames: a .geom file, and the peaks as a CXI table."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import h5py
import numpy as np
from numpy.typing import NDArray

from ingestd.files.nxmx.data_header import DATASET
from ingestd.files.nxmx.description import DETECTOR
from ingestd.files.nxmx.experiment import Experiment, Vector
from ingestd.files.nxmx.rows import Numbers, runs_of

PEAKS = "/entry/ingestd/peaks"
# CXI's names for the arrays of `peaks`. Both have the first pixel's centre at (0, 0).
_COLUMNS = {
    "peakXPosRaw": "column",
    "peakYPosRaw": "row",
    "peakTotalIntensity": "intensity",
    "peakSNR": "snr",
}
_CHUNK = (32, 64)


class Peaks(NamedTuple):
    """The peaks of some frames."""

    frames: Numbers
    counts: Numbers
    values: NDArray[np.float32]
    """A row for each of CXI's columns, with the entries of all frames end to end."""

    @classmethod
    def of(cls, frames: Numbers, arrays: Mapping[str, NDArray[Any]]) -> "Peaks":
        values = np.array([arrays[name] for name in _COLUMNS.values()], np.float32)
        return cls(frames, arrays["count"].astype(np.int64), values)

    @classmethod
    def joined(cls, pieces: list["Peaks"]) -> "Peaks":
        return cls(*(np.concatenate(arrays, axis=-1) for arrays in zip(*pieces, strict=True)))

    def chosen(self, flags: NDArray[np.bool_]) -> "Peaks":
        return Peaks(self.frames[flags], self.counts[flags], self.values[:, flags.repeat(self.counts)])


class PeakTable:
    """Row i belongs to the master's row i. It is as wide as the longest list, and padded with zeros."""

    def __init__(self, file: h5py.File) -> None:
        group = file.create_group(PEAKS)
        group.attrs["NX_class"] = "NXcollection"
        self._counts = group.create_dataset("nPeaks", (0,), "i4", maxshape=(None,), chunks=(1024,))
        self._lists = [
            group.create_dataset(name, (0, 1), "f4", maxshape=(None, None), chunks=_CHUNK)
            for name in _COLUMNS
        ]

    @property
    def columns(self) -> list[h5py.Dataset]:
        return [self._counts, *self._lists]

    def write(self, rows: Numbers, peaks: Peaks) -> None:
        width = int(peaks.counts.max())
        padded = np.zeros((len(_COLUMNS), len(rows), width), np.float32)
        padded[:, np.arange(width) < peaks.counts[:, None]] = peaks.values
        order, done = rows.argsort(), 0
        for dataset in self._lists:
            dataset.resize(max(width, dataset.shape[1]), axis=1)
        for first, last in runs_of(rows[order]).tolist():
            own = order[done : (done := done + last + 1 - first)]
            self._counts[first : last + 1] = peaks.counts[own]
            for dataset, values in zip(self._lists, padded, strict=True) if width else ():
                dataset[first : last + 1, :width] = values[own]


def geom_text(
    experiment: Experiment, shape: tuple[int, int], dtype: np.dtype[Any], *, has_mask: bool, has_peaks: bool
) -> str:
    """A value that nobody has said is left as a comment, so that CrystFEL asks for it by name."""
    placement = experiment.placement
    pixel = placement.pixel_width
    x, y, z = placement.corner.tolist()
    highest = np.iinfo(dtype).max - 1 if dtype.kind == "u" else None
    values: dict[str, Any] = {
        "wavelength": (experiment.wavelength, " A"),
        "clen": (z, " m"),
        "res": (1 / pixel, ""),
        "adu_per_photon": 1,
        "data": DATASET,
        **{"dim0": "%", "dim1": "ss", "dim2": "fs"},
        "flag_morethan": experiment.detector.get("saturation_value", (highest,))[0],
        "flag_lessthan": np.iinfo(dtype).min // 2 if dtype.kind == "i" else None,
    }
    if has_peaks:
        values |= {"peak_list": PEAKS, "peak_list_type": "cxi"}
    if has_mask:
        values |= {"mask0_data": f"{DETECTOR}/pixel_mask", "mask0_goodbits": "0x0", "mask0_badbits": "0xFFFF"}
    aspect = placement.pixel_height / pixel
    panel = {
        **{"min_fs": 0, "max_fs": shape[1] - 1, "min_ss": 0, "max_ss": shape[0] - 1},
        "fs": _direction(placement.fast),
        "ss": _direction(placement.slow * (1 if math.isnan(aspect) else aspect)),
        "corner_x": (x / pixel, ""),
        "corner_y": (y / pixel, ""),
    }
    values |= {f"panel/{key}": value for key, value in panel.items()}
    lines = [_line(key, value) for key, value in values.items() if value is not None]
    return "\n".join(
        ["; CrystFEL's geometry for the master file of this name, written by ingestd", *lines, ""]
    )


def _line(key: str, value: Any) -> str:
    if not isinstance(value, tuple):
        return f"{key} = {value}"
    number, unit = value
    return f"; {key} = (not known: fill it in){unit}" if math.isnan(number) else f"{key} = {number:.9g}{unit}"


def _direction(vector: Vector) -> str:
    terms = [
        (f"{value:+.9f}".rstrip("0").rstrip("."), axis) for value, axis in zip(vector, "xyz", strict=True)
    ]
    return " ".join(
        (number[0] if number[1:] == "1" else number) + axis for number, axis in terms if number[1:] != "0"
    )
