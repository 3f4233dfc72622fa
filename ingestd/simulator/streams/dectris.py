"""What both DECTRIS formats say about the detector."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ingestd.simulator.geometry import PHOTON_ENERGY_KEV, PIXEL_SIZE_M, WAVELENGTH_M, Geometry
from ingestd.simulator.streams.base import Stream


def experiment(stream: Stream) -> Mapping[str, Any]:
    """The stream's own experiment or else the simulated one, in Stream V1's names and units."""
    if stream.experiment is not None:
        return stream.experiment
    geometry = Geometry(stream.frames.shape, stream.small_angle)
    dtype = stream.frames.dtype
    return {
        "beam_center_x": geometry.beam_center[1],
        "beam_center_y": geometry.beam_center[0],
        "count_time": stream.count_time,
        # Float pixels have no limit. Integers count up to one below the value that marks them as invalid.
        **({} if dtype.kind == "f" else {"countrate_correction_count_cutoff": int(np.iinfo(dtype).max) - 1}),
        "countrate_correction_applied": True,
        "description": "ingestd simulated detector",
        "detector_distance": geometry.distance_m,
        "detector_number": "E-00-0000",
        "flatfield_correction_applied": True,
        "photon_energy": 1000 * PHOTON_ENERGY_KEV,
        "pixel_mask_applied": True,
        "sensor_material": "Si",
        "sensor_thickness": 0.00045,
        "threshold_energy": 500 * PHOTON_ENERGY_KEV,
        "wavelength": WAVELENGTH_M * 1e10,
        "x_pixel_size": PIXEL_SIZE_M,
        "y_pixel_size": PIXEL_SIZE_M,
    }


def timestamp() -> str:
    return datetime.now().astimezone().isoformat(timespec="milliseconds")


def flat_field(stream: Stream) -> NDArray[np.float32]:
    return np.ones(stream.frames.shape, "<f4")
