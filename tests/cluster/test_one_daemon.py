"""With workers, users get what a single daemon gives."""

import os
import re
import shutil
import signal
import sys

import h5py
import numpy as np
import pytest
import zmq

from ingestd.simulator.frames import make_frames
from ingestd.simulator.geometry import poni_text
from ingestd.simulator.streams import make_stream
from tests.analyses.test_own_analysis import PLUGIN_EXAMPLE, ROOT, example_analyses, finding, install_plugin
from tests.cluster.network import attempts_to_leave, listening_hosts
from tests.cluster.support import Cluster, assert_same, needs_ray
from tests.formats.senders import SLS_END, sls_message
from tests.harness import TIMEOUT_S, Daemon, assert_came_through, free_address, random_frames

pytestmark = [needs_ray, pytest.mark.timeout(300)]

SHAPE = (120, 160)
CRYSTALS = make_frames("crystal", SHAPE, np.uint16, 7)
DETECTORS_MASK = np.random.default_rng(1).random(SHAPE) < 0.1


def acquisitions():
    yield list(make_stream("dectris-v2", CRYSTALS, count=300, mask=DETECTORS_MASK, channels=2).messages())
    # Twice, since the number that tells V1's series apart may repeat.
    for _ in range(2):
        yield list(
            make_stream("dectris-v1", CRYSTALS[::-1], count=60, series=2, mask=DETECTORS_MASK).messages()
        )
    start, *images, end = make_stream("dectris-v1", CRYSTALS, count=40, series=3).messages()
    images[7][2] = images[7][2][:200] + bytes(len(images[7][2]) - 200)
    # The second copy of a frame goes to another worker than the first.
    yield [start, *images[:11], images[10], *images[11:20], *images[22:], end]


ACQUISITIONS = list(acquisitions())


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("calibration")
    (folder / "geometry.poni").write_text(poni_text(SHAPE))
    with h5py.File(folder / "calibration.h5", "w") as file:
        file["entry/mask"] = np.eye(*SHAPE)
        file["entry/weights"] = np.arange(np.prod(SHAPE)).reshape(SHAPE) % 5
    shutil.copy(ROOT / "examples/kernel/photons.cl", folder)
    regions = {
        "ring": {"annulus": {"center": [60, 80], "inner": 10, "outer": 40}},
        "weighted": {"weights": "calibration.h5::/entry/weights"},
    }
    analyses = {
        "stats": {},
        "image": {"every": 3},
        "accumulate": {},
        "azimuthal": {"poni": "geometry.poni", "bins": 50, "maps": {"all": [0, 1000]}},
        "python": {"function": f"{ROOT}/examples/python/brightest.py:analyse", "bin": 4, "every": 2},
        "peaks": {"poni": "geometry.poni"},
        "regions": {"regions": regions, "center_of_mass": True, "scan": [10, 25]},
        "dpc": {"rotation": 30},
    }
    analyses |= example_analyses(ROOT / "examples/kernel/photons.yaml")
    analyses |= example_analyses(PLUGIN_EXAMPLE / "projection.yaml")
    return folder, {
        "analyses": analyses,
        "scan": {"shape": [10, 24], "flyback": 1, "serpentine": True},
        "corrections": {"mask": "calibration.h5::/entry/mask"},
        "env": finding(install_plugin(folder)),
    }


@pytest.fixture(scope="module")
def references(settings):
    folder, sections = settings
    with Daemon(folder, **sections) as daemon:
        return [daemon.run(messages) for messages in ACQUISITIONS]


