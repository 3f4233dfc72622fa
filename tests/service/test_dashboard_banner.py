"""Each fault, made on a live daemon's sockets, must be named on the page with its count and its source."""

import itertools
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
from tests.service.browser import Pages, needs_chromium, numbers_in, trace
from tests.service.browser import browser as browser
from tests.service.test_reload import applied, reload
from tests.service.web import free_http_address, get

pytestmark = needs_chromium

FRAMES = np.random.default_rng(0).poisson(3, (2, 16, 16)).astype(np.uint16)
CORNER = {"rect": {"rows": [0, 4], "columns": [0, 4]}}
SERIES_NUMBERS = itertools.count(100)


@pytest.mark.timeout(400)
def test_each_fault_is_named(browser, start_daemon):
    """One test, since a fault stays on show for a while, and so the steps must keep their order."""
    daemon = start_daemon(
        http=free_http_address(),
        analyses={"image": {}, "regions": {"regions": {"corner": CORNER}}},
        input={"end_wait": 0.1, "idle_timeout": 60},
        output={"files": {"folder": "kept", "frames": "none"}, "queue_size": "1 MiB"},
    )
    daemon.source = daemon.config["input"]["endpoints"][0]
    with Pages(browser) as pages:
        page = pages.open(daemon)
        one_frame_in_five_seconds_stays_green(daemon, page)
        the_sender_stalls(daemon, page)
        frames_are_corrupt(daemon, page, spoilt=[1], count=10)
        frames_are_corrupt(daemon, page, spoilt=[0, 1], count=20)
        every_second_frame_is_never_sent(daemon, page)
        a_module_is_silent(daemon, page)
        frames_are_damaged_and_the_series_has_a_warning(daemon, page)
        the_daemon_is_frozen(daemon, page)
        push_has_no_reader(daemon, page)
        a_reload_adds_a_python_function(daemon, page)
        messages_are_unreadable(daemon, page)
        the_switches_outlast_a_restart_as_an_assembled_detector(daemon, page, start_daemon)


def long_stream():
    return make_stream("dectris-v2", FRAMES, count=1000, series=next(SERIES_NUMBERS))


def says(page, tone, title, detail=""):
    expect(page.locator(f"#verdict.{tone}" if tone else "#verdict[class='']")).to_have_text(
        re.compile(f"^{re.escape(title)}.*{re.escape(detail)}")
    )


def spoil(stream, index):
    payload = stream.frames.payloads[index]
    stream.frames.payloads[index] = payload[:16] + b"\xff" * (len(payload) - 16)


def one_frame_in_five_seconds_stays_green(daemon, page):
    says(page, "", "Idle", "waiting for frames")
    expect(page.locator("#files-path")).to_have_text(str(daemon.folder / "kept"))
    expect(page.locator("#frame .empty")).to_have_text("No frame has come yet")
    number, metadata = next(SERIES_NUMBERS), {"detector_description": "<b>bold</b>"}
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
    page.wait_for_timeout(5000)
    daemon.send([stream.image(1)])
    page.wait_for_timeout(2500)
    daemon.send([stream.image(2)])
    # A machine that is short of CPU may really not answer in time.
    assert set(titles.evaluate("seen => [...seen]")) - {"No answer", "Not processing"} == {"Keeping up"}
    saved = daemon.saved(daemon.run([stream.end()]))
    says(page, "", "Idle", "3 of 3 frames")
    expect(page.locator(".region")).to_have_text("corner")
    assert page.locator("#moving").is_hidden(), "there is no control"

    expect(page.locator("#files-path")).to_have_text(f"{Path(saved['files'][0]).with_suffix('')}*")
    [free], unit = numbers_in(text := page.text_content("#files-free")), text.split()[1]
    free_bytes = free * 1024 ** (1 + "KMGTP".index(unit[0]))
    assert free_bytes == pytest.approx(daemon.status()["files"]["free_bytes"], rel=0.2)


def the_sender_stalls(daemon, page):
    stream = long_stream()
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


def frames_are_corrupt(daemon, page, spoilt, count):
    stream = long_stream()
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


def every_second_frame_is_never_sent(daemon, page):
    stream = long_stream()
    daemon.send([stream.start(), *map(stream.image, range(0, 21, 2))])
    says(page, "bad", "Frames missing", f"Series {stream.series}: 10 missing frames from {daemon.source}")
    daemon.run([stream.end()])


