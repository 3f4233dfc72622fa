"""Scans by a real RunEngine, read back by following the documents alone."""

import asyncio
import re
import shutil
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from urllib.parse import unquote, urlparse

import h5py
import numpy as np
import pytest
import yaml
import zmq

import ingestd
from tests.analyses.azimuthal_reference import assert_agrees, write_poni
from tests.eiger import running_eiger
from tests.files.kept import FRAMES, HIT, read_master, spoiled, stream_of
from tests.harness import Daemon, free_address, valid_pixels
from tests.service.web import free_http_address

pytest.importorskip("ophyd_async", reason="the `bluesky` extra is missing")

import bluesky.plan_stubs as bps
import bluesky.plans as bp
import bluesky.preprocessors as bpp
from bluesky import FailedStatus, RunEngine
from bluesky.utils import RunEngineInterrupted
from ophyd_async.core import DetectorAcquireLogic, DetectorTrigger, DetectorTriggerLogic, TriggerInfo

from ingestd.bluesky import Ingestd, SeriesError

PAGE = (Path(__file__).parents[2] / "docs/how-to/bluesky.md").read_text()
SUMS = np.where(valid_pixels(FRAMES), FRAMES, 0).sum(axis=(1, 2))
LAYOUTS = {"frames": (FRAMES.shape[1:], "uint16"), "stats.sum": ((), "int64")}


def example(language):
    return re.search(f"```{language}\n(.*?)```", PAGE, re.DOTALL)[1]


def file_of(resource):
    return Path(unquote(urlparse(resource["uri"]).path))


def read_back(documents):
    """For each run, each data key's rows in the order of their events."""
    runs, resources = [], {}
    for name, document in documents:
        if name == "start":
            runs.append(defaultdict(list))
        elif name == "descriptor":
            descriptor = document
        elif name == "stream_resource":
            resources[document["uid"]] = document
        elif name == "stream_datum":
            resource = resources[document["stream_resource"]]
            key, rows = descriptor["data_keys"][resource["data_key"]], runs[-1][resource["data_key"]]
            indices, seq_nums = document["indices"], document["seq_nums"]
            with h5py.File(file_of(resource)) as file:
                dataset = file[resource["parameters"]["dataset"]]
                assert (dataset.dtype.str, [*dataset.shape[1:]]) == (key["dtype_numpy"], key["shape"][1:])
                events = dataset[...].reshape(-1, *key["shape"])
            assert seq_nums["start"] == len(rows) + 1
            rows += list(events[indices["start"] : indices["stop"]])
            assert seq_nums["stop"] == len(rows) + 1
        elif name == "stop":
            assert all(len(rows) == document["num_events"]["primary"] for rows in runs[-1].values())
    return [{key: np.array(rows) for key, rows in run.items()} for run in runs]


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    """As on the page. It also listens to a sender of the tests' own, which can lose frames."""
    folder, config = tmp_path_factory.mktemp("bluesky"), yaml.safe_load(example("yaml"))
    write_poni(folder / "geometry.poni", FRAMES.shape[1:])
    config["analyses"] |= {"stats": {}, "hit": HIT, "some": {"type": "image", "every": 2}}
    config["control"] = free_http_address()
    config["input"] = {"endpoints": [free_address(), free_address()], "end_wait": 0.1}
    config["output"]["push"] = None
    with Daemon(folder, read_results=False, **config) as running:
        running.eiger, running.own = config["input"]["endpoints"]
        yield running


