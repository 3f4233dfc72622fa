"""Checks every result against what NumPy and pyFAI compute from the same frames."""

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ingestd.calibration.poni import load_geometry, quiet_pyfai
from ingestd.errors import UserError
from ingestd.files.frames.hdf5 import Hdf5Frames
from ingestd.results.messages import End, Result, Saved

BINS = 1000
UNIT = "q_nm^-1"
TOLERANCE = 1e-5


class WrongResultError(UserError):
    def __init__(self, what: str) -> None:
        super().__init__(f"wrong result: {what}. `ingestd doctor` tests the device; --device picks another")


class Checker:
    """Checks the analyses named `totals` and `iq`, for series that cycle through `frames`."""

    def __init__(self, frames: NDArray[np.uint16], mask: NDArray[np.bool_], poni: Path) -> None:
        self._pixels = frames
        valid = frames[:, ~mask]
        self._totals = {
            "sum": valid.sum(axis=1, dtype=np.int64),
            "max": valid.max(axis=1),
            "valid": np.full(len(frames), valid.shape[1]),
        }
        integrator = load_geometry(poni)
        with quiet_pyfai():
            curves = [
                integrator.integrate1d(frame, BINS, mask=mask, unit=UNIT, method=("bbox", "csr", "cython"))
                for frame in frames
            ]
        self._radial = curves[0].radial
        self._intensity = np.array([np.where(curve.count > 0, curve.intensity, np.nan) for curve in curves])
        self._rows: Counter[tuple[str, str]] = Counter()
        self.frames = 0
        """How many frames have been checked, in the series that have ended."""
        self.worst_error = 0.0

    def check_result(self, result: Result) -> None:
        numbers = result.arrays["frame"]
        which = numbers % len(self._intensity)
        self._rows[result.series_uid, result.name] += len(numbers)
        if result.name == "totals":
            for name, values in self._totals.items():
                for row in np.flatnonzero(result.arrays[name] != values[which]):
                    got, wanted = result.arrays[name][row], values[which[row]]
                    raise WrongResultError(
                        f"{name} of frame {numbers[row]} is {got}, and NumPy's is {wanted}"
                    )
            return
        if not np.all(_relative_errors(result.arrays["radial"], self._radial) <= TOLERANCE):
            raise WrongResultError("the q axis is not pyFAI's")
        curves, expected = result.arrays["intensity"], self._intensity[which]
        errors = _relative_errors(curves, expected)
        if not (worst := float(errors.max())) <= TOLERANCE:
            at = tuple(np.argwhere(~(errors <= TOLERANCE))[0])
            raise WrongResultError(
                f"I(q) of frame {numbers[at[0]]} is {curves[at]:.7g} in bin {at[1]}, "
                f"and pyFAI's is {expected[at]:.7g}"
            )
        self.worst_error = max(self.worst_error, worst)

    def check_end(self, end: End, sent: int) -> None:
        ledger = end.ledger
        if not ledger["complete"] or ledger["processed"] != sent:
            raise WrongResultError(f"{sent} frames were sent, and the ledger says {describe_ledger(ledger)}")
        for name in ("totals", "iq"):
            if (rows := self._rows.pop((end.series_uid, name), 0)) != sent:
                raise WrongResultError(f"{sent} frames were sent, and {name} has results for {rows}")
        self.frames += sent

    def check_saved(self, saved: Saved, sent: int) -> None:
        if error := saved.header["error"]:
            raise UserError(f"the daemon {error}; set TMPDIR to a folder with more room")
        with Hdf5Frames(next(name for name in saved.files if name.endswith("_master.h5"))) as kept:
            for number in range(sent):
                wanted = self._pixels[number % len(self._pixels)]
                if kept.count != sent or not np.array_equal(kept.pixels(number, wanted.dtype), wanted):
                    raise WrongResultError(f"frame {number} in the saved files is not the one that was sent")


def describe_ledger(ledger: dict[str, Any]) -> str:
    counts = [f"{ledger[name]:,} {name}" for name in ("processed", "dropped", "corrupt")]
    state = "complete" if ledger["complete"] else "incomplete"
    return f"{state}: {', '.join(counts)}, {ledger['missing_count']:,} missing"


def _relative_errors(got: NDArray[Any], wanted: NDArray[Any]) -> NDArray[Any]:
    """The relative errors: 0 where both values are NaN, and NaN where only one is."""
    errors = np.abs(got - wanted) / np.maximum(np.abs(wanted), 1e-30)
    return np.where(np.isnan(got) & np.isnan(wanted), 0, errors)