def a_module_is_silent(daemon, page):
    frames = np.ones((2, 6, 8, 8), np.uint16)
    start, *images, end = synchronizer_series(
        frames, lost=[(1, n) for n in range(2, 6)], fileIndex=next(SERIES_NUMBERS)
    )
    daemon.send([start, *images])
    says(page, "bad", "Module silent", "nothing comes for channel 50002, which is 4 frames behind")
    expect(page.locator("#fault-rows")).to_contain_text("4 missing frames in channel 50002")
    daemon.run([end])


def frames_are_damaged_and_the_series_has_a_warning(daemon, page):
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
    daemon.run(make_stream("dectris-v2", FRAMES, series=next(SERIES_NUMBERS)).messages())
    expect(page.locator("#warning-rows p")).to_have_count(0)


def the_daemon_is_frozen(daemon, page):
    daemon.process.send_signal(signal.SIGSTOP)
    try:
        began = time.monotonic()
        says(page, "bad", "No answer", f"Nothing from {daemon.config['http']} for")
        assert time.monotonic() - began < 8, "it must not wait for the request's timeout"
    finally:
        daemon.process.send_signal(signal.SIGCONT)
    expect(page.locator("#verdict-title")).not_to_have_text("No answer")


def push_has_no_reader(daemon, page):
    daemon.saved(daemon.run(make_stream("dectris-v2", FRAMES, series=next(SERIES_NUMBERS)).messages()))
    daemon.reader.close()
    says(page, "warn", "No reader on output.push", f"Nobody reads {daemon.output['push']}")
    frames = np.ones((1, 512, 512), np.uint16)
    daemon.send(make_stream("dectris-v2", frames, count=20, series=next(SERIES_NUMBERS)).messages())
    says(page, "bad", "No reader on output.push", "MiB wait. Processing has stopped")
    daemon.reader = daemon.connect(zmq.PULL, daemon.output["push"])
    assert daemon.next_outcome().ledger["complete"]
    expect(page.locator("#verdict-title")).not_to_contain_text("No reader")


def a_reload_adds_a_python_function(daemon, page):
    (daemon.folder / "mine.py").write_text("def analyse(batch): return {'top': batch.pixels.max((1, 2))}")
    applied(reload(daemon, analyses={"mine": {"type": "python", "function": "mine.py:analyse"}}))
    daemon.run(make_stream("dectris-v2", FRAMES, series=next(SERIES_NUMBERS)).messages())
    expect(trace(page, "mine: top").locator(".value")).to_have_text(str(FRAMES[1].max()))
    expect(page.locator("#trace-list .trace")).to_have_count(1)


def messages_are_unreadable(daemon, page):
    daemon.send([[b"no format has this"]] * 25)
    says(page, "bad", "Unreadable messages", f"25 messages from {daemon.source} could not be read")


def the_switches_outlast_a_restart_as_an_assembled_detector(daemon, page, start_daemon):
    daemon.run(make_stream("dectris-v2", FRAMES, series=1).messages())
    page.uncheck("#frame-log")
    page.fill("#frame .high", "7")
    page.press("#frame .high", "Enter")
    daemon.process.kill()
    says(page, "bad", "No answer")

    sections = {"analyses": {"stats": {}}, "detector": {"modules": "auto"}, "input": {"idle_timeout": 60}}
    daemon = start_daemon(http=daemon.config["http"], control=free_http_address(), **sections)
    modules, rows = np.ones((2, 4, 16, 16), np.uint16), [{"row": row, "column": 0} for row in (0, 1)]
    daemon.send(synchronizer_series(modules, lost=[(1, 2), (1, 3)], headers=rows)[:-1])
    says(page, "bad", "Module silent", "channel 50002, which is 2 frames behind")
    # After an upgrade, the page loads itself again.
    for step in (lambda: None, page.reload):
        step()
        expect(page.locator("#frame-caption")).to_contain_text("3 of series 7")
        expect(page.locator("#frame-log")).not_to_be_checked()
        expect(page.locator("#frame .high")).to_have_value("7")

    # Without a token, a page whose own name resolves to this host must not pass for the dashboard.
    port = daemon.config["http"].rpartition(":")[2]
    for host, status in (("example.org", 403), ("localhost", 400)):
        headers = {"Host": f"{host}:1", "Origin": f"http://{host}:{port}"}
        assert get(daemon.config["control"], "/page/regions", "POST", headers).status == status