def test_the_page_s_step_scan_and_fly_scan_with_the_tickit_eiger(daemon, tmp_path):
    frames = np.random.default_rng(5).poisson(20, (8, *FRAMES.shape[1:])).astype("uint16")
    with running_eiger(tmp_path, frames, stream_legacy_port=daemon.eiger) as (put, addresses):
        put("stream/config/format", "legacy")
        daemon.status(lambda status: status["connections"][0]["connected"])
        code = example("python").replace("127.0.0.1:8561", daemon.config["control"])
        exec(code.replace("//eiger", addresses["port"].removeprefix("tcp:")), names := {})

    documents = names["documents"]
    step, fly = read_back(documents)
    for run, sent in ((step, frames[:3]), (fly, frames[3:])):
        assert run.keys() == {"eiger", "eiger-iq-intensity"}
        np.testing.assert_array_equal(run["eiger"], sent[:, None])
    assert [one["data"]["motor"] for name, one in documents if name == "event"] == [0, 0.5, 1]

    resources = [one for name, one in documents if name == "stream_resource" and "axes" in one["parameters"]]
    assert [file_of(one) for one in resources] == [
        daemon.folder / f"visit/lab6/run_{number}.nxs" for number in (1, 2, 3, 4)
    ]
    with h5py.File(file_of(resources[-1])) as file:
        radial = file[resources[-1]["parameters"]["axes"]["radial"]][...]
    result = {
        "intensity": np.concatenate([run["eiger-iq-intensity"][:, 0] for run in (step, fly)]),
        "sigma": np.concatenate([ingestd.open(file_of(one)).result("iq")["sigma"] for one in resources]),
        "radial": radial,
    }
    assert_agrees(result, daemon.folder / "geometry.poni", frames, valid_pixels(frames), {"bins": 100})


class Exposures(DetectorTriggerLogic):
    count = 0

    async def prepare_internal(self, num, livetime, deadtime):
        self.count = num

    async def prepare_edge(self, num, livetime):
        self.count = num


class Bench(DetectorAcquireLogic):
    """A detector whose series s starts at FRAMES[s], and a RunEngine. `spoil` changes what is sent."""

    def __init__(self, daemon, sender, numbers, engine):
        self.daemon, self.sender, self._numbers, self.engine = daemon, sender, numbers, engine
        self.exposures, self.documents, self.armings = Exposures(), [], 0
        self.spoil, self.options = lambda messages: messages, {}

    def device(self, data=("frames", "stats.sum"), **options):
        address = self.daemon.config["control"]
        return Ingestd(address, self.exposures, self, data=data, name="det", **options)

    async def start_acquiring(self):
        frames, self.armings = np.roll(FRAMES, -self.armings, axis=0), self.armings + 1
        options = {"count": self.exposures.count, "format": "dectris-v1", "frames": frames} | self.options
        self.send(self.spoil(list(stream_of(next(self._numbers), **options).messages())))

    def send(self, messages):
        for message in messages:
            self.sender.send_multipart(message)

    async def wait_for_idle(self):
        pass

    async def ensure_stopped(self):
        pass

    def run(self, plan):
        self.engine(plan, lambda *named: self.documents.append(named))
        return read_back(self.documents)[-1]

    def failure(self, plan):
        """The cause. Nothing may be left prepared."""
        with pytest.raises((FailedStatus, SeriesError)) as caught:
            self.run(plan)
        assert self.daemon.status()["prepared"]["waiting"] == []
        return str(caught.value.__cause__ or caught.value)

    @property
    def last_run(self):
        return read_back(self.documents)[-1]


@pytest.fixture(scope="module")
def sender(daemon):
    socket = daemon.socket(zmq.PUSH)
    socket.bind(daemon.own)
    return socket


@pytest.fixture(scope="module")
def engine():
    return RunEngine(context_managers=[])


@pytest.fixture
def bench(daemon, sender, series_numbers, engine):
    return Bench(daemon, sender, series_numbers, engine)


def in_run(device, plan):
    return bpp.stage_wrapper(bpp.run_wrapper(plan), [device])


def fly(device, events, rounds=1, collect_each=True, **info):
    def plan():
        for number in range(rounds):
            yield from bps.prepare(device, TriggerInfo(number_of_events=events, **info), wait=True)
            if not number:
                yield from bps.declare_stream(device, name="primary", collect=True)
            yield from bps.kickoff(device, wait=True)
            yield from bps.complete(device, wait=True)
            if collect_each or number == rounds - 1:
                yield from bps.collect(device)

    return in_run(device, plan())


def test_rows_of_a_grid_with_two_frames_an_event_and_external_triggers(bench):
    device = bench.device(layouts=LAYOUTS)
    device.metadata = {"proposal": 7}
    run = bench.run(fly(device, 3, rounds=2, collections_per_event=2, trigger=DetectorTrigger.EXTERNAL_EDGE))
    sent = np.r_[0:6, 1:7].reshape(6, 2)
    np.testing.assert_array_equal(run["det"], FRAMES[sent])
    np.testing.assert_array_equal(run["det-stats-sum"], SUMS[sent])
    resource = [one for name, one in bench.documents if name == "stream_resource"][-1]
    assert ingestd.open(file_of(resource)).metadata["proposal"] == 7


