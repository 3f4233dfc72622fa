"""Each file in config/, with the commands in its heading. Only the addresses and the device are changed.

The files that have a tutorial are run by tests/docs/test_tutorials.py.
"""

import contextlib
import re
import shlex
import threading
from pathlib import Path

import numpy as np
import pytest
import yaml

from ingestd.cli.main import app
from ingestd.cli.options import DETECTOR_ENDPOINT, RESULTS_ENDPOINT
from ingestd.simulator.frames import bragg_spots, diffraction_expectations, make_frames
from ingestd.simulator.geometry import Geometry, module_gaps
from ingestd.simulator.modules import ModuleGrid
from ingestd.simulator.small_angle import decay_frames, sphere_intensity
from tests.analyses.peaks_reference import distances, peak_lists
from tests.commands import Command
from tests.docs.pages import TUTORIALS
from tests.files.kept import master_of, read_master
from tests.harness import DEVICE, Daemon, assert_stats, free_address, valid_pixels

EXAMPLES = Path(__file__).parent.parent / "config"
SAXS = EXAMPLES / "saxs.yaml"
TAUGHT = {EXAMPLES / f"{page.stem}.yaml" for page in TUTORIALS.glob("*.md")}
COUNT, DISTINCT = 40, 8


def check_minimal(outcome):
    frames = make_frames("powder", (512, 512), np.uint16, DISTINCT)[np.arange(COUNT) % DISTINCT]
    assert_stats(outcome.result("stats"), frames, valid_pixels(frames))


