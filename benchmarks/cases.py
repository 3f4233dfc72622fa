"""The benchmark's cases. Each gives an iterator of (label, figures), which measures as it goes.

A case that starts its daemons before it returns the iterator can start together with others.
"""

import importlib.util
import itertools
import statistics

from benchmarks import from_file, on_device, peaks, peers, preparing, step_scan, xpcs
from benchmarks.bench import baseline_of, median
from benchmarks.modules import Jungfrau4M
from benchmarks.on_device import shared_device
from benchmarks.senders import LibzmqSender, SendfileSender
from benchmarks.workloads import Workload, frames_of, is_available
from benchmarks.yardsticks import BARE, LIMIT, READER, WRITEV, WRITEV_BY_LANE, senders_limit

SUSTAINED_S = 60

FOUR_M = Workload("4M")
FOUR_M_V1 = FOUR_M.but(format="dectris-v1")
STEM = Workload("96", ("regions",))
STEM_V1 = STEM.but(format="dectris-v1")

LIBZMQ = {"input": {"transport": "libzmq"}}
FORWARDING = {"forward": True}


CASES = {}


def usual_cases():
    if not shared_device().is_gpu:
        return ["cpu-stats", "cpu-azimuthal", "step-scan", "process"]
    return [name for name in CASES if not name.startswith("cpu-")]


def case(name, description=None):
    """Register a case. Unless a description is given, its docstring is that."""

    def register(measure):
        measure.__doc__ = description or measure.__doc__
        CASES[name] = measure

    return register


def _baseline(bench, producer, label="ingestd", **options):
    """The other checkout's daemon beside the one of this label, if there is such a checkout."""
    if not bench.baseline:
        return {}
    return {baseline_of(label): bench.daemon(producer, checkout=bench.baseline, **options)}


def _against_yardsticks(bench, workload, variants):
    """`variants` has the options of a daemon for each label."""
    producer, daemons = bench.producer(workload), {}
    for label, options in variants.items():
        daemons[label] = bench.daemon(producer, **options)
        daemons |= _baseline(bench, producer, label, **options)
    labels = [LIMIT]
    if workload.source == STEM.source:
        labels.append(BARE)
    if FORWARDING in variants.values():
        labels.append(READER)
    compression = frames_of(workload.source)[0].nbytes / workload.payload_bytes
    stream = {"payload_bytes": workload.payload_bytes, "compression": compression}
    return itertools.chain(
        [("stream", stream)], bench.take_turns(daemons, bench.yardsticks(producer, *labels))
    )


def _rate(name, description, workload, **variants):
    @case(name, description)
    def measure(bench):
        if not is_available(workload.source):
            print(f"{name} needs INGESTD_SAMPLES")
            return []
        return _against_yardsticks(bench, workload, {"ingestd": {}} | variants)


_rate(
    "4m",
    "4M, I(q), one connection: both transports, and forwarding",
    FOUR_M,
    libzmq=LIBZMQ,
    forwarding=FORWARDING,
)
_rate("4m-2", "4M, I(q), two connections", FOUR_M.but(connections=2))
_rate("4m-4", "4M, I(q), four connections, and forwarding", FOUR_M.but(connections=4), forwarding=FORWARDING)
_rate("4m-6", "4M, I(q), six connections", FOUR_M.but(connections=6))
_rate("4m-stats", "4M, stats, one connection", FOUR_M.but(analyses=("stats",)))
_rate("16m-4", "16M, I(q), four connections", Workload("16M", connections=4))
_rate("real-4m", "real EIGER 4M frames in Stream V1, I(q)", Workload("real 4M", format="dectris-v1"))
_rate("peaks-4", "4M with Bragg spots, peaks, four connections", Workload("4M crystal", ("peaks",), 4))
_rate("jungfrau-4", "four raw JUNGFRAU modules, gains and stats", Workload("jungfrau", ("stats",), 4, "sls"))
_rate("strips", "sls strips of 1 x 1280 pixels, stats, one port", Workload("strip", ("stats",), format="sls"))
_rate("96", "96 x 96 in Stream V2, four regions, one connection", STEM)
_rate("96-3", "the same over three connections", STEM.but(connections=3))
_rate("96-forward", "the same over one connection, and forwarding", STEM, forwarding=FORWARDING)
_rate("96-v1", "96 x 96 in Stream V1, four regions, one connection", STEM_V1)
_rate("96-v1-3", "the same over three connections", STEM_V1.but(connections=3))
_rate("96-fields", "96 x 96 in Stream V1 with two frame_fields, one connection", STEM_V1.but(header="fields"))
_rate("96-fields-3", "the same over three connections", STEM_V1.but(header="fields", connections=3))


