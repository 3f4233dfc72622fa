import json
import signal

import numpy as np
import pytest

from tests.commands import Command


def test_lines_for_people(publisher):
    with Command("watch", publisher.endpoint, "--count", 5) as watch:
        publisher.wait_for_reader()
        publisher.start(3, expected=9)
        publisher.result("totals", [0, 1], {"sum": [10, 12], "map": np.full((2, 3), np.nan)}, series=3)
        publisher.seq["result/totals/"] += 2
        publisher.result("totals", [8], {"sum": [2**60], "peaks": np.empty(0)}, series=3)
        publisher.end(6, 3, expected=9, complete=False, missing=[[2, 3], [5, 5]], missing_count=3)
        publisher.status(received=6, dropped=0, late=1)
        output, _ = watch.finish()
    assert [line[9:] for line in output.splitlines()] == [
        "start  series 3  9 frames expected",
        "result/totals/  series 3  channel 0  2 frames 0..1  sum 10..12  map [2x3] nan",
        f"[2 lost] result/totals/  series 3  channel 0  frame 8  sum {2**60}  peaks empty",
        "end  series 3  INCOMPLETE (end)  processed 6 of 9  missing 3 (2..3, 5)",
        "status  idle  connections 1  received 6  late 1",
    ]


def test_an_end_shows_damaged_frames_and_warnings(pusher):
    with Command("watch", pusher.endpoint, "--socket=pull", "--count=1") as watch:
        pusher.end(6, complete=False, damaged=[[1, 2]], damaged_count=2, warnings=["Mind the gap."])
        assert watch.finish()[0].endswith("processed 6 of 6  damaged 2 (1..2)  WARNING: Mind the gap.\n")


def test_json_is_strict(pusher):
    with Command(
        "watch", pusher.endpoint, "--socket=pull", "--json", "--topic=result/", "--count=1"
    ) as watch:
        pusher.start()
        pusher.result("iq", [4], {"intensity": np.float32([[1.5, np.nan]]), "image": np.ones((1, 300, 300))})
        output, _ = watch.finish()
    record = json.loads(output, parse_constant=pytest.fail)
    assert record["topic"] == "result/iq/"
    assert record["arrays"] == {"frame": [4], "time": [0.04], "intensity": [[1.5, None]], "image": None}


def test_a_signal_ends_it_cleanly(publisher):
    with Command("watch", publisher.endpoint) as watch:
        publisher.wait_for_reader()
        watch.send_signal(signal.SIGINT)
        assert watch.finish() == ("", "")


def test_a_closed_pipe_ends_it_quietly(publisher):
    with Command("watch", publisher.endpoint) as watch:
        publisher.wait_for_reader()
        watch.stdout.close()
        publisher.status()
        assert (watch.stderr.read(), watch.wait()) == ("", 0)
