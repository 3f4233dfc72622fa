"""Each fault, made on a live daemon's sockets, must be named on the page with its count and its source."""

import re
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import zmq
from playwright.sync_api import expect

from ingestd.simulator.streams import make_stream
from tests.commands import Command
from tests.formats.senders import SLS_END, sls_message, synchronizer_series
from tests.harness import Daemon
from tests.service.browser import Pages, needs_chromium, numbers_in, trace
from tests.service.browser import browser as browser
from tests.service.test_reload import applied, reload
from tests.service.web import free_http_address

pytestmark = needs_chromium

FRAMES = np.random.default_rng(0).poisson(3, (2, 16, 16)).astype(np.uint16)


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    with Daemon(
        tmp_path_factory.mktemp("banner"),
        http=free_http_address(),
        analyses={"stats": {}},
        input={"end_wait": 0.1, "idle_timeout": 60},
        output={"files": {"folder": "kept", "frames": "none"}},
    ) as running:
        running.source = running.config["input"]["endpoints"][0]
        yield running


@pytest.fixture(scope="module")
def page(browser, daemon):
    with Pages(browser) as pages:
        yield pages.open(daemon)


@pytest.fixture
def stream(series_numbers):
    return make_stream("dectris-v2", FRAMES.copy(), count=1000, series=next(series_numbers))


def says(page, tone, title, detail=""):
    expect(page.locator(f"#verdict.{tone}" if tone else "#verdict[class='']")).to_have_text(
        re.compile(f"^{re.escape(title)}.*{re.escape(detail)}")
    )


def spoil(stream, index):
    payload = stream.frames.payloads[index]
    stream.frames.payloads[index] = payload[:16] + b"\xff" * (len(payload) - 16)


def test_without_a_fault_it_stays_green_at_one_frame_in_five_seconds(daemon, page, series_numbers):
    says(page, "", "Idle", "waiting for frames")
    expect(page.locator("#files-path")).to_have_text(str(daemon.folder / "kept"))
    assert page.locator("#moving").is_hidden()
    number, metadata = next(series_numbers), {"detector_description": "<b>bold</b>"}
    stream = make_stream("dectris-v2", FRAMES, count=3, series=number, metadata=metadata)
    daemon.send([stream.start()])
    says(page, "", "Armed", f"Series {number} has begun, and waits for its first frame from <b>bold</b>")
    daemon.send([stream.image(0)])
    says(page, "good", "Keeping up", "1 of 3 frames")
    titles = page.evaluate_handle(
        """() => {
            const [seen, node] = [new Set(), document.getElementById("verdict-title")];
            setInterval(() => seen.add(node.textContent), 100);
            return seen;
        }"""
    )
    for frame in (1, 2):
        page.wait_for_timeout(5000)
        daemon.send([stream.image(frame)])
    # A machine that is short of CPU may really not answer in time.
    assert set(titles.evaluate("seen => [...seen]")) - {"No answer", "Not processing"} == {"Keeping up"}
    saved = daemon.saved(daemon.run([stream.end()]))
    says(page, "", "Idle", "3 of 3 frames")

    expect(page.locator("#files-path")).to_have_text(f"{Path(saved['files'][0]).with_suffix('')}*")
    [free], unit = numbers_in(text := page.text_content("#files-free")), text.split()[1]
    free_bytes = free * 1024 ** (1 + "KMGTP".index(unit[0]))
    assert free_bytes == pytest.approx(daemon.status()["files"]["free_bytes"], rel=0.2)


def test_a_sender_that_stalls(daemon, page, stream):
    daemon.send([stream.start(), *map(stream.image, range(80))])
    says(page, "warn", "Sender stalled", f"has stopped at 80 of 1,000 frames: nothing from {daemon.source}")
    daemon.run([stream.end()])
    says(page, "bad", "Series incomplete", f"920 missing frames from {daemon.source}")
    assert page.locator("#series-rows td").all_text_contents()[2:7] == [
        "80 of 1,000",
        "920",
        "0",
        "0",
        "missing 80\N{EN DASH}999",
    ]
    expect(page.locator("#lost")).to_have_text("920")


@pytest.mark.parametrize(("spoilt", "count"), [([1], 10), ([0, 1], 20)], ids=["every second", "all"])
def test_corrupt_frames(daemon, page, stream, spoilt, count):
    for index in spoilt:
        spoil(stream, index)
    daemon.send([stream.start(), *map(stream.image, range(20))])
    says(
        page,
        "bad",
        "Frames corrupt",
        f"Series {stream.series}: {count} corrupt frames from {daemon.source} (",
    )
    daemon.run([stream.end()])
    says(page, "bad", "Series incomplete", f"Series {stream.series}: {count} corrupt frames")


