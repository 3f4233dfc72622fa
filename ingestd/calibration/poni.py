"""Reads and checks pyFAI's .poni geometry files. pyFAI alone would fill in defaults for missing values."""

from __future__ import annotations

import contextlib
import inspect
import json
import logging
import math
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING, Any

from ingestd.config.fields import suggest
from ingestd.config.text import read_text
from ingestd.errors import ConfigError

if TYPE_CHECKING:
    from pyFAI.integrator.azimuthal import AzimuthalIntegrator

_REQUIRED = ("distance", "poni1", "poni2", "rot1", "rot2", "rot3")
_POSITIVE = ("distance", "wavelength", "pixelsize1", "pixelsize2")
_NUMBERS = (*_REQUIRED, *_POSITIVE, "poni_version")
# Catches a wavelength given in nm or angstroms instead of metres. No X-ray, electron or neutron wavelength
# comes near it.
_LONGEST_WAVELENGTH_M = 1e-5


def load_geometry(path: Path) -> AzimuthalIntegrator:
    """A new integrator for a .poni file of any version. Raises ConfigError for what is wrong with it."""
    entries = _entries(read_text(path))
    try:
        with quiet_pyfai():
            _check_numbers(entries)
            _resolve_detector(entries, path.parent)
            return _integrator(entries)
    except Exception as error:  # a bad detector or spline can make pyFAI raise any type of exception
        raise ConfigError(f"cannot use {path}: {error}") from None


def ignored_entries(path: Path, integrator: AzimuthalIntegrator) -> Iterator[str]:
    """A sentence for each thing that the file asks for, and that the integrator made from it does not do."""
    entries, detector = _entries(read_text(path)), integrator.detector
    if entries.get("parallax", "").lower() == "true" and integrator.parallax is None:
        yield (
            f"{path} asks for parallax correction, and none is applied: it names no sensor that pyFAI knows. "
            "Save it from pyFAI-calib2 with the sensor's material and thickness, or write Parallax: False."
        )
    entries["detector_config"] = json.loads(entries.get("detector_config", "{}"))
    saved, used = _pixel_sizes(entries), (detector.pixel1, detector.pixel2)
    if saved and not all(map(partial(math.isclose, rel_tol=1e-3), saved, used)):
        yield (
            f"{path} gives pixels of {saved[0]:g} x {saved[1]:g} m, but the results use the {used[0]:g} x "
            f"{used[1]:g} m of its detector model or spline. For other pixels, write Detector: Detector."
        )


@contextlib.contextmanager
def quiet_pyfai() -> Iterator[None]:
    """Keep pyFAI's remarks and tracebacks out of the log; what matters is raised by our own checks."""
    logger = logging.getLogger("pyFAI")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)


def _entries(text: str) -> dict[str, Any]:
    """Parse the `key: value` lines. The last value of a key counts, as old pyFAI appends each calibration."""
    entries = {}
    for line in text.splitlines():
        key, colon, value = line.strip().partition(":")
        if colon and not key.startswith("#"):
            key = key.strip().lower()
            entries["distance" if key == "dist" else key] = value.strip()
    return {key: value for key, value in entries.items() if value.lower() not in ("none", "")}


def _check_numbers(entries: dict[str, Any]) -> None:
    missing = [key.capitalize() for key in _REQUIRED if key not in entries]
    if len(missing) == len(_REQUIRED):
        raise ValueError("it is not a .poni file; save one from pyFAI-calib2")
    if missing:
        raise ValueError(f"it has no {', '.join(missing)}; is it cut short?")
    for key in (key for key in _NUMBERS if key in entries):
        try:
            number = float(entries[key])
        except ValueError:
            number = math.nan
        if not math.isfinite(number):
            hint = "; write a decimal point" if "," in entries[key] else ""
            raise ValueError(f"{key.capitalize()} is {entries[key]!r}, which is not a number{hint}")
        if key in _POSITIVE and number <= 0:
            raise ValueError(f"{key.capitalize()} must be positive, not {entries[key]}")
    if float(entries.get("wavelength", 0)) > _LONGEST_WAVELENGTH_M:
        raise ValueError(f"Wavelength is {entries['wavelength']}; give it in metres, such as 1e-10")
    if entries.get("parallax", "true").lower() not in ("true", "false"):
        raise ValueError(f"Parallax is {entries['parallax']!r}; write True or False")


def _resolve_detector(entries: dict[str, Any], folder: Path) -> None:
    """Check the detector's name and settings, and give the files that they name absolute paths."""
    from pyFAI import detectors

    name = entries.get("detector", "Detector")
    known = detectors.Detector.registry
    if not (name.lower() in known or name.lower().replace(" ", "_") in known or hasattr(detectors, name)):
        if not PureWindowsPath(name).suffix[1:2].isalpha():
            raise ValueError(f"pyFAI knows no detector {name!r}; {_detector_hint(name, known)}")
        entries["detector"] = _find_file(name, folder)
    if "splinefile" in entries:
        entries["splinefile"] = _find_file(entries["splinefile"], folder)
    if "detector_config" in entries:
        entries.setdefault("detector", name)
        entries["detector_config"] = _detector_config(entries["detector_config"], folder)
    elif float(entries.get("poni_version", 1)) >= 2 and "detector" not in entries:
        raise ValueError("it has no Detector")


