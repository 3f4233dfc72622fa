"""An analysis that raises costs only itself."""

import os
from pathlib import Path

import numpy as np
import zmq

from ingestd.simulator.streams import make_stream
from tests.harness import free_address, random_frames

RESULT_PLACES = ["select", "enqueue", "arrays", "wrong rows", "no array"]
PLACES = ["prepare", "begin_series", *RESULT_PLACES, "summary.enqueue", "summary.add", "summary.finish"]
NAMES = {place: place.replace(" ", "_") for place in [*PLACES, "nowhere"]}
ANALYSES = {"total": {"type": "accumulate"}, "stats": {}} | {
    name: {"type": "failing", "place": place} for place, name in NAMES.items()
}


def install_plugin(folder):
    """Returns the environment in which it is found."""
    info = folder / "site" / "failing-1.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Name: failing\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "[ingestd.analyses]\nfailing = tests.live.failing_plugin:Failing\n"
    )
    paths = [info.parent, Path(__file__).parents[2], os.environ.get("PYTHONPATH", "")]
    return {"PYTHONPATH": os.pathsep.join(map(str, paths))}


def check_that_failures_are_contained(daemon):
    frames = random_frames((5, 12), "uint16", 8) % 100
    start, *images, end = make_stream("dectris-v2", frames).messages()
    daemon.send([start, *images[:4]])
    daemon.wait_for_counter("processed", 4)
    outcome = daemon.run([*images[4:], end])

    assert outcome.counts("processed", "dropped", "complete") == (8, 0, False)
    assert sorted(outcome.ledger["failed_analyses"]) == sorted(NAMES[place] for place in PLACES)
    warnings = dict(zip(outcome.ledger["failed_analyses"], outcome.ledger["warnings"], strict=True))
    assert "ValueError: a mistake in arrays" in warnings["arrays"]
    assert "failing_plugin.py:" in warnings["arrays"]
    assert "has shape" in warnings["wrong_rows"]
    assert "The analysis 'prepare' failed" in daemon.log
    assert daemon.status()["counters"]["failed_analyses"] == len(PLACES)

    # A summary that may lack frames is not published.
    assert outcome.summaries.keys() == {"total", "nowhere"}
    assert outcome.summary("nowhere")["count"] == 8
    np.testing.assert_array_equal(outcome.summary("total")["sum"], frames.sum(axis=0))
    for place, name in {**NAMES, "stats": "stats"}.items():
        numbers = sorted(number for _, arrays in outcome.results.get(name, []) for number in arrays["frame"])
        assert numbers == list(range(0 if place == "prepare" else 4 if place in RESULT_PLACES else 8)), place

    later = daemon.run(make_stream("dectris-v2", frames[:, :4], series=2).messages())
    assert later.counts("complete", "failed_analyses", "warnings") == (True, [], [])
    assert later.summary("arrays")["count"] == 8


def test_a_plugin_that_raises_anywhere_is_reported_and_all_else_goes_on(start_daemon, tmp_path):
    forward = free_address()
    daemon = start_daemon(analyses=ANALYSES, output={"forward": forward}, env=install_plugin(tmp_path))
    writer = daemon.connect(zmq.PULL, forward)
    check_that_failures_are_contained(daemon)
    assert len([writer.recv_multipart() for _ in range(20)]) == daemon.status()["counters"]["forwarded"]
    assert daemon.stop() == 0
