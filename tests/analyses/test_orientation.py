"""Sectors for each orientation of a detector. Before 2026.9, pyFAI mirrored the azimuth for all but 3."""

import json

import numpy as np
import pytest

import ingestd
from tests.harness import DEVICE

SHAPE, PIXEL_M, SECTORS = (60, 80), 1e-4, 8
# The beam, in pixels from the corner at which pyFAI's axes start. Neither number is half the detector's size.
BEAM = (27, 45)
# Which of the stored frame's axes run against pyFAI's.
REVERSED_AXES = {1: (0, 1), 2: (0,), 3: (), 4: (1,)}


@pytest.mark.parametrize("split", ["no", "bbox", "full"])
@pytest.mark.parametrize("orientation", REVERSED_AXES)
def test_each_sector_gets_the_pixels_at_its_azimuth(tmp_path, orientation, split):
    detector = {"pixel1": PIXEL_M, "pixel2": PIXEL_M, "max_shape": SHAPE, "orientation": orientation}
    (tmp_path / "geometry.poni").write_text(
        f"poni_version: 2.1\nDetector: Detector\nDetector_config: {json.dumps(detector)}\nDistance: 0.1\n"
        f"Poni1: {BEAM[0] * PIXEL_M}\nPoni2: {BEAM[1] * PIXEL_M}\nRot1: 0\nRot2: 0\nRot3: 0\n"
    )
    # Each sector has its own brightness. The azimuth is worked out here, so that pyFAI is not its own judge.
    up, across = np.indices(SHAPE) + 0.5 - np.reshape(BEAM, (2, 1, 1))
    sector = (np.degrees(np.arctan2(up, across)) + 180) // (360 / SECTORS)
    frame = np.flip(1000 + 100 * sector, REVERSED_AXES[orientation]).astype(np.uint16)

    cake = {"type": "azimuthal", "poni": tmp_path / "geometry.poni", "split": split, "solid_angle": False}
    cake |= {"unit": "r_mm", "bins": 2, "radial_range": [1.5, 2.5]}
    cake |= {"sectors": SECTORS, "azimuth_range": [-180, 180]}
    result = ingestd.process(frame, {"device": DEVICE, "analyses": {"cake": cake}}).result("cake")
    np.testing.assert_allclose(result["azimuth"], np.arange(-157.5, 180, 45), atol=1e-3)
    # Pixels on a sector's edge are shared with its neighbour, which is 100 brighter or darker.
    expected = np.repeat(1000 + 100 * np.arange(SECTORS), 2).reshape(1, SECTORS, 2)
    np.testing.assert_allclose(result["intensity"], expected, atol=15)
