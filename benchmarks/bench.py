"""Producers, bare sockets and daemons, set up to be measured against each other."""

import contextlib
import statistics
from concurrent.futures import ThreadPoolExecutor

from benchmarks import peers
from benchmarks.bare import DISCARD, WAYS, bare_seconds
from benchmarks.end_to_end import Trial, host_description
from benchmarks.on_device import shared_device
from benchmarks.producer import SMALL_PAYLOAD_BYTES, Producer
from benchmarks.workloads import frames_of
from ingestd.device.memory import pinned_ring

SLOT_BYTES = 64 << 20
SMALL_FRAMES_PER_S = 400_000


class Feeding:
    """A producer with a series of one workload ready."""

    def __init__(self, bench, workload, producer):
        self.bench, self.workload, self.producer = bench, workload, producer
        self.bare_frames_per_s = None

    def prepare(self, count):
        self.count = max(8, int(count))
        self.wire_bytes = self.producer.call("prepare", self.count, self.workload.connections)

    def bare_rate(self, way, buffer_bytes=None):
        """With `buffer_bytes`, into that much pinned memory again and again, and not into a ring."""
        slots = self.bench.slots(max(8, 4 * self.workload.connections))
        if buffer_bytes:
            slots = [slot[:buffer_bytes] for slot in slots[: self.workload.connections]]
        seconds = bare_seconds(self.producer, self.workload, slots, way, self.wire_bytes)
        return self.count * self.workload.ports / seconds

    def against_bare(self, contenders):
        """Find the best way of reading. It then takes turns with daemons, since the host's speed drifts.

        `contenders` has the options of a `Trial` for each label.
        """
        payload_bytes = self.workload.payload_bytes
        compression = frames_of(self.workload.source)[0].nbytes / payload_bytes
        yield "stream", {"payload_bytes": payload_bytes, "compression": compression}
        yield "producer alone", {"frames_per_s": self.bare_rate(DISCARD)}
        tried = {name: self.bare_rate(way) for name, way in WAYS.items()}
        yield "ways of reading", tried
        best = WAYS[max(tried, key=tried.get)]
        with self.trials(contenders.values()) as trials:
            turns = [
                [{"frames_per_s": self.bare_rate(best)}, *(trial.series(self.count) for trial in trials)]
                for _ in range(self.bench.runs)
            ]
        self.bare_frames_per_s = statistics.median(turn[0]["frames_per_s"] for turn in turns)
        for label, runs in zip(["bare socket", *contenders], zip(*turns, strict=True), strict=True):
            yield label, [self._figures(run) for run in runs]

    def trial(self, **options):
        return Trial(self.producer, self.workload, self.bench.device, **options)

    @contextlib.contextmanager
    def trials(self, options_of_each):
        """Daemons side by side, each with a producer of its own and this series."""

        def begin(options):
            twin = stack.enter_context(self.bench.feeding(self.workload, self.count))
            return stack.enter_context(twin.trial(**options))

        with contextlib.ExitStack() as stack:
            # Whatever is made on first use must not be made twice.
            self.workload.sections(self.producer.addresses)
            with ThreadPoolExecutor() as pool:
                trials = list(pool.map(begin, options_of_each))
            yield trials

    def run(self, trial, rate=None):
        return self._figures(trial.series(self.count, rate))

    def runs(self, trial, rate=None):
        return [self.run(trial, rate) for _ in range(self.bench.runs)]

    def ingestd(self, **options):
        with self.trial(**options) as trial:
            return self.runs(trial)

    def peer(self, name, frames):
        count = self.count
        self.prepare(frames)
        figures = peers.measure(
            name, self.producer, self.workload, self.bench.device, self.count, self.bench.runs
        )
        self.prepare(count)
        return figures

    def _figures(self, figures):
        rate = figures["frames_per_s"]
        figures["gb_per_s"] = rate * self.wire_bytes / (self.count * self.workload.ports) / 1e9
        if self.bare_frames_per_s:
            figures["of_bare"] = rate / self.bare_frames_per_s
        return figures


class Bench:
    def __init__(self, device, seconds, runs, copying):
        self.device, self.seconds, self.runs, self._copying = device, seconds, runs, copying
        self._rings = []

    def describe(self):
        producer = "copying" if self._copying else "sendfile"
        return {
            "device": shared_device().name,
            "host": host_description(),
            "producer": producer,
            "seconds": self.seconds,
        }

    def slots(self, count):
        while len(self._rings) < count:
            self._rings.append(pinned_ring(shared_device().side_queue, 1, SLOT_BYTES))
        return [ring.arrays[0].data for ring in self._rings[:count]]

    @contextlib.contextmanager
    def feeding(self, workload, count=None, *, copying=False):
        """Unless a count is given, the series takes a bare socket about `seconds`."""
        with Producer(workload, self._copying or copying) as producer:
            feeding = Feeding(self, workload, producer)
            if count is None and workload.payload_bytes < SMALL_PAYLOAD_BYTES:
                count = SMALL_FRAMES_PER_S * self.seconds
            elif count is None:
                feeding.prepare(workload.connections / workload.ports * 500e6 / workload.payload_bytes)
                count = feeding.bare_rate(WAYS["plain"]) * self.seconds / workload.ports
            feeding.prepare(count)
            yield feeding
