"""`type: python` in a daemon. A frame's first pixel tells the function how to misbehave."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import zmq

import ingestd
from ingestd.errors import UserError
from ingestd.simulator.streams import make_stream
from tests.harness import TIMEOUT_S, Daemon, free_address, wait_until
from tests.service.web import free_http_address

FUNCTION = """
import ctypes, os, sys, time
from pathlib import Path
import numpy as np
from sibling import FACTOR

def wait_at_gate():
    (Path(__file__).parent / "waiting").touch()
    while not (Path(__file__).parent / "gate").exists():
        time.sleep(0.01)

ACTS = {
    1: lambda: 1 / 0,
    2: lambda: sys.exit(3),
    3: lambda: os._exit(4),
    4: lambda: ctypes.string_at(0),
    5: lambda: np.ones(2**31),
    6: lambda: print("chatter\\n" * 20_000),
    7: wait_at_gate,
}

def analyse(batch):
    for act in set(batch.pixels[:, 0, 0].tolist()) & set(ACTS):
        ACTS[act]()
    mean, count = batch.pixels.mean(axis=(1, 2)) * FACTOR, len(batch.frame)
    mean = mean.astype("f4") if 8 in batch.pixels[:, 0, 0] else mean
    return {"mean": mean, "pid": np.full(count, os.getpid()), "seen": batch.fields["x"]}
