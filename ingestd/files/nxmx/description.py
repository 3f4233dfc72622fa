"""The groups of a master file that describe the experiment, as NXmx defines them."""

import functools
import math
import zlib
from collections.abc import Mapping
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from ingestd.config.files import Files
from ingestd.files.nexus.nodes import require_group, write_fields
from ingestd.files.nxmx.experiment import Experiment, Placement, photon_energy

DETECTOR = "/entry/instrument/detector"
_ALONG_BEAM = f"{DETECTOR}/transformations/det_z"
_MODULE_OFFSET = f"{DETECTOR}/module/module_offset"


def write_description(
    entry: h5py.Group, experiment: Experiment, sample: str, shape: tuple[int, int], bits: int, settings: Files
) -> None:
    write_fields(require_group(entry, "source", "NXsource"), {"name": settings.source})
    write_fields(require_group(entry, "sample", "NXsample"), {"name": sample})
    instrument = require_group(entry, "instrument", "NXinstrument")
    write_fields(instrument, {"name": settings.instrument})
    beam = {
        "incident_wavelength": (experiment.wavelength, "angstrom"),
        "incident_energy": (photon_energy(experiment), "eV"),
    }
    _write_with_units(require_group(instrument, "beam", "NXbeam"), beam)
    placement = experiment.placement
    x, y, distance = placement.beam
    fields = experiment.detector | {
        "x_pixel_size": (placement.pixel_width, "m"),
        "y_pixel_size": (placement.pixel_height, "m"),
        "beam_center_x": (x, "pixel"),
        "beam_center_y": (y, "pixel"),
        "distance": (distance, "m"),
        # DIALS takes all bits set for a gap only if this is the stored width.
        "bit_depth_readout": (bits, None),
        "bit_depth_image": (bits, None),
        "depends_on": (_ALONG_BEAM, None),
    }
    detector = require_group(instrument, "detector", "NXdetector")
    _write_with_units(detector, fields)
    _write_axes(detector, placement, shape)


def create_sample_axis(entry: h5py.Group, experiment: Experiment, settings: Files) -> h5py.Dataset | None:
    """An empty column for the angle of each row, in a rotation scan. Without it, frames are stills."""
    axis = None
    if rotation := experiment.rotation:
        transformations = require_group(entry["sample"], "transformations", "NXtransformations")
        axis = transformations.create_dataset(rotation.name, (0,), "f8", maxshape=(None,), chunks=(1024,))
        axis.attrs.update(
            transformation_type="rotation", units="deg", vector=settings.rotation_axis, depends_on="."
        )
    write_fields(entry["sample"], {"depends_on": "." if axis is None else axis.name})
    return axis


def write_tables(entry: h5py.Group, mask: NDArray[np.uint32] | None, flat: NDArray[Any] | None) -> None:
    detector = entry.file[DETECTOR]
    if mask is not None:
        stored = detector.create_dataset("pixel_mask", mask.shape, "<u4", chunks=mask.shape, compression=1)
        stored.id.write_direct_chunk((0, 0), _deflated(mask.astype("<u4", copy=False).tobytes()))
    if flat is not None:
        # It would take seconds to compress, and hardly shrink.
        detector["flatfield"] = flat.astype("<f4", copy=False)


@functools.lru_cache(1)
def _deflated(content: bytes) -> bytes:
    """Unlike HDF5's own filter, this lets other threads run. The series of a step scan have one mask."""
    return zlib.compress(content, 1)


def _write_with_units(group: h5py.Group, fields: Mapping[str, tuple[Any, str | None]]) -> None:
    write_fields(group, {name: value for name, (value, _) in fields.items()})
    for name, (_, unit) in fields.items():
        if unit:
            group[name].attrs["units"] = unit


def _write_axes(detector: h5py.Group, placement: Placement, shape: tuple[int, int]) -> None:
    x, y, z = placement.corner.tolist()
    across = math.hypot(x, y)
    _write_translation(
        require_group(detector, "transformations", "NXtransformations"), "det_z", z, (0, 0, 1), "."
    )
    module = require_group(detector, "module", "NXdetector_module")
    module["data_origin"], module["data_size"] = np.zeros(2, np.int32), np.array(shape, np.int32)
    direction = (x / across, y / across, 0) if across > 0 else (1, 0, 0)
    _write_translation(module, "module_offset", across, direction, _ALONG_BEAM)
    _write_translation(module, "fast_pixel_direction", placement.pixel_width, placement.fast, _MODULE_OFFSET)
    _write_translation(module, "slow_pixel_direction", placement.pixel_height, placement.slow, _MODULE_OFFSET)


def _write_translation(group: h5py.Group, name: str, metres: float, vector: Any, depends_on: str) -> None:
    group.create_dataset(name, data=metres).attrs.update(
        transformation_type="translation",
        units="m",
        vector=np.array(vector, float),
        offset=np.zeros(3),
        depends_on=depends_on,
    )