def _with_files(name, description, workload, frames="all"):
    @case(name, description)
    def measure(bench):
        producer = bench.producer(workload)
        contenders = {"ingestd": bench.daemon(producer), "with files": bench.daemon(producer, files=frames)}
        if frames != "all":
            return bench.take_turns(contenders)
        unanalysed = workload.but(format="dectris-v1", analyses=())
        contenders[peers.WRITER] = bench.peer(peers.WRITER, unanalysed, max(8, producer.count // 4))
        return bench.take_turns(contenders, bench.yardsticks(producer, WRITEV, WRITEV_BY_LANE))


_with_files("files", "4M, I(q), one connection, with files in the page cache", FOUR_M)
_with_files("files-4", "the same over four connections", FOUR_M.but(connections=4))
_with_files("files-96", "96 x 96, four regions, with files in the page cache", STEM)
_with_files("files-hits", "4M, I(q), with one frame in twenty kept", FOUR_M.but(header="hits"), "stats.hit")


@case("control-room")
def control_room(bench):
    """4M, I(q), one connection: plain, with a dashboard open, and with files as well"""
    producer = bench.producer(FOUR_M)
    daemons = {
        "ingestd": bench.daemon(producer),
        "with a dashboard": bench.daemon(producer, dashboard=True),
        "with a dashboard and files": bench.daemon(producer, dashboard=True, files="all"),
    }
    return bench.take_turns(daemons, bench.yardsticks(producer, LIMIT))


@case("xpcs")
def correlation(bench):
    """512 x 1024 over four connections: stats alone, with xpcs on half the frame, and scikit-beam"""
    producer = bench.producer(workload := Workload("module", ("stats",), 4))
    daemons = {
        "stats": bench.daemon(producer),
        "stats and xpcs": bench.daemon(producer, workload=workload.but(analyses=("stats", "xpcs"))),
    }
    return itertools.chain(bench.take_turns(daemons), xpcs.scikit_beam(frames_of("module"), bench.runs))


@case("jungfrau-4m")
def assembly(bench):
    """a JUNGFRAU 4M from eight ports: stats on each port, and assembled through peaks"""
    producer = bench.producer(Jungfrau4M())
    assembled = Jungfrau4M(analyses=("peaks",))
    daemons = {
        "stats by port": bench.daemon(producer),
        "assembled": bench.daemon(producer, workload=assembled),
        "with track": bench.daemon(producer, workload=assembled.but(track=1000)),
    }
    return bench.take_turns(daemons, bench.yardsticks(producer, LIMIT))


@case("jungfrau-photons")
def photons(bench):
    """the same through peaks, with every other frame a hit that is kept as photons"""
    # One thread encodes and writes the hits, so the sockets' rate is no guide to the length of a run.
    producer = bench.producer(Jungfrau4M(analyses=("peaks",)), bench.frames_at(500))
    return bench.take_turns({"ingestd": bench.daemon(producer, files="peaks.hit", pixels="photons")})


@case("96-stream")
def side_stream(bench):
    """96 x 96, four regions, one connection: alone, and with three fields from a side stream in blocks"""
    producer = bench.producer(STEM)
    joined = bench.daemon(producer, workload=STEM.but(side_stream=True))
    return bench.take_turns({"ingestd": bench.daemon(producer), "with a side stream": joined})


def _normalised(name, description, workload):
    @case(name, description)
    def measure(bench):
        producer = bench.producer(workload.but(header="monitor"))
        plain = bench.daemon(producer, workload=workload)
        return bench.take_turns({"ingestd": plain, "normalised and averaged": bench.daemon(producer)})


_normalised("average", "4M, I(q), one connection: plain, and with normalize and average", FOUR_M)
_normalised("average-4", "the same over four connections", FOUR_M.but(connections=4))


@case("prepare")
def prepare(bench):
    """how long `Control.prepare` takes: with a name alone, and with the settings of the series before"""
    yield from preparing.measure(bench)


@case("spots")
def spot_lists(bench):
    """Stream V2 with 1,000 spots in each header and with none, stats: 4M, and one module of 512 x 1024"""
    producers = {}
    for source in ("4M", "module"):
        workload = Workload(source, ("stats",))
        producers[source] = plain = bench.producer(workload)
        producers[f"{source}, spots"] = bench.producer(workload.but(header="spots"), plain.count)
    daemons = {label: bench.daemon(producer) for label, producer in producers.items()}

    def measure():
        yield from bench.take_turns(daemons)
        # The spots are bytes too, so they lower the sender's limit.
        for label, producer in producers.items():
            yield f"{label}: {LIMIT}", [senders_limit(producer)]

    return measure()


@case("copy-threads")
def copy_threads(bench):
    """4M, I(q), one connection: the rate and CPU time with `copy_threads` auto, 0 and 6; an idle daemon"""
    producer = bench.producer(FOUR_M)
    daemons = {
        f"copy_threads: {value}": bench.daemon(producer, input={"copy_threads": value})
        for value in ("auto", 0, 6)
    }
    daemons |= _baseline(bench, producer, "copy_threads: 0")

    def measure():
        yield from bench.take_turns(daemons)
        share = daemons["copy_threads: auto"].idle_share(max(1, 1.5 * bench.seconds))
        yield "idle", [{"share_of_a_core": share}]

    return measure()


@case("latency")
def latency(bench):
    """4M at 500 frames/s and at 70% of the top rate, from the last byte sent to I(q) received"""
    producer = bench.producer(FOUR_M)
    daemon, baseline = bench.daemon(producer), _baseline(bench, producer, "500 frames/s")

    def measure():
        [(_, top)] = bench.take_turns({"top rate": daemon})
        yield "top rate", top
        # A sender that copies could not keep up the higher rate.
        yield "70% of the top rate", [daemon.run(0.7 * median(top)) for _ in range(bench.runs)]
        # Twice the usual length, since a 99th percentile needs some hundreds of frames.
        producer.count = 2 * bench.frames_at(500)
        yield from bench.take_turns({"500 frames/s": daemon} | baseline, rate=500, copying=True)

    return measure()


@case("sustained")
def sustained(bench):
    """4M, I(q), one connection: one series of at least 60 s, between short runs of its yardsticks"""
    producer = bench.producer(FOUR_M)
    daemon, libzmq = bench.daemon(producer), bench.daemon(producer, **LIBZMQ)
    limit = bench.yardsticks(producer, LIMIT)
    before = dict(bench.take_turns({"ingestd": daemon, "libzmq": libzmq}, limit))
    short_count = producer.count
    # A long series may run faster than a short one.
    producer.count = int(1.35 * SUSTAINED_S * max(run["frames_per_s"] for run in before["ingestd"]))
    held = daemon.run()
    yield "ingestd", [held]
    producer.count = short_count
    for label, runs in bench.take_turns({"libzmq": libzmq}, limit):
        yield label, before[label] + runs
    assert held["seconds"] >= SUSTAINED_S, "the series was over too soon"


def _installed(*names):
    for name in names:
        if peers.is_installed(name):
            yield name
        else:
            print(f"{name} needs {peers.PEERS[name].needs}")


def _against_peers(bench, names, sender):
    for connections in (1, 4):
        workload = FOUR_M_V1.but(connections=connections)
        with bench.scope():
            producer = bench.producer(workload, bench.frames_at(3000 * connections), sender)
            contenders = {"ingestd": bench.daemon(producer)}
            for name in _installed(*names):
                count = connections * bench.frames_at(600 if name == "best script" else 30)
                contenders[name] = bench.peer(name, workload, count, sender)
            for label, runs in bench.take_turns(contenders):
                yield f"{connections}: {label}", runs


@case("peers")
def alternatives(bench):
    """ingestd and what else one could run: 4M, I(q), one and four connections, with a process for each"""
    yield from _against_peers(bench, peers.PEERS, SendfileSender)


@case("libzmq-sender")
def libzmq_sender(bench):
    """ingestd and the best script as in `peers`, but behind a pyzmq sender"""
    yield from _against_peers(bench, ["best script"], LibzmqSender)


@case("peaks")
def peak_finders(bench):
    """peaks and pyFAI's OpenCL peak finder on the device, and their lists for a real frame"""
    batch_bytes = peaks.batch_bytes_for(shared_device())
    yield from peaks.compare_speed(batch_bytes).items()
    if is_available("real 4M"):
        yield "real frame", peaks.compare_lists(batch_bytes)


@case("first-series")
def first_series(bench):
    """the first series after the start against the two that follow"""
    for workload in (FOUR_M, STEM):
        with bench.scope():
            producer = bench.producer(workload)
            daemons = [bench.daemon(producer) for _ in range(bench.runs)]
            bench.wait_until_started()
            rates = [[daemon.run()["frames_per_s"] for _ in range(3)] for daemon in daemons]
            yield workload.source, [{"of_later_ones": one / statistics.mean(later)} for one, *later in rates]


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


@case("ablation")
def ablation(bench):
    """4M, I(q), four connections, with one idea taken away at a time"""
    producer = bench.producer(FOUR_M.but(connections=4))
    shorter = bench.producer(producer.workload, max(8, producer.count // 4))
    yield from bench.take_turns(
        {
            "ingestd": bench.daemon(producer),
            "libzmq": bench.daemon(producer, **LIBZMQ),
            "one buffer set": bench.daemon(producer, ablation="second-set"),
            "pageable ring": bench.daemon(shorter, ablation="pinned"),
            "a frame a launch": bench.daemon(shorter, ablation="batches"),
        }
    )


def _with_workers(name, description, workload):
    @case(name, description)
    def measure(bench):
        if not importlib.util.find_spec("ray"):
            print(f"{name} needs the `cluster` extra")
            return
        for workers in (1, 2, 4):
            shared = workload.but(connections=workers * workload.connections)
            with bench.scope():
                for label, figures in _against_yardsticks(bench, shared, {"ingestd": {"workers": workers}}):
                    yield f"{workers}: {label}", figures


_with_workers("workers", "4M, I(q): 1, 2 and 4 workers, two connections each", FOUR_M.but(connections=2))
_with_workers("workers-96", "96 x 96, four regions: 1, 2 and 4 workers, one connection each", STEM)


@case("decoder")
def decoder(bench):
    """the decoder alone, with its bounds checks, on the device's clock"""
    for source in ("real 4M", "real 16M", "4M", "96"):
        if is_available(source):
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
    workload = FOUR_M_V1.but(analyses=analyses)

    @case(name, f"4M, {' and '.join(analyses)}, for a CPU device")
    def measure(bench):
        producer = bench.producer(workload, max(8, int(150 * bench.seconds)))
        contenders = {
            "ingestd": bench.daemon(producer),
            "ingestd, pinned ring": bench.daemon(producer, ring={"memory": "pinned"}),
        } | _baseline(bench, producer)
        for peer in _installed("plain script", "libertem-dectris"):
            contenders[peer] = bench.peer(peer, workload, max(8, int(40 * bench.seconds)))
        yield from bench.take_turns(contenders)


_on_a_cpu("cpu-stats", ("stats",))
_on_a_cpu("cpu-azimuthal", ("stats", "azimuthal"))
