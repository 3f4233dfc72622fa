"""The benchmark's cases. Each yields (label, figures) as it measures."""

import contextlib
import importlib.util
import statistics

from benchmarks import on_device, peaks, peers
from benchmarks.bare import DISCARD, WAYS, bare_seconds
from benchmarks.end_to_end import Trial, host_description
from benchmarks.producer import SMALL_PAYLOAD_BYTES, Producer
from benchmarks.workloads import Workload, frames_of, real_chunks
from ingestd.device.memory import pinned_ring
from tests.rig import shared_device

SLOT_BYTES = 64 << 20
SMALL_FRAMES_PER_S = 400_000
SUSTAINED_S = 60

FOUR_M = Workload("4M")
STEM = Workload("96", ("regions",))


class Feeding:
    """A producer with a series of one workload ready."""

    def __init__(self, bench, workload, producer):
        self.bench, self.workload, self.producer = bench, workload, producer

    def prepare(self, count):
        self.count = max(8, int(count))
        self.wire_bytes = self.producer.call("prepare", self.count, self.workload.connections)

    def bare_rate(self, way):
        slots = self.bench.slots(max(8, 4 * self.workload.connections))
        seconds = bare_seconds(self.producer, self.workload, slots, way, self.wire_bytes)
        return self.count * self.workload.ports / seconds

    def bare(self):
        """Try each way of reading once, and repeat the best."""
        frames = frames_of(self.workload.source)
        yield (
            "stream",
            {
                "payload_bytes": self.workload.payload_bytes,
                "compression": frames[0].nbytes / self.workload.payload_bytes,
            },
        )
        yield "producer alone", {"frames_per_s": self.bare_rate(DISCARD)}
        tried = {name: self.bare_rate(way) for name, way in WAYS.items()}
        best = max(tried, key=tried.get)
        rates = [tried[best], *(self.bare_rate(WAYS[best]) for _ in range(self.bench.runs - 1))]
        self.bare_frames_per_s = statistics.median(rates)
        yield "ways of reading", tried
        yield "bare socket", [self._figures({"frames_per_s": rate}) for rate in rates]

    def trial(self, workload=None, **options):
        return Trial(self.producer, workload or self.workload, self.bench.device, **options)

    def runs(self, trial, rate=None):
        return [self._figures(trial.series(self.count, rate)) for _ in range(self.bench.runs)]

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
        if bare := getattr(self, "bare_frames_per_s", None):
            figures["of_bare"] = rate / bare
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

    def usual_cases(self):
        if not shared_device().is_gpu:
            return ["cpu-stats", "cpu-azimuthal"]
        return [name for name in CASES if not name.startswith("cpu-")]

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


CASES = {}


def case(name):
    return lambda function: CASES.setdefault(name, function)


def _against_bare(name, description, workload, *, forward=False):
    def measure(bench):
        if workload.source.startswith("real") and not real_chunks(workload.source):
            print(f"{name} needs INGESTD_SAMPLES")
            return
        with bench.feeding(workload) as feeding:
            yield from feeding.bare()
            yield "ingestd", feeding.ingestd()
            if forward:
                yield "ingestd, forwarding", feeding.ingestd(forward=True)

    measure.__doc__ = description
    CASES[name] = measure


_against_bare("4m-stats", "4M, stats, one connection", FOUR_M.but(analyses=("stats",)))


@case("4m")
def four_m(bench):
    """4M, stats and azimuthal, one connection: both transports, forwarding, and an idle daemon"""
    with bench.feeding(FOUR_M) as feeding:
        yield from feeding.bare()
        with feeding.trial() as trial:
            yield "ingestd", (runs := feeding.runs(trial))
            later = statistics.median(run["frames_per_s"] for run in runs[1:] or runs)
            yield "first series", {"of_later_ones": runs[0]["frames_per_s"] / later}
            yield "idle", {"share_of_a_core": trial.idle_share()}
        yield "ingestd, libzmq", feeding.ingestd(transport="libzmq")
        yield "ingestd, forwarding", feeding.ingestd(forward=True)


_against_bare("4m-4", "4M, stats and azimuthal, four connections", FOUR_M.but(connections=4), forward=True)
_against_bare("4m-6", "4M, stats and azimuthal, six connections", FOUR_M.but(connections=6))
_against_bare("16m-4", "16M, stats and azimuthal, four connections", Workload("16M", connections=4))
_against_bare(
    "real-4m", "real EIGER 4M frames in Stream V1, one connection", Workload("real 4M", format="dectris-v1")
)
_against_bare(
    "jungfrau-4",
    "four raw JUNGFRAU modules, gain conversion and stats",
    Workload("jungfrau", ("stats",), 4, "sls"),
)
_against_bare("96", "96 x 96 in Stream V2, four regions, one connection", STEM, forward=True)
_against_bare("96-3", "96 x 96 in Stream V2, four regions, three connections", STEM.but(connections=3))
_against_bare("96-v1", "96 x 96 in Stream V1, four regions, one connection", STEM.but(format="dectris-v1"))
_against_bare(
    "96-v1-3", "96 x 96 in Stream V1, three connections", STEM.but(format="dectris-v1", connections=3)
)