def check_spots(outcome, shape):
    result = outcome.result("spots")
    assert result["hit"].tolist() == [True, False] * (COUNT // 2)
    for frame, spots in list(enumerate(peak_lists(result)))[::2]:
        planted = bragg_spots(shape, frame % DISTINCT)
        genuine = distances(spots, planted).min(axis=1) < 1
        assert genuine.mean() > 0.95
        assert genuine.sum() > 0.85 * len(planted), "only those in gaps, or on top of another, may be missing"


def check_jungfrau(outcome):
    grid = ModuleGrid(2, 1)
    [light] = diffraction_expectations(grid.shape, 1, 0, with_spots=True)
    is_single = grid.collect(np.ones(grid.shape), 0) == 1
    photons = sum(grid.collect(light, module)[is_single].sum() for module in range(grid.count))
    np.testing.assert_allclose(outcome.result("totals")["sum"][::DISTINCT], photons, rtol=0.005)
    check_spots(outcome, grid.shape)


def check_xpcs(outcome):
    summary, q = outcome.summary("g2"), Geometry((96, 96), small_angle=True).q()
    lag, g2 = summary["lag"][1:], summary["g2"][1:]  # lag 0 has the shot noise too
    assert lag[-1] == 448
    for ring, middle in enumerate([0.65, 0.95, 1.25, 1.55, 1.85]):
        decays = decay_frames(q[(np.abs(q - middle) < 0.15) & ~module_gaps(q.shape)])
        early = lag <= decays.mean()
        slope, _ = np.polyfit(lag[early], np.log(g2[early, ring] - 1), 1)
        assert -1 / slope == pytest.approx(decay_frames(middle), rel=0.1)
        np.testing.assert_allclose(g2[:, ring], 1 + np.exp(-lag[:, None] / decays).mean(axis=1), atol=0.04)


CHECKS = {
    "minimal": check_minimal,
    "jungfrau": check_jungfrau,
    "xpcs": check_xpcs,
}


class ExampleDaemon(Daemon):
    """Without the harness's small ring, and without its analyses where the example names none."""

    def __init__(self, folder, **sections):
        defaults = {"analyses": None, "ring": {"slot_size": None, "batch_size": None}, "device": DEVICE}
        super().__init__(folder, **defaults | sections)


def with_free_ports(text):
    """Replace the addresses that an example's commands name. The simulator's ports are consecutive."""
    for first in {int(port) for port in re.findall(r"^#   .*?tcp://127.0.0.1:(\d+)", text, re.MULTILINE)}:
        own = [free_address(), free_address()]
        while int(own[1].rpartition(":")[2]) != int(own[0].rpartition(":")[2]) + 1:
            own = [own[1], free_address()]
        for offset, address in enumerate(own):
            text = text.replace(f"tcp://127.0.0.1:{first + offset}", address)
    return text


@pytest.mark.parametrize(
    "file", sorted(set(EXAMPLES.glob("*.yaml")) - {SAXS} - TAUGHT), ids=lambda file: file.stem
)
def test_example(tmp_path, file):
    text = with_free_ports(file.read_text())
    *preparations, run, watch, feed = map(shlex.split, re.findall(r"^#   ingestd (.*)$", text, re.MULTILINE))
    sections = yaml.safe_load(text)
    assert run == ["run", f"config/{file.name}"]
    assert watch[0] == "watch"
    assert sections["output"].pop("publish") == RESULTS_ENDPOINT, "where watch listens"
    if "://" not in feed[1]:
        assert sections["input"]["endpoints"] == DETECTOR_ENDPOINT, "where simulate sends"
        sections["input"]["endpoints"] = free_address()
        feed.insert(1, sections["input"]["endpoints"])

    (tmp_path / "config").mkdir()
    (tmp_path / "config" / file.name).write_text(text)
    with contextlib.ExitStack() as running:
        for arguments in preparations:
            command = running.enter_context(Command(*filter("&".__ne__, arguments), cwd=tmp_path))
            if "&" not in arguments:
                command.finish()
    with ExampleDaemon(tmp_path / "config", **sections) as daemon, Command(*feed) as simulator:
        outcome = daemon.next_outcome()
        simulator.finish()
        if (files := sections["output"].get("files")) and files.get("frames") == "none":
            assert daemon.saved(outcome)["complete"]
        elif files:
            kept = read_master(master_of(daemon.saved(outcome)))
            assert kept.complete and kept.frame == list(range(0, COUNT, 2 if "frames" in files else 1))
    assert outcome.ledger["complete"], outcome.ledger
    assert "WARNING" not in re.sub(".*no working GPU.*", "", daemon.log)
    CHECKS[file.stem](outcome)


def test_saxs_leads_from_the_buffer_to_the_exported_curve(tmp_path, monkeypatch, capsys):
    text = SAXS.read_text()
    calibrate, run, *steps = map(
        shlex.split, re.findall(r"^#   (?:id=\$\()?ingestd (.*?)\)?$", text, re.MULTILINE)
    )
    sections = yaml.safe_load(text)
    assert run == ["run", "config/saxs.yaml"]
    assert (sections["input"]["endpoints"], sections["control"]) == (DETECTOR_ENDPOINT, "127.0.0.1:8561")
    del sections["output"]["publish"]
    sections["input"]["endpoints"], sections["control"] = (
        free_address(),
        free_address().removeprefix("tcp://"),
    )
    monkeypatch.setenv("INGESTD_CONTROL", sections["control"])
    monkeypatch.chdir(tmp_path)
    # The commands run in this process, which keeps its own signal handlers.
    monkeypatch.setattr("ingestd.cli.simulate.exit_on_signal", lambda: None)
    monkeypatch.setattr("ingestd.cli.simulate.stop_on_signal", threading.Event)

    app(calibrate, standalone_mode=False)
    with ExampleDaemon(tmp_path / "config", **sections) as daemon:
        series_id = ""
        for name, *arguments in steps:
            if name == "simulate":
                arguments.insert(0, sections["input"]["endpoints"])
            app([name, *(word.replace("$id", series_id) for word in arguments)], standalone_mode=False)
            printed, said = capsys.readouterr()
            assert "warning" not in said
            series_id = printed.strip() if name == "prepare" else series_id
    assert "WARNING" not in re.sub(".*no working GPU.*", "", daemon.log)

    q, intensity, sigma = np.loadtxt("config/data/spheres.dat").T
    assert len(q) == 100
    planted = sphere_intensity(10 * q)
    # Where the curve is steep, the width of bins and pixels shows.
    assert (np.abs(intensity - planted) < 0.015 * planted + 4 * sigma).all()
    assert 0.7 < np.std(((intensity - planted) / sigma)[q > 0.14]) < 1.3
