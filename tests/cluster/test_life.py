"""Workers that die, freeze, are held back, and are given new settings."""

import os
import re
import signal

import numpy as np
import pytest
import zmq
from prometheus_client.parser import text_string_to_metric_families

from ingestd.simulator.streams import make_stream
from tests.cluster.support import Cluster, needs_ray
from tests.commands import Command
from tests.docs.pages import documented_metrics
from tests.harness import wait_until
from tests.peers import InBackground
from tests.service.test_reload import FRAMES, KERNEL, OWN, applied, mask_of_rows, reload, unmasked
from tests.service.web import CHROMIUM, free_http_address, get, get_status

pytestmark = [needs_ray, pytest.mark.timeout(240)]

BOX = {"regions": {"box": {"rect": {"rows": [0, 33], "columns": [0, 47]}}}, "scan": [20, 30]}
ANALYSES = {"stats": {}, "image": {}, "accumulate": {}, "regions": BOX}
MASK = mask_of_rows(3)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, is_isolated):
    with Cluster(
        tmp_path_factory.mktemp("cluster"),
        2,
        analyses=ANALYSES,
        http=free_http_address(),
        output={"queue_size": "64 KiB"},
        input={"idle_timeout": 0.5},
        device_timeout=10,
        read_results=False,
    ) as running:
        yield running


def numbers_in(ranges):
    return {number for first, last in ranges for number in range(first, last + 1)}


def read(cluster):
    if cluster.reader is None:
        cluster.reader = cluster.connect(zmq.PULL, cluster.output["push"])


def stop_reading(cluster):
    if cluster.reader is not None:
        cluster.reader.close()
        cluster.reader = None
    cluster.status(lambda status: not status["readers"]["push"])


def test_a_killed_worker_rejoins_and_what_it_held_is_missing(cluster, series_numbers):
    stream = make_stream("dectris-v1", FRAMES, series=next(series_numbers), count=600, mask=MASK)
    stop_reading(cluster)
    before = cluster.status()
    victim, received = before["workers"][0], before["counters"]["received"]

    # With no reader the first results fill the output, and the workers hold all frames that follow.
    cluster.send([stream.start(), *map(stream.image, range(2))])
    cluster.wait_for_counter("processed", before["counters"]["processed"] + 2)
    cluster.send(map(stream.image, range(2, 100)))
    cluster.wait_for_counter("processed", before["counters"]["processed"] + 25)
    # Most of the series is still to come, so the pause for the restart cannot pass for a lost end.
    cluster.send(map(stream.image, range(100, 280)))
    cluster.wait_for_counter("received", received + 280)
    os.kill(victim["pid"], signal.SIGKILL)
    restarted = cluster.wait_for_restart(victim)["workers"][0]
    read(cluster)
    outcome = cluster.run([*map(stream.image, range(280, 600)), stream.end()])

    after = cluster.workers()[0]
    lost = after["counters"]["lost"] - victim["counters"]["lost"]
    assert restarted["pid"] != victim["pid"]
    assert after["counters"]["processed"] - restarted["counters"]["processed"] == 160
    stats = outcome.result("stats")
    assert lost >= 90
    assert outcome.counts("missing_count", "received", "processed") == (lost, 600 - lost, 600 - lost)
    assert numbers_in(outcome.ledger["missing"]) == set(range(600)) - set(stats["frame"].tolist())
    assert outcome.counts("complete", "started", "reason") == (False, True, "end")
    # The new process has never seen the start message, and yet applies its mask.
    np.testing.assert_array_equal(stats["sum"], unmasked(stats["frame"], MASK).sum(axis=(1, 2)))

    [(header, arrays)] = outcome.summaries["accumulate"]
    gone = restarted["counters"]["processed"] - victim["counters"]["processed"]
    assert gone > 0
    assert (header["partial"], header["lost_frames"], header["frames"]) == (True, gone, 600 - lost - gone)
    assert arrays["count"].max() == header["frames"]
    [(header, arrays)] = outcome.summaries["regions"]
    assert (header["partial"], header["lost_frames"]) == (False, 0)
    np.testing.assert_array_equal(np.flatnonzero(arrays["measured"]), np.sort(stats["frame"]))
    np.testing.assert_array_equal(arrays["sum"].ravel()[stats["frame"]], stats["sum"])


