"""The benchmark's cases. Each yields (label, figures) as it measures."""

import importlib.util
import statistics

from benchmarks import from_file, on_device, peaks, step_scan
from benchmarks.bare import WAYS
from benchmarks.on_device import shared_device
from benchmarks.workloads import Workload, real_chunks

SUSTAINED_S = 60

FOUR_M = Workload("4M")
STEM = Workload("96", ("regions",))


CASES = {}
PLAIN = {"ingestd": {}}
FORWARDING = {"ingestd, forwarding": {"forward": True}}


def usual_cases():
    if not shared_device().is_gpu:
        return ["cpu-stats", "cpu-azimuthal", "step-scan", "process"]
    return [name for name in CASES if not name.startswith("cpu-")]


def case(name):
    return lambda function: CASES.setdefault(name, function)


def _against_bare(name, description, workload, *, forward=False):
    def measure(bench):
        if workload.source.startswith("real") and not real_chunks(workload.source):
            print(f"{name} needs INGESTD_SAMPLES")
            return
        with bench.feeding(workload) as feeding:
            yield from feeding.against_bare(PLAIN | FORWARDING if forward else PLAIN)

    measure.__doc__ = description
    CASES[name] = measure


_against_bare("4m-stats", "4M, stats, one connection", FOUR_M.but(analyses=("stats",)))


@case("4m")
def four_m(bench):
    """4M, stats and azimuthal, one connection: both transports, and forwarding"""
    with bench.feeding(FOUR_M) as feeding:
        yield from feeding.against_bare(PLAIN | {"ingestd, libzmq": {"transport": "libzmq"}} | FORWARDING)
        yield "bare socket, into 16 MiB", {"frames_per_s": feeding.bare_rate(WAYS["both"], 16 << 20)}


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


@case("first-series")
def first_series(bench):
    """the first series after the start against the two that follow, and then an idle daemon"""
    for workload in (FOUR_M, STEM):
        with bench.feeding(workload) as feeding, feeding.trials([{}] * bench.runs) as trials:
            rates = [[trial.series(feeding.count)["frames_per_s"] for _ in range(3)] for trial in trials]
            yield workload.source, [{"of_later_ones": one / statistics.mean(later)} for one, *later in rates]
            if workload is FOUR_M:
                yield "idle", {"share_of_a_core": trials[0].idle_share()}


@case("step-scan")
def short_series(bench):
    """the CPU time of a one-frame series, by how many wait at once"""
    for format in ("dectris-v2", "dectris-v1"):
        yield from step_scan.measure(bench, format, backlogs=(100, 10_000))


@case("process")
def process(bench):
    """`ingestd.process`: compressed 4M frames from an HDF5 file in the page cache to I(q), the whole call"""
    count = 3000 if shared_device().is_gpu else 48
    yield from from_file.measure(bench, FOUR_M.but(analyses=("azimuthal",)), count)


@case("sustained")
def sustained(bench):
    """4M, stats and azimuthal, one connection, one series of at least 60 s"""
    with bench.feeding(FOUR_M) as feeding:
        yield from feeding.against_bare({})
        with feeding.trial() as trial:
            rate = max(run["frames_per_s"] for run in feeding.runs(trial))
            # A long series may run faster than a short one.
            feeding.prepare(1.35 * SUSTAINED_S * rate)
            figures = feeding.run(trial)
            yield "ingestd", figures
            assert figures["seconds"] >= SUSTAINED_S, "the series was over too soon"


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
                for label, figures in feeding.against_bare({"ingestd": {"workers": workers}}):
                    yield f"{workers}: {label}", figures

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