def test_two_and_three_workers_equal_the_single_daemon(settings, references, is_isolated):
    assert references[-1].counts("corrupt", "duplicate", "missing") == (1, 1, [[20, 21]])
    assert references[0].result("peaks", "threshold_1")["count"].any()
    folder, sections = settings
    sent = [message for messages in ACQUISITIONS for message in messages]
    for workers, number in ((2, signal.SIGTERM), (3, signal.SIGINT)):
        forward = [free_address() for _ in range(workers)]
        command = ["setsid", sys.executable, "-m", "ingestd"]
        with Cluster(folder, workers, command=command, output={"forward": forward}, **sections) as cluster:
            writers = [cluster.connect(zmq.PULL, address, rcvhwm=0) for address in forward]
            for messages, reference in zip(ACQUISITIONS, references, strict=True):
                assert_same(cluster.run(messages), reference)

            status = cluster.status(lambda status: status["counters"]["forwarded"] == len(sent))
            assert all(worker["counters"]["processed"] > 100 for worker in status["workers"])
            assert [worker["forward"] for worker in status["workers"]] == [[address] for address in forward]
            forwarded = [
                writer.recv_multipart()
                for writer, worker in zip(writers, status["workers"], strict=True)
                for _ in range(worker["counters"]["forwarded"])
            ]
            assert sorted(forwarded) == sorted(sent)
            if is_isolated:
                assert listening_hosts() == {"127.0.0.1"}
                assert attempts_to_leave() == 0

            # A stop in mid-series. The second is a terminal's, to the whole group, and finds a worker frozen.
            start, *images, _ = make_stream("dectris-v2", CRYSTALS, count=50, series=9).messages()
            cluster.send([start, *images[:30]])
            cluster.wait_for_counter("processed", status["counters"]["processed"] + 30)
            with cluster.subscriber("progress/") as follower:
                growing = {}
                while not growing.keys() >= {"progress/accumulate/", "progress/dpc/"}:
                    topic, header, growing[topic] = cluster.receive(follower)
                    assert header["frames"] == 30
            assert growing["progress/accumulate/"]["count"].max() == 30
            [entry] = cluster.status()["series"]
            assert [entry[key] for key in ("series", "expected", "processed")] == [9, 50, 30]
            assert entry["metadata"]["series_id"] == 9
            assert cluster.log.count("output.forward: a reader has connected") == workers
            assert {worker["pid"] for worker in status["workers"]} < cluster.processes().keys()
            if workers == 3:
                os.kill(status["workers"][0]["pid"], signal.SIGSTOP)
            (os.killpg if number == signal.SIGINT else os.kill)(cluster.process.pid, number)
            outcome = cluster.next_outcome()
            assert outcome.counts("processed", "missing", "reason") == (30, [[30, 49]], "shutdown")
            [(header, arrays)] = outcome.summaries["accumulate"]
            assert (arrays["count"].max(), header["lost_frames"]) == ((30, 0) if workers == 2 else (20, 10))
            assert cluster.process.wait(TIMEOUT_S) == 0
            assert cluster.processes() == {}
            assert all(
                re.match(
                    r"\S+ \S+ (INFO|WARNING|ERROR worker 0 did not stop in time)|\d+ warnings? gen", line
                )
                for line in cluster.log.splitlines()
            )


def test_the_ports_of_a_sub_source_are_shared_out_and_keep_their_channels(tmp_path):
    frames = random_frames((16, 24), "uint16", 5)
    endpoints = [f"ipc://{tmp_path}/{port}" for port in range(3)]
    with Cluster(tmp_path, 2, input={"endpoints": endpoints, "socket": "sub"}) as cluster:
        ports = [cluster.socket(zmq.XPUB) for _ in endpoints]
        for port, endpoint in zip(ports, endpoints, strict=True):
            port.bind(endpoint)
            assert port.recv() == b"\x01"
        status = cluster.status(lambda status: all(one["connected"] for one in status["connections"]))
        assert [(one["worker"], one["endpoint"][-1]) for one in status["connections"]] == [
            (0, "0"),
            (0, "2"),
            (1, "1"),
        ]
        for port, stream in zip(ports, make_stream("sls", frames, count=40, channels=3).ports(), strict=True):
            for message in stream.messages():
                port.send_multipart(message)
        outcome = cluster.next_outcome()

        assert outcome.counts("processed", "reason") == (120, "end")
        for channel in range(3):
            assert_came_through(outcome, np.roll(frames, -channel, 0), count=40, channel=str(channel))

        # What a worker finds in headers and in pixels reaches the coordinator's ledger and warnings.
        for index, port in enumerate(ports):
            port.send_multipart(sls_message(frames[0], 0, fileIndex=5, completeImage=int(index != 1)))
            port.send_multipart(SLS_END)
        outcome = cluster.next_outcome()
        assert outcome.counts("processed", "damaged", "complete") == (3, [[0, 0]], False)
        assert outcome.start["metadata"]["fileIndex"] == 5
        assert any("frames of channel 1 as incomplete" in text for text in outcome.ledger["warnings"])
        gaps = np.full((1, 16, 24), -1, np.int32)
        for message in make_stream("array", gaps, dialect="stins").messages():
            ports[1].send_multipart(message)
        [warning] = cluster.next_outcome().ledger["warnings"]
        assert "corrections.valid_range: [0, null]" in warning

        # One port's frames show what the silent port and the dead worker's port should have sent.
        os.kill(status["workers"][1]["pid"], signal.SIGKILL)
        cluster.status(lambda status: status["workers"][1]["state"] == "down")
        for message in make_stream("sls", frames, series=2).messages():
            ports[0].send_multipart(message)
        assert cluster.next_outcome().counts("missing_count", "complete") == (10, False)

        # Ray's processes go even with a daemon that cannot end them; `close` waits for that.
        cluster.process.kill()
        cluster.process.wait()
