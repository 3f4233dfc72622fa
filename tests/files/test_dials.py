"""DIALS on the daemon's files. `make test-dials` installs it, and runs these."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

import ingestd
from ingestd.simulator.streams import make_stream
from tests.commands import sample
from tests.files.kept import master_of, read_master

PREFIX = Path(os.environ.get("INGESTD_DIALS", ""))
pytestmark = [pytest.mark.skipif(not PREFIX.name, reason="run `make test-dials`"), pytest.mark.timeout(900)]

CELL, WAVELENGTH, DISTANCE, PIXEL = np.array([79.1, 79.1, 38.0]), 1.3, 0.12, 150e-6
SHAPE, BEAM = (700, 760), (331.0, 402.0)
FIND_SPOTS = """
import json
from dials.array_family import flex
from dxtbx.model.experiment_list import ExperimentList
spots = flex.reflection_table.from_file("strong.refl")
experiments = ExperimentList.from_file("imported.expt")
panel, beam = experiments[0].detector[0], experiments[0].beam
places = [(x, y) for x, y, z in spots["xyzobs.px.value"]]
print(json.dumps({
    "places": places,
    "lab": [panel.get_pixel_lab_coord(place) for place in places],
    "beam": panel.get_beam_centre_px(beam.get_s0()),
    "s0": beam.get_unit_s0(),
}))
"""


def dials(folder, program, *arguments):
    environment = {"PATH": f"{PREFIX}/bin:/usr/bin:/bin", "HOME": str(folder), "CONDA_PREFIX": str(PREFIX)}
    done = subprocess.run(
        [PREFIX / "bin" / program, *arguments], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def still(chance, has_crystal):
    """The lattice points that a random rotation brings onto the Ewald sphere, as spots on noise."""
    expected = np.full(SHAPE, 2.0)
    rotation = np.linalg.qr(chance.normal(size=(3, 3)))[0]
    rays = (np.mgrid[-35:36, -35:36, -17:18].reshape(3, -1).T / CELL) @ rotation + [0, 0, 1 / WAVELENGTH]
    rays = rays[(np.abs(np.linalg.norm(rays, axis=1) - 1 / WAVELENGTH) < 3e-4) & has_crystal]
    rows, columns = np.indices(SHAPE, sparse=True)
    for row, column in rays[:, :2] / rays[:, 2:] * DISTANCE / PIXEL + BEAM:
        if np.hypot(row - BEAM[0], column - BEAM[1]) > 5:
            expected += (
                300
                * np.exp(-((rows + 0.5 - row) ** 2) / 1.6)
                * np.exp(-((columns + 0.5 - column) ** 2) / 1.6)
            )
    return chance.poisson(expected).astype(np.uint16)


def test_the_kept_hits_index_with_the_right_cell(start_daemon, tmp_path):
    chance, hits = np.random.default_rng(1), list(range(1, 30, 3))
    frames = np.array([still(chance, index in hits) for index in range(30)])
    experiment = {"wavelength": WAVELENGTH, "detector_distance": DISTANCE, "sensor_material": "Si"}
    experiment |= {"beam_center_y": BEAM[0], "beam_center_x": BEAM[1], "sensor_thickness": 1e-5}
    experiment |= {"x_pixel_size": PIXEL, "y_pixel_size": PIXEL, "countrate_correction_count_cutoff": 60000}
    daemon = start_daemon(
        input={"connections": 2},
        analyses={"spots": {"type": "peaks", "center": list(BEAM)}},
        output={"files": {"folder": "kept", "frames": "spots.hit", "frames_per_file": 4}},
    )
    master = master_of(
        daemon.saved(daemon.run(make_stream("dectris-v2", frames, experiment=experiment).messages()))
    )
    assert read_master(master).frame == hits

    dials(tmp_path, "dials.import", master)
    dials(tmp_path, "dials.find_spots", "imported.expt")
    known = ["unit_cell=79.1,79.1,38,90,90,90", "space_group=P422", "method=fft1d"]
    dials(tmp_path, "dials.ssx_index", "imported.expt", "strong.refl", *known)
    crystals = json.loads((tmp_path / "indexed.expt").read_text())["crystal"]
    cells = np.array([[np.linalg.norm(one[f"real_space_{axis}"]) for axis in "abc"] for one in crystals])
    print(f"indexed {len(cells)} of {len(hits)} hits, with the cell {cells.mean(axis=0).round(2)}")
    assert len(cells) == len(hits)
    np.testing.assert_allclose(cells, np.broadcast_to(CELL, cells.shape), rtol=0.005)


def test_a_real_frames_spots_lie_where_dials_puts_them(start_daemon, tmp_path):
    parts = {n: sample(f"v1_eiger1_4m/streamfile_{n}").read_bytes() for n in (1, 2, 10, 11, 12, 13, 22)}
    # This capture's beamline had set no geometry.
    beam, distance = (1100.0, 1020.0), 0.2
    said = {"beam_center_y": beam[0], "beam_center_x": beam[1], "detector_distance": distance, "nimages": 1}
    header = [json.dumps(json.loads(parts[1]) | {"header_detail": "basic"}).encode()]
    header.append(json.dumps(json.loads(parts[2]) | said | {"ntrigger": 1}).encode())
    daemon = start_daemon(
        ring={"slot_size": "16 MiB"},
        analyses={"spots": {"type": "peaks", "center": list(beam)}},
        output={"files": {"folder": "kept"}},
    )
    saved = daemon.saved(daemon.run([header, [parts[n] for n in range(10, 14)], [parts[22]]]))
    dials(tmp_path, "dials.import", master_of(saved))
    dials(tmp_path, "dials.find_spots", "imported.expt")
    theirs = {
        name: np.array(values)
        for name, values in json.loads(dials(tmp_path, "python", "-c", FIND_SPOTS)).items()
    }

    ours = ingestd.open(saved["files"][0]).result("spots")
    # DIALS counts from the first pixel's corner.
    places = np.column_stack([ours["column"], ours["row"]]) + 0.5
    # It also finds weaker spots, so each of ours is looked for among its own.
    offsets = (
        theirs["places"][np.linalg.norm(theirs["places"][:, None] - places, axis=2).argmin(axis=0)] - places
    )
    is_found = np.linalg.norm(offsets, axis=1) < 1
    print(
        f"DIALS has {is_found.sum()} of our {len(places)} spots, offset by {offsets[is_found].mean(axis=0)}"
    )
    assert len(places) > 100 and is_found.mean() > 0.8
    np.testing.assert_allclose(offsets[is_found].mean(axis=0), 0, atol=0.05)
    # In its laboratory the beam goes along -z, so x is to the right and y is up as the sample sees it.
    np.testing.assert_allclose(theirs["s0"], [0, 0, -1], atol=1e-9)
    np.testing.assert_allclose(theirs["beam"], beam[::-1], atol=0.01)
    expected = (theirs["places"] - beam[::-1]) * [0.075, -0.075]
    np.testing.assert_allclose(theirs["lab"][:, :2], expected, atol=0.15)  # DIALS corrects for parallax
    np.testing.assert_allclose(theirs["lab"][:, 2], -1000 * distance)