"""
CHATTER, WAIT, OTHER_TYPE = 6, 7, 8
FRAMES = np.random.default_rng(0).integers(100, 999, (6, 8, 16), np.uint16)
MINE = {"type": "python", "function": "mine.py:analyse", "timeout": 60}
# A small queue, and a process group of the daemon's own.
MAIN = """
import signal; signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])  # before NumPy starts threads
import os, resource, ingestd.__main__ as m, ingestd.analyses.python.runner as r
os.setsid(); r.QUEUE_BYTES = 1 << 20; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); m.main()
"""


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    folder, motors, control = tmp_path_factory.mktemp("python"), free_address(), free_http_address()
    (folder / "mine.py").write_text(FUNCTION)
    (folder / "sibling.py").write_text("FACTOR = 0.1")
    with Daemon(
        folder,
        command=[sys.executable, "-c", MAIN],
        analyses={"stats": {}, "mine": MINE},
        input={"streams": {"motors": {"endpoint": motors, "fields": ["x"], "wait": 30}}},
        output={"files": {"folder": "kept", "frames": "none"}},
        control=control,
        reload="watch",
    ) as running:
        running.control, running.motors = ingestd.Control(control), running.socket(zmq.PUSH)
        running.motors.bind(motors)
        running.numbers = iter(range(1, 1000))
        yield running


def send(daemon, act=None, frames=FRAMES, at=-1):
    frames, number = frames.copy(), next(daemon.numbers)
    if act:
        frames[at, 0, 0] = act
    numbers = list(range(len(frames)))
    daemon.motors.send_json({"series": number, "frame": numbers, "x": [n / 2 for n in numbers]})
    daemon.send(make_stream("dectris-v2", frames, series=number).messages())


def run(daemon, *arguments):
    send(daemon, *arguments)
    return daemon.next_outcome()


def pid_of(outcome):
    assert outcome.ledger["complete"], outcome.ledger
    return int(outcome.result("mine")["pid"][-1])


def is_gone(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] == "Z"
    except OSError:
        return True


def reload(daemon, **sections):
    if sections:
        daemon.config_file.write_text(json.dumps(daemon.config | sections))
    before = daemon.status()["last_reload"]
    daemon.process.send_signal(signal.SIGHUP)
    return daemon.status(lambda status: status["last_reload"] != before)["last_reload"]


def hold_at_gate(daemon, frames=FRAMES):
    for name in ("gate", "waiting"):
        (daemon.folder / name).unlink(missing_ok=True)
    send(daemon, WAIT, frames, at=0)
    wait_until((daemon.folder / "waiting").exists, "the function to be called")


def test_results_are_joined_saved_and_the_same_as_from_stored_frames(daemon):
    outcome = run(daemon)
    assert outcome.counts("complete", "warnings") == (True, [])
    live, saved = outcome.result("mine"), ingestd.open(daemon.saved(outcome)["files"][0])
    assert list(live) == ["frame", "time", "x", "mean", "pid", "seen"], "and no pixels"
    np.testing.assert_array_equal(live["mean"], FRAMES.mean(axis=(1, 2)) * 0.1)
    np.testing.assert_array_equal(live["seen"], np.arange(6) / 2)
    stored = ingestd.process(FRAMES, daemon.config_file, fields={"x": np.arange(6) / 2})
    for data in (saved, stored):
        assert not data.warnings
        for name in ("frame", "mean", "seen"):
            assert data.result("mine")[name].tobytes() == live[name].tobytes()


@pytest.mark.parametrize(
    ("act", "cause", "survives"),
    [
        (1, "ZeroDivisionError: division by zero (at mine.py:13 in <lambda> `1: lambda: 1 / 0,`, from", True),
        (2, "SystemExit: 3", True),
        (3, "its process exited with status 4", False),
        (4, "in string_at, from mine.py:16 in <lambda>, from mine.py:24 in analyse)", False),
        (5, "use less, or raise `memory`", True),
    ],
)
def test_a_failure_costs_only_its_own_results(daemon, act, cause, survives):
    before, outcome = pid_of(run(daemon)), run(daemon, act)
    assert outcome.counts("complete", "failed_analyses", "processed") == (False, ["mine"], 6)
    [warning] = outcome.ledger["warnings"]
    assert cause in warning and warning in daemon.log
    assert len(outcome.result("stats")["sum"]) == 6
    assert (pid_of(run(daemon)) == before) == survives


def test_rows_of_another_type_are_refused(daemon):
    frames, number = FRAMES.copy(), next(daemon.numbers)
    frames[3:, 0, 0] = OTHER_TYPE
    daemon.motors.send_json({"series": number, "frame": list(range(6)), "x": [0] * 6})
    messages = list(make_stream("dectris-v2", frames, series=number).messages())
    processed = daemon.status()["counters"]["processed"]
    daemon.send(messages[:4])
    daemon.wait_for_counter("processed", processed + 3)
    outcome = daemon.run(messages[4:])
    assert outcome.result("mine")["frame"].tolist() == [0, 1, 2]
    assert "were mean f8, pid i8, seen f8 and then mean f4" in outcome.ledger["warnings"][0]


def test_printing_does_not_flood_the_log(daemon):
    pid_of(run(daemon, CHATTER))
    assert 0 < daemon.log.count("analyses.mine printed: chatter") <= 20


def test_a_stuck_function_skips_frames_and_delays_nothing_else(daemon):
    hold_at_gate(daemon)
    large = np.full((40, 256, 256), 100, np.uint16)
    send(daemon, frames=large[:20])
    send(daemon, frames=large)
    overtaking = daemon.next_outcome()
    assert len(overtaking.result("stats")["sum"]) == 40 and "mine" not in overtaking.results
    assert overtaking.counts("complete", "failed_analyses") == (False, ["mine"])
    assert "analyses.mine skipped 40 frames." in overtaking.ledger["warnings"]
    (daemon.folder / "gate").touch()
    pid_of(daemon.next_outcome())
    partly = daemon.next_outcome()
    skipped = 20 - len(partly.result("mine")["frame"])
    assert partly.ledger["warnings"][1:] == [f"analyses.mine skipped {skipped} frames."] * bool(skipped)


def test_a_request_cannot_name_code(daemon):
    before = pid_of(run(daemon))
    for analyses in (
        {"other": MINE},
        {"python": {"function": "mine.py:analyse"}},
        {"stats": MINE | {"type": " Python"}},
        {"mine": {"function": "mine.py:wait_at_gate"}},
    ):
        with pytest.raises(UserError, match="put it in the configuration"):
            daemon.control.prepare(settings={"analyses": analyses})
    daemon.control.prepare(settings={"analyses": {"stats": None}})
    assert pid_of(outcome := run(daemon)) == before and "stats" not in outcome.results


def test_reloads(daemon):
    first, file = pid_of(run(daemon)), daemon.folder / "mine.py"
    assert reload(daemon, analyses={"mine": MINE | {"every": 2}})["outcome"] == "applied"
    assert pid_of(outcome := run(daemon)) == first and len(outcome.result("mine")["frame"]) == 3

    for mistake, cause in {"def (": "SyntaxError", r"raise OSError('caf\udce9')": r"caf\udce9"}.items():
        file.write_text(FUNCTION + mistake)
        refused = reload(daemon)
        assert refused["outcome"] == "refused" and cause in refused["error"]
    # The process that replaces a crashed one runs the text in force, and not the file.
    assert run(daemon, 3, FRAMES[:5]).ledger["failed_analyses"] == ["mine"]
    second = pid_of(run(daemon))

    file.write_text(FUNCTION.replace("* FACTOR", "* 2"))
    daemon.status(lambda status: status["last_reload"]["outcome"] == "applied")
    np.testing.assert_array_equal(run(daemon).result("mine")["mean"], FRAMES[::2].mean(axis=(1, 2)) * 2)
    wait_until(lambda: is_gone(second), "the replaced process to end")


def test_an_end_waits_only_so_long(daemon):
    slow = "import time\ndef analyse(b):\n    time.sleep(0.05 * len(b.frame))\n    return {'a': b.frame}"
    (daemon.folder / "slow.py").write_text(slow)
    reload(daemon, analyses={"mine": MINE | {"function": "slow.py:analyse", "timeout": 1}})
    outcome = run(daemon, None, np.tile(FRAMES, (10, 1, 1)))
    lacking = 60 - len(outcome.result("mine")["a"])
    assert f"could not wait longer for {lacking} of its rows" in outcome.ledger["warnings"][0]


def test_a_killed_script_without_a_main_guard_leaves_no_process(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import os\nopen('new', 'w').write(str(os.getpid()))\nos.rename('new', 'pid')\nwhile True: pass"
    )
    (tmp_path / "script.py").write_text(
        "import ingestd\ningestd.process([[1]], {'analyses': {'python': {'function': 'mine.py:f'}}})"
    )
    with subprocess.Popen([sys.executable, "script.py"], cwd=tmp_path) as script:
        try:
            wait_until((tmp_path / "pid").exists, "the file to be imported")
        finally:
            script.kill()
    wait_until(lambda: is_gone(int((tmp_path / "pid").read_text())), "the process to end")


def test_ctrl_c_lets_it_drain(daemon):
    """It ends the shared daemon, so it comes last."""
    reload(daemon, analyses={"mine": MINE})
    child = pid_of(run(daemon))
    hold_at_gate(daemon)
    os.killpg(daemon.process.pid, signal.SIGINT)
    os.kill(child, signal.SIGTERM)
    daemon.status(lambda status: status["state"] == "stopping")
    (daemon.folder / "gate").touch()
    assert pid_of(daemon.next_outcome()) == child
    assert daemon.process.wait(TIMEOUT_S) == 0
    wait_until(lambda: is_gone(child), "the process to end")