def test_a_frozen_worker_is_replaced_and_gets_the_settings_of_the_day(cluster, series_numbers):
    read(cluster)
    np.save(cluster.folder / "mask.npy", MASK)
    applied(reload(cluster, corrections={"mask": "mask.npy"}))
    (cluster.folder / "mask.npy").unlink()
    victim = cluster.workers()[1]
    os.kill(victim["pid"], signal.SIGSTOP)
    cluster.wait_for_restart(victim)
    outcome = cluster.run(make_stream("dectris-v2", FRAMES, series=next(series_numbers), count=40).messages())

    assert "worker 1 has been silent for 10 s" in cluster.log
    assert victim["pid"] not in cluster.processes()
    assert outcome.ledger["complete"]
    assert cluster.workers()[1]["counters"]["processed"] == victim["counters"]["processed"] + 20
    np.testing.assert_array_equal(outcome.summary("accumulate")["sum"], unmasked(range(40), MASK).sum(axis=0))
    applied(reload(cluster))


def test_a_series_whose_end_went_with_a_worker_closes_and_one_that_pauses_does_not(cluster, series_numbers):
    def kill_a_worker_after(frame_count, worker):
        # All frames go before the kill. If the restarted worker were dealt one, the daemon would know
        # that the series went on, and so that its end did not go to the dead process.
        stream = make_stream("dectris-v2", FRAMES, series=next(series_numbers), count=100)
        before = cluster.status()
        cluster.send([stream.start(), *map(stream.image, range(frame_count))])
        cluster.wait_for_counter("processed", before["counters"]["processed"] + frame_count)
        os.kill(before["workers"][worker]["pid"], signal.SIGKILL)
        return stream, before["workers"][worker]

    read(cluster)
    # With 90 frames to come, silence for three times `idle_timeout` is only a pause.
    stream, victim = kill_a_worker_after(10, worker=0)
    down = cluster.status(lambda status: status["workers"][0]["state"] == "down")
    assert cluster.status(lambda status: status["uptime_s"] > down["uptime_s"] + 1.5)["open_series"] == 1
    cluster.wait_for_restart(victim)
    outcome = cluster.run([*map(stream.image, range(10, 100)), stream.end()])
    assert outcome.counts("processed", "missing", "reason") == (100, [], "end")

    # With one frame to come, that frame and the end may both have gone to the dead worker.
    _, victim = kill_a_worker_after(99, worker=1)
    outcome = cluster.next_outcome()
    assert outcome.counts("processed", "missing", "reason", "complete") == (99, [[99, 99]], "timeout", False)
    cluster.wait_for_restart(victim)


def test_a_reload_takes_effect_on_all_workers_or_on_none(cluster, series_numbers):
    read(cluster)
    stream = make_stream("dectris-v2", FRAMES, series=next(series_numbers), count=30)
    before = cluster.status()
    cluster.send([stream.start(), *map(stream.image, range(10))])
    cluster.wait_for_counter("processed", before["counters"]["processed"] + 10)

    (cluster.folder / "own.cl").write_text(KERNEL % "nothing")
    refused = reload(cluster, analyses=ANALYSES | OWN)
    assert (refused["last_reload"]["outcome"], refused["config"]) == ("refused", before["config"])
    assert f" {cluster.folder}/own.cl does not compile" in refused["last_reload"]["error"]

    np.save(cluster.folder / "mask.npy", MASK)
    masks = {before["config"]: (range(10), mask_of_rows(0))}
    old_summaries = cluster.subscriber("summary/accumulate/")
    cluster.status(lambda status: status["readers"]["publish"] == 2)
    masks[applied(reload(cluster, corrections={"mask": "mask.npy"}))] = range(10, 30), MASK
    assert cluster.receive(old_summaries)[1]["config"] == before["config"]
    outcome = cluster.run([*map(stream.image, range(10, 30)), stream.end()])

    assert outcome.ledger["complete"]
    assert [header["config"] for header, _ in outcome.summaries["accumulate"]] == list(masks)
    for header, arrays in outcome.summaries["accumulate"]:
        numbers, mask = masks[header["config"]]
        assert (header["frames"], header["partial"], header["lost_frames"]) == (len(numbers), True, 0)
        np.testing.assert_array_equal(arrays["sum"], unmasked(numbers, mask).sum(axis=0))
    for header, arrays in outcome.results["stats"]:
        numbers, mask = masks[header["config"]]
        assert set(arrays["frame"].tolist()) <= set(numbers)
        np.testing.assert_array_equal(arrays["sum"], unmasked(arrays["frame"], mask).sum(axis=(1, 2)))
    old_summaries.close()
    applied(reload(cluster))


