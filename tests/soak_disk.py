"""The soak's last part: series with disk faults, under a daemon that is killed and started again."""

import hashlib
import itertools
import random
import resource
import time
from collections import Counter

import h5py
import numpy as np

import ingestd
from tests.files.kept import FRAMES, HIT, HITS, assert_kept, counts, master_of, read_master, stream_of
from tests.harness import Daemon
from tests.peers import InBackground

DISK_FAULTS = ["none", "limit", "gone"]


def wanted_rows(frames, count):
    return [frame for frame in range(count) if frames == "all" or frame % len(FRAMES) in HITS]


def check_whole_or_accounted_for(daemon, chance, number, frames, fault):
    count, folder = chance.randint(2000, 4000), daemon.folder / "kept"
    messages = list(stream_of(number, count, encoding="none").messages())
    middle, unlimited = chance.randrange(count // 2), resource.RLIM_INFINITY
    daemon.send(messages[:middle])
    if fault == "limit":  # as a quota would, it ends a write in the middle of a frame
        resource.prlimit(
            daemon.process.pid, resource.RLIMIT_FSIZE, (chance.randint(200_000, 700_000), unlimited)
        )
    elif fault == "gone":
        folder.rename(daemon.folder / "away")
    with InBackground(daemon.send, messages[middle:]):
        outcome = daemon.next_outcome()
    saved, wanted = daemon.saved(outcome), wanted_rows(frames, count)
    resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (unlimited, unlimited))
    if fault == "gone":
        (daemon.folder / "away").rename(folder)

    assert outcome.ledger["complete"] and sum(counts(saved)) == count
    assert (saved["written"] + saved["unwritten"], bool(saved["error"])) == (len(wanted), fault != "none"), (
        saved
    )
    if fault == "none":
        assert assert_kept(master_of(saved), FRAMES, wanted).complete
    elif saved["written"]:
        kept = check_incomplete(master_of(saved))
        assert sum(kept.present) == saved["written"]


def check_incomplete(path):
    kept = read_master(path)
    assert not kept.complete
    return assert_kept(
        path, FRAMES, kept.frame, set(itertools.compress(kept.frame, np.logical_not(kept.present)))
    )


def check_killed(path):
    """A data file may have got a frame after the master was last updated. It must then be the right one."""
    kept = read_master(path)
    assert not kept.complete
    assert (kept.data.dtype, kept.data.shape) == (FRAMES.dtype, (len(kept.frame), *FRAMES.shape[1:]))
    is_right = (kept.data == FRAMES[np.array(kept.frame, int) % len(FRAMES)]).all(axis=(1, 2))
    is_fill = (kept.data == np.iinfo(FRAMES.dtype).max).all(axis=(1, 2))
    assert (is_right | (is_fill & np.logical_not(kept.present))).all()
    return kept


def check_kill(daemon, chance, number, frames):
    stream, sent_at, ends_at = stream_of(number, 10**6), [], time.monotonic() + chance.uniform(0.1, 3)
    daemon.send([stream.start()])
    while time.monotonic() < ends_at:
        daemon.send(map(stream.image, range(len(sent_at), len(sent_at) + 10)))
        sent_at += [time.monotonic()] * 10
        time.sleep(0.01)  # the detector's frame time
    daemon.process.kill()
    due = wanted_rows(frames, int(np.searchsorted(sent_at, time.monotonic() - 1)))
    daemon.process.wait()

    stem = daemon.folder / f"kept/series_{number:06}"
    if due or stem.with_name(f"{stem.name}_master.h5").exists():
        kept = check_killed(f"{stem}_master.h5")
        assert set(due) <= set(itertools.compress(kept.frame, kept.present))
    for path in stem.parent.glob(f"{stem.name}_data_*.h5"):
        with h5py.File(path) as file:
            assert file["entry/data/data"][...].shape[1:] == FRAMES.shape[1:]
    if stem.with_suffix(".nxs").exists():
        assert ingestd.open(stem.with_suffix(".nxs")).warnings


def soak_disk(folder, rounds, seed, report=print):
    chance, numbers, faults, digests = random.Random(seed), itertools.count(10_000), Counter(), {}
    for frames in itertools.islice(itertools.cycle(["all", "hit.sum"]), rounds):
        files = {"folder": "kept", "frames": frames, "frames_per_file": 500}
        sections = {"input": {"connections": chance.choice([1, 3])}, "analyses": {"hit": HIT}}
        with Daemon(folder, output={"files": files}, **sections) as daemon:
            for fault in [*chance.sample(DISK_FAULTS, len(DISK_FAULTS)), "none"]:
                check_whole_or_accounted_for(daemon, chance, next(numbers), frames, fault)
                faults[fault] += 1
            check_kill(daemon, chance, next(numbers), frames)
            faults["killed"] += 1
        for path in folder.glob("kept/series_*"):
            digest = hashlib.sha256(path.read_bytes()).digest()
            assert digests.setdefault(path, digest) == digest, f"{path} has been changed"
    report(f"every frame was on disk or accounted for; faults: {dict(faults)}")
    return faults
