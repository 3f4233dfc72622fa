"""Producers, yardsticks, daemons and peers, set up to be measured against each other."""

import contextlib
import functools
import os
import statistics
from pathlib import Path

from benchmarks.end_to_end import Trial
from benchmarks.on_device import shared_device
from benchmarks.peers import ALL_PEERS, Peer
from benchmarks.producer import Producer
from benchmarks.senders import SMALL_PAYLOAD_BYTES, SendfileSender
from benchmarks.warm_up import fill_caches
from benchmarks.yardsticks import (
    BARE,
    LIMIT,
    READER,
    WRITEV,
    WRITEV_BY_LANE,
    BareSockets,
    plain_writev,
    reader_alone,
    senders_limit,
)
from ingestd.device.memory import pinned_ring
from ingestd.files.keeping.writer import LANES_PER_CONNECTION

_SLOT_BYTES = 64 << 20
_PROBE_BYTES = 500e6
# Small frames take seconds to prepare, so their rate is guessed and not probed. Each connection adds as much.
_SMALL_FRAMES_PER_S = 300_000
# A CPU device is so much slower than the sockets that a series sized by them would take minutes.
_CPU_SLOWDOWN = 30
_SHARE_KEYS = {LIMIT: "of_limit", BARE: "of_bare", READER: "of_reader"}


def median(runs, key="frames_per_s"):
    return statistics.median(run[key] for run in runs)


def baseline_of(label):
    return f"{label} (baseline)"


@functools.cache
def _pinned_slot(number):
    return pinned_ring(shared_device().side_queue, 1, _SLOT_BYTES)


class Bench:
    """The processes that its methods start live until the innermost `scope` ends."""

    def __init__(self, device, seconds, runs, baseline):
        self.device, self.seconds, self.runs, self.baseline = device, seconds, runs, baseline
        self._scopes, self._producers, self._daemons = [], [], []

    def describe(self):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        model = next(line for line in lines if line.startswith("model name")).partition(":")[2].strip()
        host = f"{len(os.sched_getaffinity(0))} cores of {model}"
        return {"device": shared_device().name, "host": host, "seconds": self.seconds}

    @contextlib.contextmanager
    def scope(self):
        with contextlib.ExitStack() as stack:
            self._scopes.append(stack)
            stack.callback(self._scopes.pop)
            yield

    def frames_at(self, rate):
        """How many frames a run has, if a GPU takes `rate` of them a second."""
        return max(8, int(rate * self.seconds / (1 if shared_device().is_gpu else _CPU_SLOWDOWN)))

    def producer(self, workload, count=None, sender=SendfileSender):
        """Unless a count is given, a series of large frames lasts `seconds` at the sender's limit."""
        fill_caches(workload, self.device)
        is_small = workload.payload_bytes < SMALL_PAYLOAD_BYTES
        if count is None and is_small:
            count = self.frames_at(_SMALL_FRAMES_PER_S * (1 + workload.connections))
        probe_count = int(workload.connections / workload.ports * _PROBE_BYTES / workload.payload_bytes)
        producer = self._scopes[-1].enter_context(Producer(workload, count or probe_count, sender))
        if count is None:
            producer.count = self.frames_at(senders_limit(producer)["frames_per_s"] / workload.ports)
        self._producers.append(producer)
        return producer

    def daemon(self, producer, **options):
        if "workload" in options:
            fill_caches(options["workload"], self.device)
        self._daemons.append(self._scopes[-1].enter_context(Trial(producer, self.device, **options)))
        return self._daemons[-1]

    def wait_until_started(self):
        """Wait for the producers and daemons that were started since the last call."""
        while self._producers:
            self._producers.pop().prepare()
        while self._daemons:
            self._daemons.pop().wait_until_started()

    def peer(self, name, workload, count, sender=SendfileSender):
        """A process of the peer for each connection, with `count` frames a run among them."""
        series = 1 if ALL_PEERS[name].can_share_a_series else workload.connections
        workload = workload.but(connections=workload.connections // series)
        producers = [self.producer(workload, count // series, sender) for _ in range(series)]
        return self._scopes[-1].enter_context(Peer(name, producers, self.device))

    def yardsticks(self, producer, *labels):
        """For each label, a function that makes one run."""
        found = {
            LIMIT: functools.partial(senders_limit, producer),
            WRITEV: functools.partial(plain_writev, producer, 1),
            WRITEV_BY_LANE: functools.partial(plain_writev, producer, LANES_PER_CONNECTION),
            READER: functools.partial(reader_alone, producer),
        }
        if BARE in labels:
            slots = [_pinned_slot(n).arrays[0].data for n in range(max(8, 4 * producer.workload.connections))]
            found[BARE] = BareSockets(producer, slots).run
        return {label: found[label] for label in labels}

    def take_turns(self, contenders, yardsticks=None, **pace):
        """Yields each label with its runs. They alternate, because the host's speed drifts.

        `contenders` are daemons and peers, which first get a run that does not count.
        `pace` goes to their `run`.
        """
        yardsticks = yardsticks or {}
        self.wait_until_started()
        runners = yardsticks | {
            label: functools.partial(contender.run, **pace) for label, contender in contenders.items()
        }
        for label in contenders:
            runners[label]()
        runs = {label: [] for label in runners}
        for _ in range(self.runs):
            for label, run in runners.items():
                runs[label].append(run())
        for yardstick in yardsticks.keys() & _SHARE_KEYS.keys():
            for label in contenders:
                for run in runs[label]:
                    run[_SHARE_KEYS[yardstick]] = run["frames_per_s"] / median(runs[yardstick])
        yield from runs.items()