def test_every_second_frame_is_never_sent(daemon, page, stream):
    daemon.send([stream.start(), *map(stream.image, range(0, 21, 2))])
    says(page, "bad", "Frames missing", f"Series {stream.series}: 10 missing frames from {daemon.source}")
    daemon.run([stream.end()])


def test_a_silent_module(daemon, page, series_numbers):
    frames = np.ones((2, 6, 8, 8), np.uint16)
    start, *images, end = synchronizer_series(
        frames, lost=[(1, n) for n in range(2, 6)], fileIndex=next(series_numbers)
    )
    daemon.send([start, *images])
    says(page, "bad", "Module silent", "nothing comes for channel 50002, which is 4 frames behind")
    expect(page.locator("#fault-rows")).to_contain_text("4 missing frames in channel 50002")
    daemon.run([end])


def test_damaged_frames_and_the_warnings_of_a_series(daemon, page, series_numbers):
    frame = np.ones((8, 8), np.uint16)
    daemon.send([sls_message(frame, 0), sls_message(frame, 1, completeImage=0)])
    says(page, "bad", "Frames damaged", "1 damaged frame from")
    cells = page.locator("#series-rows td")
    expect(cells.nth(6)).to_have_text("running; 1 damaged; 1 warning")
    expect(page.locator("#warning-rows")).to_contain_text("Series 1: The sender marked frames")
    with Command("status", daemon.config["http"]) as command:
        assert re.search(r"1 damaged, no frame for.*\nWarning +The sender marked", command.finish()[0])
    daemon.run([SLS_END])
    expect(cells.nth(6)).to_have_text("damaged 1; 1 warning")
    expect(page.locator("#warning-rows p")).to_have_count(1)
    daemon.run(make_stream("dectris-v2", FRAMES, series=next(series_numbers)).messages())
    expect(page.locator("#warning-rows p")).to_have_count(0)


def test_a_frozen_daemon(daemon, page):
    daemon.process.send_signal(signal.SIGSTOP)
    try:
        began = time.monotonic()
        says(page, "bad", "No answer", f"Nothing from {daemon.config['http']} for")
        assert time.monotonic() - began < 8, "it must not wait for the request's timeout"
    finally:
        daemon.process.send_signal(signal.SIGCONT)
    expect(page.locator("#verdict-title")).not_to_have_text("No answer")


def test_unreadable_messages(daemon, page):
    daemon.send([[b"no format has this"]] * 25)
    says(page, "bad", "Unreadable messages", f"25 messages from {daemon.source} could not be read")


def test_an_absent_reader_a_reload_and_a_restart(browser, start_daemon):
    sections = {"http": free_http_address(), "analyses": {"stats": {}}, "output": {"queue_size": "1 MiB"}}
    daemon = start_daemon(**sections, read_results=False)
    with Pages(browser) as pages:
        page = pages.open(daemon)
        says(page, "warn", "No reader on output.push", f"Nobody reads {daemon.output['push']}")
        expect(page.locator("#frame .empty")).to_have_text("No frame has come yet")
        page.uncheck("#frame-log")

        applied(reload(daemon, analyses={"later": {"type": "stats"}, "image": {}}))
        daemon.send(make_stream("dectris-v2", np.ones((1, 512, 512), np.uint16), count=20).messages())
        says(page, "bad", "No reader on output.push", "MiB wait. Processing has stopped")
        expect(trace(page, "later: valid").locator(".value")).to_have_text("262,144")
        page.fill("#frame .high", "7")
        page.press("#frame .high", "Enter")
        daemon.connect(zmq.PULL, daemon.output["push"])
        expect(page.locator("#verdict-title")).not_to_contain_text("No reader")

        daemon.process.kill()
        says(page, "bad", "No answer")
        daemon = start_daemon(**sections)
        daemon.run(make_stream("dectris-v2", FRAMES, series=2).messages())
        for _ in ("as it is", "loaded again, as after an upgrade"):
            expect(page.locator("#frame-caption")).to_contain_text("1 of series 2")
            expect(page.locator("#frame-log")).not_to_be_checked()
            expect(page.locator("#frame .high")).to_have_value("7")
            page.reload()