def test_a_step_scan_that_is_armed_ahead_for_external_triggers(bench, daemon):
    device, send = bench.device(), bench.start_acquiring

    async def only_arm():
        bench.start_acquiring = send

    def plan():
        yield from bps.prepare(device, TriggerInfo(trigger=DetectorTrigger.EXTERNAL_EDGE), wait=True)
        assert len(daemon.status()["prepared"]["waiting"]) == 1
        for _ in range(2):
            yield from bps.trigger_and_read([device])

    bench.start_acquiring = only_arm
    np.testing.assert_array_equal(bench.run(in_run(device, plan()))["det"][:, 0], FRAMES[:2])
    assert daemon.status()["prepared"]["waiting"] == []


def test_collecting_in_step_with_a_slower_detector(bench):
    device = bench.device(layouts=LAYOUTS)

    async def collect():
        await device.stage()
        await device.prepare(TriggerInfo(number_of_events=5))
        await device.kickoff()
        await device.complete()
        return [[named async for named in device.collect_asset_docs(index)] for index in (0, 2, 2, 5)]

    parts = asyncio.run(collect())
    assert [[one.get("indices") for _, one in part] for part in parts] == [
        [],
        [None, None, *[{"start": 0, "stop": 2}] * 2],
        [],
        [{"start": 2, "stop": 5}] * 2,
    ]


def test_each_channel_has_keys_of_its_own(bench):
    bench.options = {"format": "dectris-v2", "channels": ["low", "high"]}
    assert "has the channels" in bench.failure(bp.count([bench.device()]))
    assert "no channel 'mid'" in bench.failure(bp.count([bench.device(channels=["mid"])]))
    run = bench.run(bp.count([bench.device(channels=["high", "low"])]))
    for channel, sent in (("low", 2), ("high", 3)):
        np.testing.assert_array_equal(run[f"det-{channel}"], [[FRAMES[sent]]])
        assert run[f"det-{channel}-stats-sum"].tolist() == [[SUMS[sent]]]


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda sent: sent[:2] + sent[3:], "incomplete (1 missing). What there is of it is in /"),
        (lambda sent: [*sent[:2], spoiled(sent[2]), *sent[3:]], "incomplete (1 corrupt)"),
        (lambda sent: [*sent[:3], *sent[2:]], "1 frame numbers came twice"),
    ],
)
def test_a_fly_scan_with_a_bad_frame_gives_no_documents(bench, spoil, cause):
    bench.spoil = spoil
    assert cause in bench.failure(fly(bench.device(layouts=LAYOUTS), 4))
    assert not any(name.startswith("stream_") for name, _ in bench.documents)


def test_the_points_before_a_lost_frame_keep_their_documents(bench):
    bench.spoil = lambda sent: sent if bench.armings < 3 else [sent[0], sent[2]]
    assert "1 missing" in bench.failure(bp.count([bench.device()], 4))
    np.testing.assert_array_equal(bench.last_run["det"][:, 0], FRAMES[:2])


def test_a_point_that_is_triggered_again_has_only_its_last_series(bench):
    device = bench.device()

    def plan():
        yield from bps.trigger(device, wait=True)
        yield from bps.trigger(device)  # as when a paused plan resumes, this is still under way
        yield from bps.sleep(0.01)
        yield from bps.trigger_and_read([device])
        yield from bps.create()
        yield from bps.read(device)

    assert "no new series for this event" in bench.failure(in_run(device, plan()))
    np.testing.assert_array_equal(bench.last_run["det"][:, 0], FRAMES[2:3])


def test_hits_only_gives_every_frame_s_results_and_refuses_the_frames(bench):
    device, only_hits = bench.device(layouts=LAYOUTS), {"output": {"files": {"frames": "hit.sum"}}}
    device.settings = only_hits
    assert "only frames with hit.sum are kept" in bench.failure(fly(device, 7))
    device = bench.device(["stats.sum"], layouts=LAYOUTS)
    device.settings = only_hits
    assert bench.run(fly(device, 7))["det-stats-sum"][:, 0].tolist() == np.roll(SUMS, -1).tolist()


