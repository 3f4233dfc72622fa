"""`output.files` on a disk that is slow, full, read-only or gone, and under a daemon that is killed."""

import shutil
import subprocess
import sys
import time
from pathlib import Path

import h5py
import numpy as np
import pytest
import zmq

import ingestd
from tests.files.kept import (
    FRAMES,
    HIT,
    WITH_STOPPABLE_DISK,
    assert_kept,
    counts,
    master_of,
    read_master,
    stream_of,
)
from tests.harness import free_address, wait_until
from tests.live.test_slow_device import SLOW_KERNEL
from tests.peers import InBackground
from tests.service.web import free_http_address, get, get_status

FILES = {"files": {"folder": "kept"}}
STATS = {"stats": {}}
OWN_MOUNTS = ["unshare", "--map-root-user", "--mount"]


def test_a_slow_disk_holds_the_input_back_and_saved_waits_for_fsync(start_daemon, tmp_path):
    address = free_http_address()
    daemon = start_daemon(
        command=WITH_STOPPABLE_DISK,
        input={"when_full": "drop"},
        ring={"slot_size": "64 KiB", "slots": 8},
        analyses=STATS,
        output=FILES,
        http=address,
    )
    stops = {name: Path(f"{daemon.config_file}.stop-{name}") for name in ("pwritev", "fsync")}
    daemon.saved(daemon.run(stream_of(1, encoding="none").messages()))
    for stop in stops.values():
        stop.touch()
    daemon.send(stream_of(2, 400, encoding="none").messages())
    status = wait_until(lambda: (now := get_status(address))["limit"] == "files" and now, "the limit")
    assert status["ring"]["holding_back"] and status["healthy"]
    assert status["counters"]["received"] < 400 and not status["counters"]["dropped"]

    stops["pwritev"].unlink()
    outcome = daemon.next_outcome()
    wait_until(Path(f"{daemon.config_file}.stopped-fsync").exists, "the call of fsync")
    assert daemon.status()["files"]["last_saved"]["series"] == 1
    stops["fsync"].unlink()
    assert_kept(master_of(daemon.saved(outcome)), FRAMES, range(400))


@pytest.mark.parametrize("frames", ["all", "hit.sum"])
def test_frames_that_a_slow_device_drops_are_written(start_daemon, tmp_path, frames):
    (tmp_path / "slow.cl").write_text(SLOW_KERNEL)
    slow = {"type": "kernel", "file": "slow.cl", "outputs": {"state": {}}, "work_items": 1}
    daemon = start_daemon(
        input={"when_full": "drop"},
        ring={"slot_size": "64 KiB", "slots": 4},
        analyses={"slow": slow, "hit": HIT},
        output={"files": {"folder": "kept", "frames": frames}},
    )
    pixels = FRAMES.copy()
    pixels[:, 0, 0] *= 100
    outcome = daemon.run(stream_of(1, 2000, frames=pixels, encoding="none").messages())
    saved, analysed = daemon.saved(outcome), outcome.result("hit")
    assert outcome.ledger["dropped"] > 0
    kept = read_master(master_of(saved)).frame
    assert set(range(2000)) - set(kept) <= set(analysed["frame"][analysed["sum"][:, 0] == 0])
    assert counts(saved) == (len(kept), 2000 - len(kept), 0)
    assert_kept(master_of(saved), pixels, kept if frames != "all" else range(2000))


def assert_fails_and_recovers(daemon, address, writer, spoil, mend, cause):
    """A series under way when the disk fails, one that begins after that, and one after the repair."""
    stream, sent = stream_of(1, 2000, encoding="none"), 0
    messages = list(stream.messages())
    daemon.send(messages[:11])
    daemon.status(lambda status: status["files"]["written"] == 10)
    spoil()
    with InBackground(daemon.send, messages[11:-1]):
        files = daemon.status(lambda status: status["files"]["error"] and status["files"]["unwritten"])[
            "files"
        ]
    assert cause in files["error"] and cause in daemon.log
    wait_until(lambda: get(address, "/healthz").status == 503, "the failing health")
    first = daemon.run(messages[-1:])
    assert any(cause in warning for warning in first.ledger["warnings"])
    for outcome in (first, daemon.run(stream_of(2, 2000, encoding="none").messages())):
        saved = daemon.saved(outcome)
        assert outcome.ledger["processed"] == 2000 == saved["written"] + saved["unwritten"]
        assert saved["unwritten"] and cause in saved["error"] and not saved["complete"]
        sent += 2002
        yield saved
    assert b"ingestd_files_failing 1" in get(address, "/metrics").body
    mend()
    saved = daemon.saved(daemon.run(stream_of(3).messages()))
    assert (counts(saved), saved["error"], saved["complete"]) == ((7, 0, 0), None, True)
    wait_until(lambda: get(address, "/healthz").status == 200, "the health")
    assert len([writer.recv_multipart() for _ in range(sent + 9)]) == 4013


