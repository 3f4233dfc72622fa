import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from ingestd.calibration.poni import load_geometry, quiet_pyfai
from ingestd.cli.demo.checks import BINS, UNIT, Checker, WrongResultError
from ingestd.cli.demo.view import plot
from ingestd.results.messages import End, Result
from ingestd.simulator.frames import make_frames, poni_text
from ingestd.simulator.geometry import module_gaps
from tests.commands import Command
from tests.files.kept import read_master
from tests.harness import DEVICE, wait_until
from tests.service.web import get, get_status


@pytest.fixture
def environment(tmp_path):
    """The demo's folder lies in `tmp_path`, and every process that it starts inherits this mark."""
    return os.environ | {"TMPDIR": str(tmp_path)}


def processes_of(tmp_path):
    """Command lines by process id."""
    found = {}
    for process in Path("/proc").glob("[0-9]*"):
        try:
            if f"TMPDIR={tmp_path}".encode() in (process / "environ").read_bytes().split(b"\0"):
                found[int(process.name)] = (process / "cmdline").read_text().split("\0")
        except OSError:
            continue
    return found


def assert_nothing_is_left(tmp_path):
    assert processes_of(tmp_path) == {}
    assert list(tmp_path.glob("ingestd-demo-*")) == []


def wait_for_frames(demo):
    assert any("frames/s" in line for line in demo.stdout), demo.stderr.read()


def test_ends_by_itself_with_a_verdict(tmp_path, environment):
    with Command(
        "demo", "--device", DEVICE, "--seconds", 1, "--output", tmp_path / "mine", env=environment
    ) as demo:
        output, _ = demo.finish()
    assert f"{tmp_path}/mine/: powder.nxs, powder_master.h5, powder_data_000001.h5" in output
    assert read_master(tmp_path / "mine/powder_master.h5").present == [True] * 40
    assert re.search(r"Results are correct for all [1-9][\d,]+ frames", output)
    assert re.search(r"Average: [1-9][\d,]* frames/s, [\d.]+ GB/s", output)
    assert "I(q) of the last frame" in output
    assert "\x1b" not in output
    assert_nothing_is_left(tmp_path)


def test_a_wrong_result_fails_it(tmp_path, environment):
    expect_other_frames = (
        "import functools, ingestd.cli.demo.session as session, ingestd.cli.main as cli;"
        "session.make_frames = functools.partial(session.make_frames, seed=1); cli.main()"
    )
    command = [sys.executable, "-c", expect_other_frames, "demo", "--device", DEVICE]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 1
    assert "ingestd: wrong result: sum of frame" in done.stderr
    assert "correct" not in done.stdout
    assert_nothing_is_left(tmp_path)


def test_ctrl_c_leaves_nothing(tmp_path, environment):
    with Command("demo", "--device", DEVICE, "--seconds", 600, env=environment, process_group=0) as demo:
        wait_for_frames(demo)
        assert len(processes_of(tmp_path)) == 3
        os.killpg(demo.pid, signal.SIGINT)
        output, errors = demo.finish()
    assert "no verdict" in errors
    assert "correct" not in output
    assert_nothing_is_left(tmp_path)


def test_keep_running_serves_the_dashboard_beyond_its_time(tmp_path, environment):
    with Command("demo", "--device", DEVICE, "--seconds", 0, "--keep-running", env=environment) as demo:
        announced = next(line for line in demo.stdout if line.startswith("Dashboard"))
        address = re.search(r"http://([\d.:]+)/", announced)[1]
        assert b'id="verdict"' in get(address, "/").body
        wait_until(lambda: get_status(address)["counters"]["series"] > 2, "a third series")
        assert demo.poll() is None
        demo.send_signal(signal.SIGINT)
        _, errors = demo.finish()
    assert "no verdict" not in errors
    assert_nothing_is_left(tmp_path)


def daemon_of(tmp_path):
    return next((pid for pid, words in processes_of(tmp_path).items() if "run" in words), None)


def test_the_daemon_does_not_outlive_a_killed_demo(tmp_path, environment):
    with Command("demo", "--device", DEVICE, env=environment) as demo:
        wait_until(lambda: daemon_of(tmp_path), "the daemon")
        demo.kill()
    wait_until(lambda: not processes_of(tmp_path), "the children to end", timeout=10)


def test_a_dead_daemon_is_reported(tmp_path, environment):
    with Command("demo", "--device", DEVICE, env=environment) as demo:
        os.kill(wait_until(lambda: daemon_of(tmp_path), "the daemon"), signal.SIGKILL)
        _, errors = demo.finish(1)
    assert "the daemon was killed by signal 9" in errors
    assert_nothing_is_left(tmp_path)


def test_an_unknown_device_is_refused():
    with Command("demo", "--device", "abacus") as demo:
        _, errors = demo.finish(1)
    assert "no working OpenCL device matches" in errors


def test_the_checker_notices_small_errors_and_lost_results(tmp_path):
    shape, poni = (64, 64), tmp_path / "geometry.poni"
    poni.write_text(poni_text(shape))
    frames, mask = make_frames("powder", shape, np.uint16, 1), module_gaps(shape)
    checker = Checker(frames, mask, poni)
    with quiet_pyfai():
        q, curve = load_geometry(poni).integrate1d(frames[0], BINS, mask=mask, unit=UNIT)

    def check(factor, q=q):
        intensity = np.where(np.arange(BINS) == 500, curve * factor, curve)
        arrays = {"frame": np.array([7]), "radial": q, "intensity": intensity[None]}
        checker.check_result(Result("result/iq/", {"series_uid": "a"}, arrays))

    check(1)
    for factor in (1.00003, np.nan):
        with pytest.raises(WrongResultError, match=r"frame 7 .* bin 500"):
            check(factor)
    with pytest.raises(WrongResultError, match="q axis"):
        check(1, q * 1.001)
    ledger = {"series_uid": "a", "complete": True, "dropped": 0, "corrupt": 0, "missing_count": 0}
    with pytest.raises(WrongResultError, match="totals has results for 0"):
        checker.check_end(End("end", ledger | {"processed": 4}), 4)
    with pytest.raises(WrongResultError, match="incomplete: 3 processed"):
        checker.check_end(End("end", ledger | {"processed": 3, "complete": False}), 4)


def test_the_plot_keeps_a_ring_of_one_bin_at_its_q():
    q = np.linspace(0, 25, 1000)
    intensity = np.where(np.arange(1000) == np.searchsorted(q, 20), 10.0, 2.5)
    intensity[:3] = np.nan
    top, *_, bottom, axis = plot(q, intensity, 56, 4, " #")
    assert top.count("#") == 1
    assert top.index("#") == axis.index("20")
    assert bottom.count("#") == 50