@pytest.mark.parametrize(
    ("what", "cause"),
    [
        ("some.image", "some.image has rows for 2 of its 4 frames"),
        ("iq.radial", "does not have one row for each frame"),
        ("iq.intensities", "did you mean 'iq.intensity'"),
    ],
)
def test_results_without_a_row_for_each_frame(bench, what, cause):
    assert cause in bench.failure(fly(bench.device([what], layouts={what: ((), "f4")}), 4))


def test_what_the_descriptor_says_must_be_true(bench):
    device = bench.device()
    assert "shape of frames is not known before the first series" in bench.failure(fly(device, 2))
    device.layouts.update(LAYOUTS | {"frames": (FRAMES.shape[1:], "uint32")})
    assert "described as ((32, 40), '<u4'), and is ((32, 40), '<u2')" in bench.failure(fly(device, 2))
    np.testing.assert_array_equal(bench.run(fly(device, 2))["det"][:, 0], FRAMES[1:3])
    assert "collect after each complete" in bench.failure(fly(device, 2, rounds=2, collect_each=False))
    bench.options = {"count": 3}
    assert "has 3 frames, and the plan asked for 2" in bench.failure(fly(device, 2))
    assert bench.last_run == {}


def test_an_aborted_scan_closes_its_series_and_the_next_scan_runs(bench, daemon):
    device, before = bench.device(layouts=LAYOUTS), daemon.status()["counters"]["processed"]
    bench.spoil = lambda sent: sent[:3]

    def plan():
        yield from bps.mv(device.file_name, "aborted")
        yield from bps.prepare(device, TriggerInfo(number_of_events=4), wait=True)
        yield from bps.declare_stream(device, name="primary", collect=True)
        yield from bps.kickoff(device, wait=True)
        yield from bps.complete(device)
        daemon.wait_for_counter("processed", before + 2)
        yield from bps.checkpoint()
        yield from bps.pause()

    with pytest.raises(RunEngineInterrupted):
        bench.run(in_run(device, plan()))
    bench.engine.abort()
    assert (bench.documents[-1][1]["exit_status"], bench.last_run) == ("abort", {})
    status = daemon.status(lambda status: not status["files"]["unsaved_series"])
    assert status["last_ledger"]["reason"] == "aborted"
    assert read_master(daemon.folder / "visit/aborted_master.h5").present == [True, True, False, False]

    bench.spoil = lambda sent: sent
    np.testing.assert_array_equal(bench.run(bp.count([device]))["det"], [[FRAMES[1]]])


def test_a_preparation_never_goes_to_another_series(bench, daemon):
    others = ingestd.Control(daemon.config["control"]).prepare("not_ours")
    with pytest.raises(FailedStatus) as caught:
        bench.run(bp.count([bench.device()]))
    assert "prepared earlier" in str(caught.value.__cause__)
    assert (bench.armings, daemon.status()["prepared"]["waiting"]) == (0, [others.id])
    others.abort()

    bench.spoil = lambda _: 1 / 0
    assert "division by zero" in bench.failure(bp.count([bench.device()]))


def test_a_series_that_does_not_end(bench):
    bench.spoil = lambda sent: sent[:-1]
    assert "no end message" in bench.failure(bp.count([bench.device(save_timeout=0.1)]))


def test_a_failed_save(bench, daemon):
    daemon.status(lambda status: not status["files"]["unsaved_series"])
    shutil.rmtree(folder := daemon.folder / "visit")
    try:
        assert "the daemon cannot write" in bench.failure(bp.count([bench.device()]))
    finally:
        folder.mkdir()
    assert bench.last_run == {}


@pytest.mark.parametrize("data", ["frames", [], ["iq"]])
def test_data_that_names_nothing(data):
    with pytest.raises(ValueError, match="`data` is a list"):
        Ingestd("127.0.0.1:1", None, None, data=data)


def test_ingestd_itself_needs_no_ophyd_async():
    code = "import sys, ingestd; ingestd.Control; assert 'ophyd_async' not in sys.modules\n"
    code += "sys.modules['ophyd_async'] = None; import ingestd.bluesky"
    last = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr.splitlines()[
        -1
    ]
    assert "ingestd.bluesky needs ophyd-async: run pip install '.[bluesky]'" in last