def test_an_absent_reader_holds_the_input_back_and_no_timer_runs_meanwhile(cluster, series_numbers):
    stop_reading(cluster)
    noise = np.random.default_rng(0).integers(0, 1000, (3, 512, 512), np.uint16)
    start, *images, end = make_stream(
        "dectris-v2", noise, "none", series=next(series_numbers), count=200
    ).messages()
    address = cluster.config["http"]
    # One result fills the output, so that the rings cannot make room for all the frames.
    processed = cluster.status()["counters"]["processed"]
    cluster.send([start, images.pop(0)])
    cluster.wait_for_counter("processed", processed + 1)
    # The end overtakes the frames, so `end_wait` would close the series.
    with InBackground(cluster.send, [end, *images]):
        held = cluster.status(lambda status: status["ring"]["holding_back"])
        wait_until(lambda: get_status(address)["limit"] == "push", "the limit to be named")
        later = cluster.status(lambda status: status["uptime_s"] > held["uptime_s"] + 2)
        assert later["open_series"] == 1
        read(cluster)
        assert cluster.next_outcome().counts("processed", "complete") == (200, True)


def test_metrics_and_status_have_a_line_for_each_worker(cluster, series_numbers):
    read(cluster)
    cluster.run(make_stream("dectris-v2", FRAMES, series=next(series_numbers), count=20).messages())
    status, address = cluster.status(), cluster.config["http"]

    def samples():
        families = text_string_to_metric_families(get(address, "/metrics").body.decode())
        return {(one.name, *one.labels.values()): one.value for family in families for one in family.samples}

    total = status["counters"]["processed"]
    wait_until(lambda: samples()["ingestd_frames_total", "processed"] == total, "fresh metrics")
    each = [samples()["ingestd_worker_processed_frames_total", worker] for worker in "01"]
    assert each == [worker["counters"]["processed"] for worker in status["workers"]]
    assert sum(each) == total and min(each) >= 10
    assert [samples()["ingestd_worker_up", worker] for worker in "01"] == [1, 1]
    documented = {name for name in documented_metrics() if name.startswith("ingestd_worker")}
    assert documented == {name for name, *_ in samples() if name.startswith("ingestd_worker")}
    assert get(address, "/healthz").status == 200
    with Command("status", address) as command:
        assert re.findall(r"^Worker (\d)", command.finish()[0], re.MULTILINE) == ["0", "1"]


@pytest.mark.skipif(not CHROMIUM, reason="no chromium on PATH, and INGESTD_CHROMIUM names none")
def test_the_dashboard_shows_the_workers_the_last_frame_and_the_whole_scan(cluster, series_numbers):
    from playwright.sync_api import expect, sync_playwright

    read(cluster)
    cluster.run(make_stream("dectris-v2", FRAMES, series=next(series_numbers), count=600).messages())
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu"]).new_page()
        page.goto(f"http://{cluster.config['http']}/")
        expect(page.locator("#worker-rows .label")).to_contain_text(["0 · ", "1 · "], timeout=30_000)
        expect(page.locator("#frame-caption")).to_contain_text(re.compile(r"^\d+ of series"), timeout=30_000)
        expect(page.locator("#maps-caption")).to_contain_text("100%", timeout=30_000)