def start_forwarding(start_daemon, **options):
    address, forward = free_http_address(), free_address()
    daemon = start_daemon(analyses=STATS, output=FILES | {"forward": forward}, http=address, **options)
    return daemon, address, daemon.connect(zmq.PULL, forward, rcvhwm=0)


def test_a_folder_that_vanishes(start_daemon, tmp_path):
    folder = tmp_path / "kept"

    def remove():
        folder.rename(tmp_path / "gone")
        shutil.rmtree(tmp_path / "gone")

    failed = assert_fails_and_recovers(*start_forwarding(start_daemon), remove, folder.mkdir, "No such file")
    assert [(saved["written"], saved["files"]) for saved in failed] == [(0, []), (0, [])]


def test_a_quota_that_also_fails_the_closing_of_files(start_daemon):
    started = start_forwarding(start_daemon, command=WITH_STOPPABLE_DISK)
    quota = Path(f"{started[0].config_file}.quota")
    assert len(list(assert_fails_and_recovers(*started, quota.touch, quota.unlink, "quota exceeded"))) == 2


@pytest.fixture
def small_disk(start_daemon, tmp_path):
    """A daemon with a folder of 2 MiB that only it sees, and a way to mount that again with other options."""
    if subprocess.run([*OWN_MOUNTS, "true"], capture_output=True).returncode:
        pytest.skip("this user may not make a mount namespace")
    (folder := tmp_path / "kept").mkdir()
    mount = ["sh", "-c", 'mount -t tmpfs -o size=2m none "$0" && exec "$@"', folder]
    started = start_forwarding(start_daemon, command=[*OWN_MOUNTS, *mount, sys.executable, "-m", "ingestd"])
    enter = ["nsenter", "--user", "--mount", "--preserve-credentials", f"--target={started[0].process.pid}"]
    return started, lambda options: subprocess.run(
        [*enter, "mount", "-o", f"remount,{options}", folder], check=True
    )


def test_a_full_disk(small_disk):
    started, remount = small_disk
    failed = assert_fails_and_recovers(*started, lambda: None, lambda: remount("size=64m"), "No space left")
    for saved in failed:
        if saved["written"]:
            kept = read_master(f"/proc/{started[0].process.pid}/root{master_of(saved)}")
            assert sum(kept.present) == saved["written"] and not kept.complete


def test_a_read_only_folder_is_noticed_between_series(small_disk):
    (daemon, address, _), remount = small_disk
    remount("ro")
    wait_until(lambda: b"read-only" in get(address, "/healthz").body, "the failing health")
    saved = daemon.saved(daemon.run(stream_of(1).messages()))
    assert counts(saved) == (0, 0, 7) and "Read-only" in saved["error"]
    remount("rw")
    assert counts(daemon.saved(daemon.run(stream_of(2).messages()))) == (7, 0, 0)
    assert get(address, "/healthz").status == 200


def test_a_killed_daemon_leaves_all_but_the_last_second(start_daemon, tmp_path):
    daemon = start_daemon(analyses=STATS, output={"files": {"folder": "kept", "frames_per_file": 50}})
    stream, path, sent_at = stream_of(1, 10**6), tmp_path / "kept/series_000001_master.h5", []
    daemon.send([stream.start()])
    while not (len(sent_at) > 500 and path.with_name("series_000001.nxs").exists()):
        daemon.send([stream.image(len(sent_at))])
        sent_at.append(time.monotonic())
        daemon.reader.poll(0) and daemon.reader.recv_multipart()
        time.sleep(0.004)  # the detector's frame time
    daemon.process.kill()
    killed_at = time.monotonic()
    daemon.process.wait()

    count = len(read_master(path).frame)
    assert count >= np.searchsorted(sent_at, killed_at - 1)
    assert not assert_kept(path, FRAMES, range(count)).complete
    for data in sorted(tmp_path.glob("kept/*_data_*.h5")):
        with h5py.File(data) as file:
            frames = file["entry/data/data"]
            assert frames.attrs["complete"] <= (len(frames[...]) == 50)
    assert ingestd.open(path.with_name("series_000001.nxs")).warnings
