"""Curves as lists of points without NaN, which fitting programs cannot take."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from ingestd.errors import UserError
from ingestd.files.export.axis import Axis
from ingestd.files.export.saved import Saved


class Points:
    """Iterating gives each curve's frame number (None for the average) and its rows of x, I and sigma."""

    def __init__(self, curves: Saved, axis: Axis) -> None:
        if "azimuth" in curves.group:
            raise UserError(
                f"analysis {curves.analysis} has sectors, and this format holds curves of one dimension: "
                "use --format nxazint, or an analysis without `sectors`"
            )
        self._curves, self._axis = curves, axis
        self._given = self._empty = self._most_left_out = 0
        self._has_zero_sigma = False

    def __iter__(self) -> Iterator[tuple[int | None, NDArray[np.float64]]]:
        for frames, intensities, sigmas in self._curves.blocks():
            for row, (intensity, sigma) in enumerate(zip(intensities, sigmas, strict=True)):
                table = np.column_stack([self._axis.values, intensity, sigma])
                table = table[np.isfinite(table).all(axis=1)]
                if not len(table):
                    self._empty += 1
                    continue
                self._given += 1
                self._most_left_out = max(self._most_left_out, len(intensity) - len(table))
                self._has_zero_sigma |= not table[:, 2].all()
                yield (frames[row] if frames else None), table
        if not self._given:
            raise UserError(f"no bin has a value in {self._curves.origin}: check the mask and the monitor")

    @property
    def description(self) -> str:
        """Like `warnings`, this is known once the iteration is over."""
        per_frame = self._curves.is_per_frame
        text = (
            f"{self._given} curves"
            if per_frame
            else f"the average of {self._curves.header('averaged')} frames"
        )
        text += f", against {self._axis.label}"
        if wavelength := self._axis.wavelength_angstrom:
            text += f", at a wavelength of {wavelength:.7g} angstrom"
        if self._most_left_out:
            text += f", without {'up to ' * per_frame}{self._most_left_out} empty bins"
        return text

    @property
    def warnings(self) -> list[str]:
        sentences = []
        if self._empty:
            sentences.append(f"{self._empty} frames have no value in any bin, and are left out.")
        if self._has_zero_sigma:
            sentences.append("Some errors are 0, which a fit cannot weight. `errors: poisson` avoids that.")
        return sentences
