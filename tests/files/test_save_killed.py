"""A writer that gets SIGKILL leaves a file that opens, whatever it was doing."""

import itertools
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest

from ingestd.files.nexus.saver import Saver
from tests.commands import Command
from tests.results.recording import recording

CHANGES_TO_FILES = ("pwrite", "ftruncate", "link", "rename", "replace", "unlink")
WRITES_A_STEP = 11  # HDF5 makes hundreds, and each death takes a process


def send_frames(daemon, frames):
    daemon.result("image", frames, {"image": np.multiply.outer(frames, np.ones((200, 100)))})


def read_whole(name, item):
    dict(item.attrs)
    if isinstance(item, h5py.Dataset):
        item[()]


def rows_in(folder):
    """Read all of the file as any program would, and give how many sound rows it has."""
    paths = list(folder.glob("*.nxs"))
    if not paths:
        return -1
    with h5py.File(paths[0]) as file:
        file.visititems(read_whole)
        assert file["entry/saving/complete"][()] == ("ledger" in file["entry"])
        if "data" not in file["entry"]:
            return 0
        frames, images = file["entry/data/frame"][()], file["entry/data/image"][()]
    np.testing.assert_array_equal(images, np.multiply.outer(frames, np.ones((200, 100))))
    return len(frames)


def save_and_die(folder, messages, fatal_step, hard_links):
    """Die at the n-th change to any file, and if that is a write, half way through it."""
    steps, writes = itertools.count(), itertools.count()

    def mortal(name, call):
        def step(*arguments, **options):
            is_step = name != "pwrite" or next(writes) % WRITES_A_STEP == 0
            if is_step and next(steps) == fatal_step:
                if name == "pwrite":
                    call(arguments[0], arguments[1][: len(arguments[1]) // 2], arguments[2])
                os.kill(os.getpid(), signal.SIGKILL)
            if name == "link" and not hard_links:
                raise PermissionError
            return call(*arguments, **options)

        return step

    for name in CHANGES_TO_FILES:
        setattr(os, name, mortal(name, getattr(os, name)))
    with Saver(folder, lambda _: None, period_s=0) as saver:
        for message in messages:
            saver.add(message)
            saver._publish_at = 0
            saver.publish_if_due()


def die_at_every_step(folder, hard_links):
    """Runs in a process of its own, with no threads, so that it may fork."""
    daemon, messages = recording()
    daemon.start()
    send_frames(daemon, [2, 3])
    send_frames(daemon, [0, 1])
    daemon.end(4)
    with Saver(folder / "imports", lambda _: None) as saver:
        saver.add(messages[0])
    rows = []
    for step in itertools.count():
        if not (child := os.fork()):
            save_and_die(folder / str(step), messages, step, hard_links)
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        rows.append(rows_in(folder / str(step)))
        if status != -signal.SIGKILL:
            print(
                json.dumps(
                    {"status": status, "rows": rows, "left": len(list((folder / str(step)).iterdir()))}
                )
            )
            return


@pytest.mark.parametrize("hard_links", [True, False])
def test_killed_at_every_step(tmp_path, hard_links):
    command = [sys.executable, "-m", __name__, tmp_path, str(hard_links)]
    output = subprocess.run(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, check=True).stdout
    outcome = json.loads(output)
    assert (outcome["status"], outcome["left"]) == (0, 1)
    assert outcome["rows"] == sorted(outcome["rows"]), "what was once visible stays"
    assert set(outcome["rows"]) == {-1, 0, 2, 4}


def test_the_command_killed_in_mid_series(pusher, tmp_path):
    pusher.socket.sndhwm = 4
    with Command("save", pusher.endpoint, tmp_path, "--socket=pull") as save:
        pusher.start()
        for frame in itertools.count():
            pusher.result("stats", [frame], {"sum": [frame]})
            if any(path.stat().st_size > 50_000 for path in tmp_path.glob("*.nxs")):
                break
        save.kill()
        assert save.wait() == -signal.SIGKILL
    with h5py.File(tmp_path / "series_000001.nxs") as file:
        sums = file["entry/data/sum"][()]
        assert not file["entry/saving/complete"][()]
    assert len(sums) > 0
    np.testing.assert_array_equal(sums, np.arange(len(sums)))


if __name__ == "__main__":
    die_at_every_step(Path(sys.argv[1]), sys.argv[2] == "True")
