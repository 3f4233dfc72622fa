"""A .poni file's geometry, and whether it agrees with the frames and with what their detector announces."""

import copy
import math
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ingestd.calibration.corrections import Shape, check_shape
from ingestd.calibration.poni import ignored_entries, load_geometry, quiet_pyfai


class Dimensions(NamedTuple):
    """In metres, or None where unknown."""

    distance: float | None = None
    wavelength: float | None = None
    pixel_height: float | None = None
    pixel_width: float | None = None

    def only(self, names: Collection[str]) -> "Dimensions":
        """The named ones, to six digits, so that an encoder's noise does not make each series' differ."""
        kept = {name: float(f"{value:.6g}") for name in names if (value := getattr(self, name))}
        return Dimensions(**kept)


UNKNOWN_DIMENSIONS = Dimensions()


class _Quantity(NamedTuple):
    name: str
    unit: str
    unit_m: float
    tolerance: float
    """Relative. A calibration may rightly differ by this much from what motors and data sheets say."""


_QUANTITIES = (
    _Quantity("distance", "mm", 1e-3, 0.01),
    _Quantity("wavelength", "Å", 1e-10, 0.003),
    _Quantity("pixel size", "µm", 1e-6, 0.01),
    _Quantity("pixel size", "µm", 1e-6, 0.01),
)


class Geometry:
    """Raises ConfigError for what is wrong with the file."""

    def __init__(self, path: Path, from_stream: Collection[str] = ()) -> None:
        """`from_stream` names the `Dimensions` that each series brings along."""
        from pyFAI.detectors import Detector

        self.path = path
        self._from_stream = from_stream
        self.integrator = integrator = load_geometry(path)
        detector = integrator.detector
        self.shape: Shape | None = detector.shape and (int(detector.shape[0]), int(detector.shape[1]))
        """None where the file gives only a pixel size."""
        named = {key.lower(): value for key, value in detector.get_config().items()}
        self.referenced_files = [Path(named[key]) for key in ("splinefile", "filename") if named.get(key)]
        """The spline or detector description that the file refers to."""
        with quiet_pyfai():
            mask = detector.mask
        self.gaps: NDArray[np.bool_] | None = mask != 0 if mask is not None and mask.any() else None
        """The pixels that pyFAI's model of this detector masks."""
        self.warnings = list(ignored_entries(path, integrator))
        self._is_generic = type(detector) is Detector and not self.referenced_files
        self._dimensions = Dimensions(
            integrator.dist, integrator.wavelength, detector.pixel1, detector.pixel2
        )
        # pyFAI's distance is along the detector's normal, and a detector's own along the beam.
        self._distance_along_beam = integrator.dist / abs(
            math.cos(integrator.rot1) * math.cos(integrator.rot2)
        )

    def check_frames(self, what: str, shape: Shape) -> None:
        """Raises UserError unless the geometry can be that of such frames."""
        if self.shape and not self._binning(shape):
            check_shape(what, self.shape, shape)

    def adopt(self, shape: Shape) -> None:
        """Make the integrator ready for frames that have passed `check_frames`."""
        if self._is_generic:
            self.integrator.detector.shape = shape

    def moved(self, to: Dimensions) -> "Geometry":
        """A copy with that distance and wavelength, where they are known.

        The detector moves along the beam, so its tilt and the beam's place on it stay.
        """
        moved = copy.copy(self)
        moved.integrator = integrator = copy.deepcopy(self.integrator)
        if to.wavelength:
            integrator.wavelength = to.wavelength
        if to.distance:
            further = integrator.dist * (to.distance / self._distance_along_beam - 1)
            integrator.poni1 -= further * math.tan(integrator.rot2) / math.cos(integrator.rot1)
            integrator.poni2 += further * math.tan(integrator.rot1)
            integrator.dist += further
        return moved

    def contradictions(self, shape: Shape, announced: Dimensions) -> Iterator[str]:
        """Sentences on why this may not be the geometry of frames that have passed `check_frames`."""
        for quantity, own, theirs in zip(_QUANTITIES, self._dimensions, announced, strict=True):
            if quantity.name in self._from_stream and not theirs:
                yield (
                    f"The series announces no {quantity.name}, so that of {self.path} is used in spite of "
                    "from_stream. Have the beamline set it in the detector."
                )
            if not (own and theirs) or quantity.name in self._from_stream:
                continue
            accepted = (own, self._distance_along_beam) if quantity.name == "distance" else (own,)
            if all(abs(theirs - one) > quantity.tolerance * one for one in accepted):
                name, unit, unit_m, _ = quantity
                yield (
                    f"The detector announces a {name} of {theirs / unit_m:.5g} {unit}, but {self.path} has "
                    f"{own / unit_m:.5g} {unit}, which is what the results use. Calibrate again, or correct "
                    "the detector's setting."
                )
        # An announced pixel size has just been compared, and leaves no doubt.
        if (binning := self._binning(shape)) and not announced.pixel_height:
            yield (
                f"The frames are {binning} times smaller each way than the max_shape in {self.path}, so its "
                f"pixel size is taken to be that of {binning} x {binning} binned pixels. If it is, set "
                f"max_shape to {list(shape)}; if not, calibrate with these frames."
            )

    def _binning(self, shape: Shape) -> int | None:
        """For a detector without a model, pyFAI saves the binned pixel size beside the unbinned shape."""
        if not (self._is_generic and self.shape) or (factor := self.shape[0] // shape[0]) < 2:
            return None
        return factor if self.shape == (factor * shape[0], factor * shape[1]) else None