def _detector_hint(name: str, known: dict[str, Any]) -> str:
    hint = suggest(name, {kind.__name__ for kind in known.values()})
    return hint if hint.startswith("did") else "write Detector, with the pixel size in Detector_config"


def _detector_config(text: str, folder: Path) -> dict[str, Any]:
    try:
        config = json.loads(text)
    except ValueError as error:
        raise ValueError(f"Detector_config is not valid JSON ({error})") from None
    if not isinstance(config, dict):
        raise ValueError("Detector_config must be a JSON object")
    for key, value in config.items():
        if key.lower() in ("splinefile", "filename") and value:
            config[key] = _find_file(str(value), folder)
    shape = config.get("max_shape") or [1, 1]
    if not (isinstance(shape, list) and len(shape) == 2 and all(type(n) is int and n > 0 for n in shape)):
        raise ValueError(f"max_shape is {shape}; it must be [rows, columns]")
    return config


def _find_file(written: str, folder: Path) -> str:
    """Find a file that a .poni file names, at the path as written or else beside the .poni file.

    pyFAI writes absolute paths, which often exist only on the machine that did the calibration.
    """
    for candidate in (folder / written.replace("\\", "/"), folder / PureWindowsPath(written).name):
        if candidate.is_file():
            return str(candidate.absolute())
    raise ValueError(f"it refers to {written}, which does not exist; put that file beside it")


def _integrator(entries: dict[str, Any]) -> AzimuthalIntegrator:
    from pyFAI.integrator.azimuthal import AzimuthalIntegrator

    integrator = AzimuthalIntegrator()
    # Otherwise each change of a setting runs a garbage collection, which stops every thread.
    integrator.auto_gc = False
    try:
        integrator.set_config(entries)
    except Exception as error:
        raise ValueError(f"pyFAI cannot set up its detector: {str(error) or 'a file is damaged'}") from None
    _check_nothing_ignored(entries.get("detector_config", {}), integrator.detector)
    _restore_binning(entries, integrator)
    sizes = (integrator.detector.pixel1, integrator.detector.pixel2)
    if not all(size is not None and 0 < size < math.inf for size in sizes):
        raise ValueError("it gives no positive pixel size, and no detector that has one")
    return integrator


def _pixel_sizes(entries: dict[str, Any]) -> tuple[float, float] | None:
    config = entries.get("detector_config", {})
    sizes = [config.get(f"pixel{axis}", entries.get(f"pixelsize{axis}")) for axis in (1, 2)]
    return (float(sizes[0]), float(sizes[1])) if all(sizes) else None


def _restore_binning(entries: dict[str, Any], integrator: AzimuthalIntegrator) -> None:
    """Bin the detector if the file's pixels are a multiple of those of its model or spline.

    pyFAI saves a binned detector as one with larger pixels. On loading, it leaves some models and all splines
    unbinned: they then have the wrong shape, or the wrong pixel size.
    """
    from pyFAI.detectors import detector_factory

    config, loaded, saved = entries.get("detector_config", {}), integrator.detector, _pixel_sizes(entries)
    if (shape := config.get("max_shape")) and tuple(loaded.max_shape) != tuple(shape):
        # A Mar345 scales its shape once more on loading. pyFAI corrects that when it sees a frame.
        loaded.guess_binning(shape)
    if not saved or tuple(loaded.binning) != (1, 1) or not loaded.shape or "filename" in loaded.get_config():
        return
    own = {key: value for key, value in config.items() if key not in ("pixel1", "pixel2")}
    own |= {"splinefile": loaded.splinefile} if loaded.splinefile else {}
    unbinned = detector_factory(type(loaded).__name__, own)
    if not (unbinned.pixel1 and unbinned.pixel2) or tuple(unbinned.shape) != tuple(loaded.shape):
        return
    ratios = saved[0] / unbinned.pixel1, saved[1] / unbinned.pixel2
    binning = round(ratios[0]), round(ratios[1])
    if binning != (1, 1) and all(map(partial(math.isclose, rel_tol=1e-4), ratios, binning)):
        unbinned.binning = binning
        integrator.detector = unbinned


def _check_nothing_ignored(config: dict[str, Any], detector: Any) -> None:
    """Refuse Detector_config keys that look like typos, since pyFAI silently ignores unknown keys."""
    known = {"binning", *inspect.signature(type(detector)).parameters, *detector.get_config()}
    known |= {"pixel1", "pixel2", "splinefile", "max_shape", "orientation", "sensor"}
    for key in config:
        if key.lower() not in map(str.lower, known) and (hint := suggest(key, known)).startswith("did"):
            raise ValueError(f"Detector_config has the unknown key {key!r}; {hint}")
