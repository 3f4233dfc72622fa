"""The tutorials, block by block as their pages have them. Only the ports and the device are changed.

Each leaves its picture in its folder, from where `make pictures` copies it. The tutorial of the service is in
tests/service/test_real_systemd.py.
"""

import contextlib
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest

import ingestd
from ingestd.simulator.frames import make_frames
from ingestd.simulator.geometry import RING_Q
from tests.commands import Command
from tests.docs.pages import ROOT, steps
from tests.files.kept import read_master
from tests.harness import DEVICE, TIMEOUT_S, free_address
from tests.test_examples import COUNT, check_spots


@pytest.fixture
def follow(tmp_path, monkeypatch):
    """Follows a tutorial in an empty folder. Gives the variables that its Python has set."""
    monkeypatch.chdir(tmp_path)
    ports = {port: free_address().rpartition(":")[2] for port in ("31001", "5560", "8560", "8561")}
    monkeypatch.setenv("INGESTD_CONTROL", f"127.0.0.1:{ports['8561']}")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)

    def follow(tutorial):
        variables = {}
        with contextlib.ExitStack() as running:
            running.callback(plt.close, "all")
            for language, written in steps(tutorial):
                text = re.sub(r"(?<=127\.0\.0\.1:)\d+", lambda port: ports[port[0]], written)
                if language == "yaml":
                    assert (ROOT / f"config/{tutorial}.yaml").read_text().partition("\n\n")[2] == written
                    Path(f"{tutorial}.yaml").write_text(f"{text}device: {DEVICE}\n")
                elif language == "python":
                    exec(text, variables)
                elif text.startswith("ingestd run "):
                    daemon = running.enter_context(Command(*shlex.split(text)[1:]))
                    daemon.wait_for("is ready")
                else:
                    done = subprocess.run(
                        ["sh", "-ec", text], capture_output=True, text=True, timeout=TIMEOUT_S
                    )
                    assert done.returncode == 0 and "warning" not in done.stderr, done.stderr
            daemon.send_signal(signal.SIGINT)
            assert "WARNING" not in daemon.finish()[1]
        assert Path(f"{tutorial}.png").exists()
        return variables

    return follow


def test_powder(follow):
    follow("powder")
    two_theta, intensity, _ = np.loadtxt("lab6.xye", unpack=True)
    np.testing.assert_allclose(np.diff(two_theta), 0.04, atol=1e-4)
    each = ingestd.open("data/lab6.nxs").result("iq")
    assert each["intensity"].shape == (COUNT, 1000)
    for ring in 2 * np.degrees(np.arcsin(np.array(RING_Q[:6]) * 0.1 / (4 * np.pi))):  # at 0.1 nm
        for axis, curves in ((two_theta, intensity), (each["radial"], each["intensity"])):
            near = np.abs(axis - ring) < 1
            np.testing.assert_allclose(axis[near][curves[..., near].argmax(axis=-1)], ring, atol=0.055)
    assert read_master("data/lab6_master.h5").frame == list(range(COUNT))


def test_serial_crystallography(follow):
    shown = follow("serial-crystallography")
    data = ingestd.open("data/run_1.nxs")
    check_spots(data, (1062, 1028))
    assert read_master("data/run_1_master.h5").frame == list(range(0, COUNT, 2))
    assert "/entry/ingestd/peaks" in Path("data/run_1.geom").read_text()
    assert shown["count"] == data.result("spots")["count"][0]
    under_circles = shown["frame"][np.rint(shown["y"]).astype(int), np.rint(shown["x"]).astype(int)]
    assert np.median(under_circles) > 10 * np.median(shown["frame"])


def test_4d_stem(follow, capsys):
    shown = follow("4d-stem")
    assert capsys.readouterr().out == "(64, 64, 96, 96)\n"
    bright, dark, phase = (axes.images[0].get_array() for axes in shown["panels"])
    frames = make_frames("stem", (96, 96), np.uint16, 4096)
    distance = np.hypot(*np.mgrid[-48:48, -48:48])
    for image, region in ((bright, distance < 16), (dark, (distance >= 20) & (distance < 46))):
        np.testing.assert_array_equal(image, frames[:, region].sum(axis=1).reshape(64, 64))
    np.testing.assert_array_equal(shown["scan"].data[2, 3], frames[2 * 64 + 3])
    lattice = np.cos(6 * np.pi * np.arange(64) / 64)
    assert np.corrcoef(phase.ravel(), np.add.outer(lattice, lattice).ravel())[0, 1] > 0.95
    assert (shown["x"].scale, shown["x"].units) == (pytest.approx(0.2), "nm")
    np.testing.assert_allclose(
        ingestd.open("data/lattice.nxs").summary("pattern")["mean"], frames.mean(axis=0)
    )
