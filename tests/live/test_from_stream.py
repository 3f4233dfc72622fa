"""`from_stream` of `azimuthal`."""

import pytest

from ingestd.simulator.streams import make_stream
from tests.analyses.azimuthal_reference import SHAPE, assert_agrees, load, write_poni
from tests.harness import random_frames, valid_pixels


def test_each_series_is_integrated_where_its_start_message_says(tmp_path, start_daemon):
    poni, frames = write_poni(tmp_path / "a.poni"), random_frames(SHAPE, "uint16", 2)
    following = {"type": "azimuthal", "poni": poni.name, "from_stream": ["distance", "wavelength"]}
    daemon = start_daemon(analyses={"iq": following})
    calibrated = load(poni).getFit2D()
    for series, (distance, angstrom) in enumerate([(0.02, 0.8), (0.005, 1.5), (0.02, 0.8), (0, 0)], 1):
        said = {"detector_distance": distance, "incident_wavelength": angstrom, "incident_energy": 0}
        said["detector_translation"] = [0, 0, distance]
        outcome = daemon.run(make_stream("dectris-v2", frames, series=series, metadata=said).messages())
        integrator, header = load(poni), outcome.results["iq"][0][0]
        if distance:
            # Fit2D's form has the distance along the beam, and the beam's place. It lacks only the last turn.
            tilt = calibrated.centerX, calibrated.centerY, calibrated.tilt, calibrated.tiltPlanRotation
            integrator.setFit2D(1e3 * distance, *tilt)
            integrator.rot3, integrator.wavelength = load(poni).rot3, angstrom * 1e-10
            assert (header["distance"], header["wavelength"]) == pytest.approx((distance, angstrom * 1e-10))
        # The two ways to that geometry round differently.
        result, radial = outcome.result("iq"), integrator.integrate1d(frames[0], 1000).radial
        assert result["radial"] == pytest.approx(radial, rel=1e-12)
        assert_agrees(result | {"radial": radial}, integrator, frames, valid_pixels(frames), {})
        warnings = outcome.ledger["warnings"]
        assert [text.split(",")[0] for text in warnings] == (
            [] if distance else ["The series announces no distance", "The series announces no wavelength"]
        )
