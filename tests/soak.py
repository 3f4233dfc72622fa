"""A seeded soak: `python -m tests.soak [FRAMES [SERIES [SEED [STEPS]]]]`.

One daemon takes many series with faults mixed in. The sender knows what each ledger must say, what each
frame must sum to, and which bytes the writer must get. A second takes the same and writes files, which are
read back. A third takes a step scan of STEPS one-frame series over four connections. Last come the disk
faults and kills of `soak_disk`.
"""

import hashlib
import itertools
import random
import re
import socket
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import zmq

from ingestd.files.capture import CaptureReader
from ingestd.receive import zmtp
from ingestd.simulator.streams import make_stream
from tests.files.kept import assert_kept, counts, master_of
from tests.harness import TIMEOUT_S, Daemon, free_address, random_frames, valid_pixels
from tests.peers import InBackground, raw_peer, receive_exactly, wire
from tests.soak_disk import soak_disk
from tests.step_scan import StepScan

STAGES = 10
KINDS = [
    ("dectris-v2", "bslz4", "uint16", (24, 30)),
    ("dectris-v1", "bslz4", "uint32", (17, 19)),
    ("dectris-v2", "lz4", "uint8", (24, 30)),
    ("dectris-v1", "none", "int16", (17, 19)),
    ("dectris-v1", "lz4", "uint16", (17, 19)),
]
FAULTS = ["abort", "gaps", "duplicates", "corrupt", "garbage", "oversized", "killed", "late"]
# Of these, a series has one at most.
EDGE_FAULTS = ["no start", "no end", "stale", "same number"]


def ranges(numbers):
    runs = itertools.groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])
    return [[run[0][1], run[-1][1]] for run in (list(group) for _, group in runs)]


@dataclass
class Plan:
    """One series, and what the daemon must make of it."""

    faults: set
    number: int
    stream: object
    frames: np.ndarray
    sums: np.ndarray
    sent: list
    corrupt: set = field(default_factory=set)

    def ledger(self):
        distinct, started = set(self.sent), "no start" not in self.faults
        span = range(self.stream.count) if started else range(min(distinct), max(distinct) + 1)
        missing, ended = set(span) - distinct, "no end" not in self.faults
        return {
            "series": self.number,
            "expected": self.stream.count if started else None,
            "received": len(self.sent),
            "processed": len(distinct - self.corrupt),
            "dropped": 0,
            "corrupt": len(self.corrupt),
            "duplicate": len(self.sent) - len(distinct),
            "missing": ranges(missing),
            "missing_count": len(missing),
            "failed": ranges(self.corrupt),
            "started": started,
            "complete": started and ended and not missing and not self.corrupt,
            "reason": "end" if ended else "superseded",
        }


