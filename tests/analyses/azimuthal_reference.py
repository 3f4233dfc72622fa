"""Geometry files for tests, and pyFAI's own result to compare with."""

import json

import numpy as np
from pyFAI.integrator.azimuthal import AzimuthalIntegrator

SHAPE = (75, 131)


def write_poni(path, shape=SHAPE, *, distance=None, with_shape=True, **detector):
    """A tilted detector with the beam off its centre."""
    config = {"pixel1": 75e-6, "pixel2": 75e-6} | ({"max_shape": shape} if with_shape else {}) | detector
    path.write_text(
        f"poni_version: 2\nDetector: Detector\nDetector_config: {json.dumps(config)}\n"
        f"Distance: {distance or max(shape) * 60e-6}\nPoni1: {shape[0] * 31e-6}\nPoni2: {shape[1] * 43e-6}\n"
        "Rot1: 0.05\nRot2: -0.08\nRot3: 0.3\nWavelength: 1e-10\n"
    )
    return path


def unsettled_bins(integrator, result):
    """With full splitting in 2D, pyFAI's weights for its first pixel change from one run to the next."""
    unsettled = np.zeros(result.intensity.shape, bool)
    if (result.method.split_lower, result.method.dimension) == ("full", 2):
        _, pixels, starts = integrator.engines[result.method].engine.lut
        unsettled.T.flat[np.searchsorted(starts, np.flatnonzero(pixels == pixels.min()), "right") - 1] = True
    return unsettled


def load(poni):
    integrator = AzimuthalIntegrator()
    integrator.auto_gc = False
    return integrator.load(str(poni))


def assert_agrees(result, poni, frames, valid, settings, *, dark=None, **files):
    """To 1e-5 in every bin, relative to the signal before dark subtraction. `poni` may be an integrator."""
    integrator = poni if hasattr(poni, "integrate1d") else load(poni)
    split = settings.get("split", "bbox").replace("pseudo", "full")
    sizes = [settings.get("bins", 1000), *([settings["sectors"]] if "sectors" in settings else [])]

    def integrate(image, **more):
        theirs = (integrator.integrate2d if "sectors" in settings else integrator.integrate1d)(
            image,
            *sizes,
            method=(split, "csr", "cython"),
            unit=settings.get("unit", "q_nm^-1"),
            radial_range=settings.get("radial_range"),
            azimuth_range=settings.get("azimuth_range"),
            correctSolidAngle=settings.get("solid_angle", True),
            polarization_factor=settings.get("polarization"),
            **files,
            **more,
        )
        assert (theirs.method.split_lower, theirs.method.algo_lower) == (split, "csr")
        return theirs

    assert len(result["intensity"]) == len(result["sigma"]) == len(frames)
    for frame, ok, intensity, sigma in zip(frames, valid, result["intensity"], result["sigma"], strict=True):
        image = np.where(ok, frame, np.nan).astype(np.float32)
        if settings.get("errors") == "counts":
            theirs = integrate(image, dark=dark, variance=np.maximum(image, 0))
        else:
            theirs = integrate(image, dark=dark, error_model="poisson")
        filled = theirs.count > 0
        assert filled.any()
        settled = ~unsettled_bins(integrator, theirs)
        np.testing.assert_array_equal(np.isnan(intensity)[settled], ~filled[settled])
        np.testing.assert_array_equal(np.isnan(sigma)[settled], ~filled[settled])
        filled &= settled
        # Full splitting has weights just below zero, and so can this be.
        scale = np.abs(integrate(np.abs(image)).intensity)
        # Where nothing was counted, the result is the dark alone.
        scale = np.where(scale == 0, np.abs(theirs.intensity), scale)
        assert (np.abs(intensity - theirs.intensity) <= 1e-5 * scale)[filled].all()
        np.testing.assert_allclose(sigma[filled], theirs.sigma[filled], rtol=1e-5)
    np.testing.assert_array_equal(result["radial"], theirs.radial)
    if "sectors" in settings:
        np.testing.assert_array_equal(result["azimuth"], theirs.azimuthal)
    else:
        assert "azimuth" not in result
