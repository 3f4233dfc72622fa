"""Each analysis through a daemon. Their numbers are tested in tests/analyses, without one."""

import re

import numpy as np
import pytest

from ingestd.simulator.streams import make_stream
from tests.analyses.azimuthal_reference import assert_agrees, write_poni
from tests.analyses.test_accumulate import assert_images
from tests.analyses.test_azimuthal import FRAMES, VALID
from tests.analyses.test_corrections import calibration, save
from tests.analyses.test_own_analysis import (
    PLUGIN_EXAMPLE,
    assert_photons,
    configuration,
    copy_photons,
    example_analyses,
    finding,
    install_plugin,
)
from tests.analyses.test_regions import SHAPES, assert_regions
from tests.commands import Command
from tests.harness import assert_stats, random_frames, valid_pixels


def test_each_series_through_the_daemon_starts_from_nothing(start_daemon):
    daemon = start_daemon(analyses={"total": {"type": "accumulate"}})
    for series in (1, 2):
        frames = random_frames((96, 96), "uint16", 300, seed=series)
        outcome = daemon.run(make_stream("dectris-v2", frames, "bslz4", series=series).messages())
        assert outcome.ledger["complete"]
        assert not outcome.results
        assert_images(outcome.summary("total"), frames, valid_pixels(frames))


def test_a_series_of_another_shape_is_dropped_and_the_daemon_lives_on(tmp_path, start_daemon):
    mask = calibration((40, 50))["mask"]
    daemon = start_daemon(corrections=save(tmp_path, mask=mask), analyses={"stats": {}})
    for series, (rows, columns) in enumerate([(50, 40), (41, 50)], start=1):
        frames = random_frames((rows, columns), "uint16", 3)
        outcome = daemon.run(make_stream("dectris-v2", frames, series=series).messages())
        assert outcome.counts("processed", "dropped", "failed", "complete") == (0, 3, [[0, 2]], False)
        assert not outcome.results
        complaint = f"is 40 x 50 but the frames are {rows} x {columns}"
        [line] = [line for line in daemon.log.splitlines() if complaint in line]
        assert "mask.npy" in line
        assert ("it is transposed" in line) == (rows == 50)

    frames = random_frames((40, 50), "uint16", 3)
    outcome = daemon.run(make_stream("dectris-v2", frames, series=3).messages())
    assert outcome.ledger["complete"]
    assert_stats(outcome.result("stats"), frames, valid_pixels(frames) & (mask == 0))


def test_azimuthal_through_the_daemon(start_daemon, tmp_path):
    poni = write_poni(tmp_path / "geometry.poni")
    settings = {"bins": 50, "sectors": 3, "unit": "2th_deg"}
    daemon = start_daemon(analyses={"iq": {"type": "azimuthal", "poni": poni.name} | settings})
    outcome = daemon.run(make_stream("dectris-v2", FRAMES).messages())
    assert_agrees(outcome.result("iq"), poni, FRAMES, VALID, settings)
    described = {
        entry["name"]: (entry["per_frame"], entry["unit"]) for entry in outcome.results["iq"][0][0]["arrays"]
    }
    assert outcome.result("iq")["radial"].dtype == outcome.result("iq")["azimuth"].dtype == np.float64
    assert described["intensity"] == described["sigma"] == (True, "counts")
    assert (described["radial"], described["azimuth"]) == ((False, "2th_deg"), (False, "deg"))


def test_a_scan_through_the_daemon(start_daemon):
    settings = {"type": "regions", "regions": SHAPES, "center_of_mass": True, "scan": [20, 30]}
    daemon = start_daemon(analyses={"virtual": settings})
    frames = random_frames((96, 96), "uint16", 600)
    outcome = daemon.run(make_stream("dectris-v2", frames, "bslz4").messages())

    result, maps = outcome.result("virtual"), outcome.summary("virtual")
    assert outcome.ledger["complete"]
    assert_regions(result, frames, valid_pixels(frames), SHAPES)
    for header, _ in outcome.results["virtual"] + outcome.summaries["virtual"]:
        assert header["regions"] == list(SHAPES)
    np.testing.assert_array_equal(maps["sum"], result["sum"].T.reshape(-1, 20, 30))
    assert maps["center_of_mass"].shape == (len(SHAPES), 20, 30, 2)
    assert maps["measured"].all()
    assert maps["beyond_scan"] == 0


def test_both_examples_through_the_daemon(start_daemon, tmp_path):
    analyses = copy_photons(tmp_path) | example_analyses(PLUGIN_EXAMPLE / "projection.yaml")
    daemon = start_daemon(analyses=analyses, env=finding(install_plugin(tmp_path)))
    frames = random_frames((101, 203), "uint16", 20)
    outcome = daemon.run(make_stream("dectris-v2", frames, "bslz4").messages())

    assert outcome.ledger["complete"]
    assert_photons(outcome.result("photons"), frames)
    profiles = np.where(valid_pixels(frames), frames, 0).sum(axis=1)
    np.testing.assert_array_equal(outcome.result("spectrum")["profile"], profiles)
    np.testing.assert_allclose(outcome.summary("spectrum")["mean_profile"], profiles.mean(axis=0))
    assert outcome.results["spectrum"][0][0]["onto"] == "columns"


@pytest.mark.parametrize("command", ["check", "run"])
def test_a_compile_error_names_the_file_and_line(tmp_path, command):
    photons, file = copy_photons(tmp_path), tmp_path / "photons.cl"
    source = file.read_text().replace("!pixel.valid", "!pixel.vlaid")
    file.write_bytes(b"\xef\xbb\xbf" + source.replace("\n", "\r\n").encode())
    line = source[: source.index("vlaid")].count("\n") + 1
    with Command(command, configuration(tmp_path, photons)) as process:
        _, errors = process.finish(78)
    assert re.search(rf"{re.escape(str(file))}:{line}:.*vlaid", errors), errors
    assert "analyses.photons: " in errors
    assert "-DHAS_DARK" not in errors


def test_a_compile_error_for_a_later_pixel_type_costs_only_that_series(start_daemon, tmp_path):
    photons = copy_photons(tmp_path)
    with (tmp_path / "photons.cl").open("a") as file:
        file.write("#if RAW_BYTES == 1\n#error too few bits\n#endif\n")
    daemon = start_daemon(analyses=photons)
    for series, (dtype, counts) in enumerate([("uint8", (0, 3)), ("uint16", (3, 0))], 1):
        stream = make_stream("dectris-v2", random_frames((16, 16), dtype, 3), "bslz4", series=series)
        assert daemon.run(stream.messages()).counts("processed", "dropped") == counts
    assert re.search(r"photons\.cl:18:.*too few bits", daemon.log)
