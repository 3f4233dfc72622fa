"""Summaries are published while they grow, to those who ask for that."""

import itertools
import threading

import numpy as np
import pytest

import ingestd
from ingestd.simulator.streams import make_stream
from tests.harness import TIMEOUT_S, Daemon, random_frames

FRAMES = random_frames((24, 32), "uint16", 12) % 50


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    folder = tmp_path_factory.mktemp("progress")
    np.save(folder / "labels.npy", np.ones(FRAMES.shape[1:], np.int32))
    analyses = {
        "accumulate": {},
        "g2": {"type": "xpcs", "labels": "labels.npy"},
        "regions": {"regions": {"all": {"rect": {"rows": [0, 24], "columns": [0, 32]}}}},
    }
    output = {"files": {"folder": str(folder), "frames": "none"}}
    with Daemon(folder, analyses=analyses, scan={"shape": [3, 4]}, output=output) as running:
        yield running


def test_progress_equals_the_summary_of_the_frames_so_far(daemon):
    start, *images, end = make_stream("dectris-v2", FRAMES, series=1).messages()
    with (
        ingestd.Client(daemon.output["publish"], topics=["progress/accumulate/", "progress/g2"]) as some,
        ingestd.Client(daemon.output["publish"], topics=["", "progress"]) as follower,
        ingestd.Client(daemon.output["publish"]) as plain,
    ):
        daemon.status(lambda status: status["readers"]["publish"] == 4)
        daemon.send([start, *images[:7]])
        growing = {}
        while len(growing) < 3:
            message = follower.receive(TIMEOUT_S)
            if isinstance(message, ingestd.Progress) and message.header["frames"] == 7:
                growing[message.name] = message.arrays
        outcome = daemon.run([*images[7:], end])
        assert {some.receive(TIMEOUT_S).name for _ in range(2)} <= {"accumulate", "g2"}
        seen = itertools.takewhile(
            lambda one: one.topic != "end", iter(lambda: plain.receive(TIMEOUT_S), None)
        )
        assert not any(isinstance(one, ingestd.Progress) for one in seen)

    # Looking changes nothing, and nothing of it reaches the file.
    [saved] = [name for name in daemon.saved(outcome)["files"] if name.endswith(".nxs")]
    np.testing.assert_array_equal(ingestd.open(saved).summary("accumulate")["sum"], FRAMES.sum(axis=0))
    unwatched = daemon.run(make_stream("dectris-v2", FRAMES, series=2).messages())
    cut_short = daemon.run(make_stream("dectris-v2", FRAMES[:7], series=3).messages())
    for name, arrays in growing.items():
        np.testing.assert_equal(outcome.summary(name), unwatched.summary(name))
        np.testing.assert_equal(arrays, cut_short.summary(name))


def test_a_mean_image_is_consistent_while_frames_pour_in(daemon):
    stream = make_stream("dectris-v2", np.full((1, 24, 32), 3, np.uint16), count=10**8, series=4)
    has_seen_enough = threading.Event()

    def pour():
        daemon.send(itertools.takewhile(lambda _: not has_seen_enough.is_set(), stream.messages()))

    with ingestd.Client(daemon.output["publish"], topics="progress/accumulate/") as follower:
        (sender := threading.Thread(target=pour)).start()
        try:
            snapshots = [follower.receive(TIMEOUT_S) for _ in range(2)]
        finally:
            has_seen_enough.set()
            sender.join()
    for snapshot in snapshots:
        frames = snapshot.header["frames"]
        assert frames > 0
        assert (snapshot.arrays["count"] == frames).all()
        assert (snapshot.arrays["sum"] == 3 * frames).all()
    assert daemon.run([stream.end()]).ledger["processed"] >= frames
