"""`output.files`."""

import math
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, field_validator

from ingestd.config.endpoint import expand_home
from ingestd.config.fields import Count, Section, folder_of
from ingestd.config.name_template import check_template

ALL_FRAMES, NO_FRAMES = "all", "none"
MAX_FRAMES_PER_FILE = 1_000_000


def _folder(value: object, info: ValidationInfo) -> Path:
    if not isinstance(value, str | int | Path) or not str(value).strip() or "\0" in str(value):
        raise ValueError(f"expected the name of a folder, not {value!r}")
    return folder_of(info) / expand_home(str(value).strip())


FolderPath = Annotated[Path, BeforeValidator(_folder)]


def check_frames(given: object) -> str:
    """Raises ValueError unless it has the form of a value of `frames`."""
    frames = str(given).strip()
    if frames.lower() in (ALL_FRAMES, NO_FRAMES):
        return frames.lower()
    if not isinstance(given, str) or not all(frames.rpartition(".")):
        raise ValueError(f"expected all, none, or a flag such as spots.hit, not {given!r}")
    return frames


class Files(Section):
    """Each series' frames as NXmx, and its results beside them."""

    folder: FolderPath
    """The folder for all files. It is made at the start if need be, and nothing is written outside it."""
    name: Annotated[str, AfterValidator(check_template)] = "series_{series:06}"
    """The files' name below the folder, where slashes make subfolders. It may hold `{series}` (the sender's
    number, or `unnumbered`), `{sample}`, `{date}` and `{time}` (when the series opened, in local time), and
    `{metadata.PATH}` (a value of the start message, or `unknown`). Special characters in these values become
    `_`.
    """
    frames: Annotated[str, BeforeValidator(check_frames)] = ALL_FRAMES
    """Which frames to keep: `all`, `none`, or those flagged by a per-frame array such as `spots.hit`."""
    pixels: Literal["raw", "photons"] = "raw"
    """`raw` is as the detector sent them. `photons` converts a JUNGFRAU's, and needs its `photon_energy`."""
    frames_per_file: Annotated[Count, Field(ge=1, le=MAX_FRAMES_PER_FILE)] | None = None
    """The most frames in a data file. Left out, as many as have 2 GiB of pixels, or 4 GiB where frames are
    stored in the order of arrival, and at most 262,144."""
    sample: str = "unknown"
    """The sample's name, unless a series is prepared with one."""
    instrument: str = "unknown"
    """The beamline's or microscope's name."""
    source: str = "unknown"
    """The facility's name."""
    sensor_material: str | None = None
    """The sensor's material, such as Si or CdTe, for a detector that does not announce it."""
    sensor_thickness: Annotated[float, Field(gt=0, lt=0.1)] | None = None
    """The sensor's thickness in metres, for a detector that does not announce it."""
    rotation_axis: tuple[float, float, float] = (-1.0, 0.0, 0.0)
    """The goniometer's axis in a rotation scan: x to the left, y up, z along the beam."""

    @field_validator("rotation_axis")
    @classmethod
    def _normalise(cls, axis: tuple[float, float, float]) -> tuple[float, ...]:
        if not 0 < (length := math.hypot(*axis)) < math.inf:
            raise ValueError("expected a direction, as in [-1, 0, 0]")
        return tuple(value / length for value in axis)


def flag_of(frames: str) -> tuple[str, str] | None:
    """The analysis and the array that a value of `frames` names, if it names any."""
    analysis, _, array = frames.rpartition(".")
    return (analysis, array) if analysis else None