def plan_series(chance, index, count, previous, is_last):
    faults = {fault for fault in FAULTS if chance.random() < 0.15}
    follows_plain = previous is not None and not previous.faults & {*EDGE_FAULTS, "late"}
    if follows_plain and not is_last and chance.random() < 0.4:
        faults.add(chance.choice(EDGE_FAULTS))
    if faults & {"abort", "gaps", "killed", *EDGE_FAULTS}:
        faults.discard("late")
    format, encoding, dtype, shape = KINDS[index % len(KINDS)]
    number = index
    if "same number" in faults and previous.stream.name == "dectris-v1":
        number, (format, encoding, dtype, shape) = previous.number, KINDS[1]
    frames = random_frames(shape, dtype, 11, seed=index)
    mask = np.random.default_rng(index).random(shape) < 0.2
    stream = make_stream(format, frames, encoding, count=count, series=number, mask=mask)
    valid = valid_pixels(frames) & (True if "no start" in faults else ~mask)
    sent = list(range(chance.randint(count // 2, count - 1) if "abort" in faults else count))
    if "gaps" in faults:
        lost = set(chance.sample(sent, min(len(sent) // 4, 200)))
        sent = [frame for frame in sent if frame not in lost]
    plan = Plan(faults, number, stream, frames, frames.sum(axis=(1, 2), dtype=np.int64, where=valid), sent)
    if "corrupt" in faults:
        plan.corrupt = set(chance.sample(sent, 3))
    for _ in range(5 if "duplicates" in faults else 0):
        position = chance.randrange(1, len(sent) - 1)
        sent.insert(position, chance.choice(sent[:position]))
    return plan


class Detector:
    """Writes ZMTP itself, so that it can die in the middle of a frame."""

    def __init__(self, chance):
        self._chance = chance
        self._server = socket.create_server(("127.0.0.1", 0))
        self._server.settimeout(TIMEOUT_S)
        self._socket = None
        self._held_over = []
        self.address = f"tcp://127.0.0.1:{self._server.getsockname()[1]}"
        self.digest, self.forwardable_bytes, self.counters = hashlib.sha256(), 0, Counter()

    def hang_up(self):
        if self._socket:
            self._socket.close()
        self._socket = None

    def close(self):
        self.hang_up()
        self._server.close()

    def _write(self, data):
        if self._socket is None:
            self._socket, _ = self._server.accept()
            self._socket.settimeout(TIMEOUT_S)
            self._socket.sendall(zmtp.GREETING + zmtp.ready("PUSH"))
            receive_exactly(self._socket, len(zmtp.GREETING + zmtp.ready("PULL")))
        self._socket.sendall(data)

    def _send(self, messages):
        data = wire(messages)
        self.digest.update(data)
        self.forwardable_bytes += len(data)
        self.counters["forwarded"] += len(messages)
        self._write(data)

    def play(self, plans):
        for plan in plans:
            self._play(plan)

    def _play(self, plan):
        stream, faults, chance = plan.stream, plan.faults, self._chance
        images = [stream.image(frame) for frame in plan.sent]
        for frame in plan.corrupt:
            message = images[plan.sent.index(frame)]
            payload = 2 if stream.name == "dectris-v1" else 0
            message[payload] = message[payload][:-30]
        # The end, the next start and the stale image go out together, so that end_wait cannot pass between.
        self._send(
            self._held_over[:1] + ([] if "no start" in faults else [stream.start()]) + self._held_over[1:]
        )
        self._held_over = [stream.end(), images.pop()] if "stale" in faults else []
        middle = chance.randrange(len(images))
        self._send(images[:middle])
        if "garbage" in faults:
            self._send(
                [[b"\x00" + chance.randbytes(chance.choice([0, 1000, 1_500_000]))], [b'{"htype":', b""]]
            )
            self.counters["unreadable"] += 2
        if "oversized" in faults:
            self._write(wire([[b"{}", bytes(3 << 20)]]))
            self.counters["oversized"] += 1
        if "killed" in faults:
            self._write(wire(images[middle : middle + 1])[: chance.randint(1, 100)])
            self.hang_up()
        self._send(images[middle:] + ([] if faults & {"no end", "stale"} else [stream.end()]))
        if "late" in faults:
            self._send([stream.image(0)])
            self.counters["late"] += 1


def check(daemon, plans):
    """Series open in the order sent, and may close in another."""
    outcomes = sorted((daemon.next_outcome() for _ in plans), key=lambda outcome: outcome.start["seq"])
    for plan, outcome in zip(plans, outcomes, strict=True):
        expected = plan.ledger()
        assert {key: outcome.ledger[key] for key in expected} == expected, plan.faults
        stats = outcome.result("stats")
        assert stats["frame"].tolist() == sorted(set(plan.sent) - plan.corrupt)
        np.testing.assert_array_equal(stats["sum"], plan.sums[stats["frame"] % len(plan.sums)])
        if "files" in daemon.output:
            check_files(daemon.saved(outcome), plan)


def check_files(saved, plan):
    """Every frame that came is on disk, or is corrupt and in the capture."""
    sound, ledger = set(plan.sent) - plan.corrupt, plan.ledger()
    assert (*counts(saved), saved["error"], saved["complete"]) == (len(sound), 0, 0, None, ledger["complete"])
    rows = range(plan.stream.count) if ledger["started"] else range(min(plan.sent), max(plan.sent) + 1)
    assert_kept(master_of(saved), plan.frames, rows, absent=set(rows) - sound)
    if plan.corrupt:
        with CaptureReader(master_of(saved, ".zmqcap")) as capture:
            assert len(list(capture)) == len(plan.corrupt)
    for name in saved["files"]:
        Path(name).unlink()


def read_forwarded(writer, digest):
    with writer:
        while data := writer.recv(1 << 20):
            digest.update(data)
            digest.size += len(data)


class Digest:
    def __init__(self):
        self._hash, self.size = hashlib.sha256(), 0
        self.update, self.digest = self._hash.update, self._hash.digest


def resident_mib(daemon, key="VmRSS"):
    return (
        int(re.search(rf"{key}:\s*(\d+)", Path(f"/proc/{daemon.process.pid}/status").read_text())[1]) / 1024
    )


def soak(folder, frames, series, seed, report=print, *, with_files=False):
    chance = random.Random(seed)
    detector, forward, forwarded = Detector(chance), free_address(), Digest()
    sections = {
        "input": {"endpoints": detector.address, "max_message_size": "2 MiB"},
        "ring": {"slots": 6, "slot_size": "1 MiB", "batch_size": "4 MiB"},
        "analyses": {"stats": {"type": "stats"}},
        "output": {"forward": forward, "queue_size": "1 MiB"},
    }
    if with_files:
        sections["output"]["files"] = {"folder": "kept", "frames_per_file": 700}
    resident, faults, per_stage = [], Counter(), series // STAGES
    with Daemon(folder, **sections) as daemon:
        daemon.subscriber("", rcvhwm=1)  # and never reads
        for stage in range(STAGES):
            plans = []
            for index in range(stage * per_stage, (stage + 1) * per_stage):
                previous, is_last = plans[-1] if plans else None, len(plans) == per_stage - 1
                # Aborts and gaps take some 5% away from what is announced.
                plans.append(plan_series(chance, index, frames * 11 // 10 // series, previous, is_last))
                faults.update(plans[-1].faults)
            # The writer and the reader leave after each stage, and come back for the next.
            writer = raw_peer(forward, "PULL")
            with InBackground(read_forwarded, writer, forwarded):
                with InBackground(detector.play, plans):
                    check(daemon, plans)
                daemon.status(lambda _: forwarded.size >= detector.forwardable_bytes)
                writer.shutdown(socket.SHUT_RDWR)
            daemon.reader.close()
            status = daemon.status(
                lambda status: status["readers"]["push"] == status["readers"]["forward"] == 0
            )
            daemon.reader = daemon.connect(zmq.PULL, daemon.output["push"])
            assert forwarded.digest() == detector.digest.digest()
            resident.append(resident_mib(daemon))
            report(f"{status['counters']['received']:>12,} frames, {resident[-1]:.1f} MiB resident")
        detector.close()
        counters = daemon.status(lambda status: status["ring"]["slots_in_use"] == 0)["counters"]
        assert daemon.stop() == 0
    assert {name: counters[name] for name in detector.counters} == detector.counters
    assert counters["series"] == series
    assert counters["received"] >= frames
    # HDF5's memory follows the most files that have been open at once, and takes longer to level off.
    settled = STAGES // 2 if with_files else 1
    growth = max(resident) / resident[settled - 1] - 1
    report(f"memory grew by {growth:.1%} after stage {settled} of {STAGES}; faults: {dict(faults)}")
    assert growth < 0.05
    return faults


def soak_step_scan(folder, steps, report=print):
    """The sender runs ahead as far as the daemon lets it."""
    scan, resident = StepScan(), []
    sections = {
        "input": {"connections": 4},
        "ring": {"slot_size": "256 KiB"},
        "output": {"queue_size": "1 MiB"},
    }
    with Daemon(folder, analyses={"stats": {"type": "stats"}}, **sections) as daemon:
        for stage in range(STAGES):
            numbers = range(stage * steps // STAGES, (stage + 1) * steps // STAGES)
            with InBackground(daemon.send, list(scan.messages(numbers))):
                scan.check(daemon, numbers)
            resident.append(resident_mib(daemon))
            report(f"{numbers.stop:>12,} series, {resident[-1]:.1f} MiB resident")
        counters = daemon.status()["counters"]
        assert daemon.stop() == 0
    assert [counters[name] for name in ("series", "processed", "late")] == [steps, steps, 0]
    assert max(resident) / resident[0] - 1 < 0.05


if __name__ == "__main__":
    given = [int(float(argument)) for argument in sys.argv[1:]]
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        *mixed, steps = *given, *(10_000_000, 1000, 0, 100_000)[len(given) :]
        soak(Path(scratch), *mixed)
        soak(Path(scratch), *mixed, with_files=True)
        soak_step_scan(Path(scratch), steps)
        soak_disk(Path(scratch), rounds=20, seed=mixed[2])
    print(f"The soak passed, in {time.monotonic() - began:.0f} s.")