@case("peers")
def alternatives(bench):
    """what else one could run on the 4M stream, to I(q), in Stream V1, which all of them read"""
    with bench.feeding(FOUR_M.but(format="dectris-v1"), count=8) as feeding:
        yield "best script", feeding.peer("best script", 600 * bench.seconds)
        yield "plain script", feeding.peer("plain script", 60 * bench.seconds)
        yield "libertem-dectris", feeding.peer("libertem-dectris", 60 * bench.seconds)


_against_bare(
    "peaks-4", "4M with Bragg spots, peaks, four connections", Workload("4M crystal", ("peaks",), 4)
)


@case("peaks")
def peak_finders(bench):
    """peaks and pyFAI's OpenCL peak finder on the device, and their lists for a real frame"""
    batch_bytes = peaks.batch_bytes_for(shared_device())
    yield from peaks.compare_speed(batch_bytes).items()
    if real_chunks("real 4M"):
        yield "real frame", peaks.compare_lists(batch_bytes)


@case("latency")
def latency(bench):
    """4M at 500 frames/s, from the last byte sent to I(q) received"""
    with bench.feeding(FOUR_M, count=500 * bench.seconds, copying=True) as feeding, feeding.trial() as trial:
        yield "ingestd", feeding.runs(trial, rate=500)


@case("sustained")
def sustained(bench):
    """4M, stats and azimuthal, one connection, one series of at least 60 s"""
    with bench.feeding(FOUR_M) as feeding:
        yield from feeding.bare()
        with feeding.trial() as trial:
            # A long series runs faster than a short one, at times faster than the bare socket has.
            rate = max(feeding.bare_frames_per_s, trial.series(feeding.count)["frames_per_s"])
            feeding.prepare(1.2 * SUSTAINED_S * rate)
            figures = trial.series(feeding.count)
            assert figures["seconds"] >= SUSTAINED_S, figures
            yield "ingestd", figures | {"of_bare": figures["frames_per_s"] / feeding.bare_frames_per_s}


@case("ablation")
def ablation(bench):
    """4M, stats and azimuthal, four connections, with one idea taken away at a time"""
    with bench.feeding(FOUR_M.but(connections=4)) as feeding:
        yield "ingestd", feeding.ingestd()
        yield "libzmq", feeding.ingestd(transport="libzmq")
        yield "one buffer set", feeding.ingestd(ablation="second-set")
        yield "cold slots", feeding.ingestd(ablation="warm-slots")
        feeding.prepare(feeding.count / 4)
        yield "pageable ring", feeding.ingestd(ablation="pinned")
        yield "a frame a launch", feeding.ingestd(ablation="batches")


def _with_workers(name, description, workload):
    def measure(bench):
        if not importlib.util.find_spec("ray"):
            print(f"{name} needs the `cluster` extra")
            return
        for workers in (1, 2, 4):
            with bench.feeding(workload.but(connections=workers * workload.connections)) as feeding:
                for label, figures in feeding.bare():
                    yield f"{workers}: {label}", figures
                yield f"{workers}: ingestd", feeding.ingestd(workers=workers)

    measure.__doc__ = description
    CASES[name] = measure


_with_workers(
    "workers", "4M, stats and azimuthal: 1, 2 and 4 workers, two connections each", FOUR_M.but(connections=2)
)
_with_workers("workers-96", "96 x 96, four regions: 1, 2 and 4 workers, one connection each", STEM)


@case("decoder")
def decoder(bench):
    """the decoder alone, with its bounds checks, on the device's clock"""
    for source in ("real 4M", "real 16M", "4M", "96"):
        if not source.startswith("real") or real_chunks(source):
            yield source, on_device.compute_time(Workload(source, ()), 4096)
    yield "4M, one frame", on_device.compute_time(Workload("4M", ()), 1)


@case("kernels")
def kernels(bench):
    """decoding and analyses together, on the device's clock"""
    for count in (1, 8, 32, 4096):
        yield f"4M stats, {count}", on_device.compute_time(FOUR_M.but(analyses=("stats",)), count)
        yield f"4M stats and azimuthal, {count}", on_device.compute_time(FOUR_M, count)
    yield "JUNGFRAU stats", on_device.compute_time(Workload("jungfrau", ("stats",), format="sls"), 64)
    yield "96 regions", on_device.compute_time(STEM, 4096)


@case("overlap")
def overlap(bench):
    """the three queues under a backlog, and the device memory that the ring takes"""
    yield "timeline", on_device.timeline()
    yield "ring", on_device.ring_device_memory()


def _on_a_cpu(name, analyses):
    def measure(bench):
        with bench.feeding(
            FOUR_M.but(analyses=analyses, format="dectris-v1"), count=150 * bench.seconds
        ) as feeding:
            yield "ingestd", feeding.ingestd()
            yield "ingestd, pinned ring", feeding.ingestd(ring={"memory": "pinned"})
            yield "plain script", feeding.peer("plain script", 40 * bench.seconds)
            yield "libertem-dectris", feeding.peer("libertem-dectris", 40 * bench.seconds)

    measure.__doc__ = f"4M, {' and '.join(analyses)}, for a CPU device"
    CASES[name] = measure


_on_a_cpu("cpu-stats", ("stats",))
_on_a_cpu("cpu-azimuthal", ("stats", "azimuthal"))
