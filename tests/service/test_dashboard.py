"""The page in headless Chromium, against a live daemon. What it shows is held against NumPy."""

import base64
import re
import signal

import numpy as np
import pytest
import yaml
from playwright.sync_api import expect, sync_playwright

from ingestd.calibration.poni import load_geometry, quiet_pyfai
from ingestd.simulator.frames import make_frames
from ingestd.simulator.geometry import module_gaps, poni_text
from ingestd.simulator.streams import make_stream
from tests.analyses.peaks_reference import peak_lists
from tests.commands import Command
from tests.formats.senders import SLS_END, sls_message
from tests.harness import Daemon, valid_pixels, wait_until
from tests.service.test_reload import applied, reload, scan_analyses, send_and_wait
from tests.service.web import CHROMIUM, free_http_address, get, read_panels

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="no chromium on PATH, and INGESTD_CHROMIUM names none")

SHAPE, BIN, SCAN, BINS, Q_RANGE = (600, 800), 2, (2, 4), 300, (5, 35)
BOX = np.s_[100:180, 120:260]
FRAMES = make_frames("crystal", SHAPE, np.uint16, 8)
VALID = valid_pixels(FRAMES)
COUNTS = np.where(VALID, FRAMES, 0).astype(np.int64)
INVALID_COLOR, MARK_COLOR = (0x56, 0x65, 0x7A), (0x4D, 0xF0, 0xE0)

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dashboard")
    (folder / "geometry.poni").write_text(poni_text(SHAPE))
    box = {"rect": {"rows": [BOX[0].start, BOX[0].stop], "columns": [BOX[1].start, BOX[1].stop]}}
    analyses = {
        "totals": {"type": "stats"},
        "iq": {"type": "azimuthal", "poni": "geometry.poni", "bins": BINS, "radial_range": list(Q_RANGE)},
        "cake": {"type": "azimuthal", "poni": "geometry.poni", "bins": 40, "sectors": 4, "unit": "2th_deg"},
        "spots": {"type": "peaks", "poni": "geometry.poni"},
        "roi": {"type": "regions", "regions": {"box": box}, "scan": list(SCAN)},
    }
    with Daemon(folder, http=free_http_address(), analyses=analyses, input={"end_wait": 0.1}) as running:
        yield running


@pytest.fixture
def open_page(browser):
    """Any script error, breach of the security policy or request to another address fails the test."""
    context = browser.new_context(viewport={"width": 1366, "height": 768})
    faults = []

    def open_page(daemon):
        page, home = context.new_page(), f"http://{daemon.config['http']}/"
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("console", lambda line: "net::ERR_" in line.text or faults.append(line.text))
        page.on("request", lambda request: request.url.startswith(home) or faults.append(request.url))
        page.goto(home)
        return page

    yield open_page
    context.close()
    assert faults == []


def trace(page, label):
    return page.locator(f".trace[title='{label}'] .value")


def numbers_in(text):
    return [float(word.replace(",", "")) for word in re.findall(r"\d[\d,]*(?:\.\d+)?", text)]


def pointer_at(page, canvas, across, down, readout):
    """What the page says of a point on a canvas, given in shares of its size."""
    box = page.locator(canvas).bounding_box()
    page.mouse.move(round(box["x"] + across * box["width"]), round(box["y"] + down * box["height"]))
    return page.text_content(readout)


class FramePlot:
    """The frame as it is drawn, found by its opaque pixels."""

    def __init__(self, page):
        width, encoded = page.locator("#frame-plot").evaluate(
            """canvas => new Promise(resolve => {
                const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
                const reader = new FileReader();
                reader.onload = () => resolve([canvas.width, reader.result.split(",")[1]]);
                reader.readAsDataURL(new Blob([data]));
            })"""
        )
        self.pixels = np.frombuffer(base64.b64decode(encoded), np.uint8).reshape(-1, width, 4).astype(int)
        opaque = self.pixels[:, :, 3] > 127
        middle = opaque[len(opaque) // 2]
        self.left, self.top = middle.argmax(), opaque[:, width // 3].argmax()
        self.zoom = (~middle[self.left :]).argmax() / SHAPE[1]

    def place(self, row, column):
        return self.top + (row + 0.5) * self.zoom, self.left + (column + 0.5) * self.zoom

    def shares(self, row, column):
        y, x = self.place(row, column)
        return x / self.pixels.shape[1], y / self.pixels.shape[0]

    def has(self, color, row, column, reach):
        y, x = map(int, self.place(row, column))
        near = self.pixels[max(0, y - reach) : y + reach + 1, max(0, x - reach) : x + reach + 1, :3]
        return bool((np.abs(near - color).sum(axis=2) < 60).any())

    def share_marked(self, spots):
        return np.mean([self.has(MARK_COLOR, row, column, reach=7) for row, column in spots[:, :2]])


def assert_shows_frame(page, index):
    plot = FramePlot(page)
    for at in np.random.default_rng(index).uniform(20, np.subtract(SHAPE, 20), (12, 2)):
        text = pointer_at(page, "#frame-plot", *plot.shares(*at), "#frame-pointer")
        row, column, *value = numbers_in(text)
        assert np.abs(at - (row, column)).max() < 3 * BIN
        square = np.s_[index, int(row) : int(row) + BIN, int(column) : int(column) + BIN]
        good = FRAMES[square][VALID[square]]
        assert value == (pytest.approx([good.mean()], rel=1e-4) if len(good) else [])
    gap = np.flatnonzero(module_gaps(SHAPE).all(axis=1)).mean()
    assert plot.has(INVALID_COLOR, gap, 100, reach=0)
    assert pointer_at(page, "#frame-plot", *plot.shares(gap, 100), "#frame-pointer").endswith("invalid")
    return plot


def test_a_page_opened_after_a_series_shows_its_results(daemon, open_page, series_numbers):
    number, last = next(series_numbers), 6
    outcome = daemon.run(make_stream("dectris-v2", FRAMES, count=last + 1, series=number).messages())
    page = open_page(daemon)
    expect(page.locator("#frame-caption")).to_contain_text(f"{last} of series {number}")

    plot, spots = assert_shows_frame(page, last), peak_lists(outcome.result("spots"))
    expect(page.locator("#frame-peaks")).to_have_text(f"{len(spots[last])} peaks, hit")
    assert plot.share_marked(spots[last]) > 0.97, "only a region's name may cover one"
    assert plot.share_marked(spots[last - 2]) < 0.5
    assert all(plot.has(MARK_COLOR, 140, edge, reach=2) for edge in (BOX[1].start, BOX[1].stop))

    expect(trace(page, "totals: sum")).to_have_text(f"{COUNTS[last].sum():,}")
    expect(trace(page, "totals: max")).to_have_text(f"{COUNTS[last].max():,}")
    expect(trace(page, "totals: valid")).to_have_text(f"{VALID[last].sum():,}")
    expect(trace(page, "roi: box")).to_have_text(f"{COUNTS[last][BOX].sum():,}")

    with quiet_pyfai():
        q, intensity = load_geometry(daemon.folder / "geometry.poni").integrate1d(
            FRAMES[last], BINS, mask=~VALID[last], radial_range=Q_RANGE, method=("bbox", "csr", "cython")
        )
    highest = [intensity.max(), q[intensity.argmax()]]
    assert numbers_in(page.text_content("#curve-peak")) == pytest.approx(highest, rel=1e-3)
    value, at_q = numbers_in(pointer_at(page, "#curve-plot", 0.4, 0.3, "#curve-pointer"))
    assert value == pytest.approx(intensity[np.abs(q - at_q).argmin()], rel=1e-3)
    page.select_option("#curve-choice", "cake")
    expect(page.locator("#curve-caption")).to_have_text(f"frame {last} of series {number}, mean of 4 sectors")
    profile = np.nanmean(outcome.result("cake")["intensity"][last], axis=0)
    assert numbers_in(page.text_content("#curve-peak"))[0] == pytest.approx(profile.max(), rel=1e-3)

    expect(page.locator("#maps-caption")).to_have_text(
        f"2 \N{MULTIPLICATION SIGN} 4 scan of series {number}, 87% measured"
    )
    seen = set()
    for across, down in [(0.47, 0.15), (0.53, 0.15), (0.47, 0.6), (0.53, 0.6)]:
        row, column, value = numbers_in(pointer_at(page, "#map-grid canvas", across, down, "#maps-caption"))
        seen.add(frame := int(row * SCAN[1] + column))
        assert value == COUNTS[frame][BOX].sum()
    assert seen == {1, 2, 5, 6}

    expect(page.locator("#processed")).to_have_text(f"{daemon.status()['counters']['processed']:,}")
    for size in [(1366, 768), (1920, 1080)]:
        page.set_viewport_size(dict(zip(("width", "height"), size, strict=True)))
        assert tuple(page.evaluate("[document.body.scrollWidth, document.body.scrollHeight]")) == size


def test_it_follows_a_series_and_shows_what_went_wrong(daemon, open_page, series_numbers):
    number, page = next(series_numbers), open_page(daemon)
    stream = make_stream("dectris-v2", FRAMES, series=number)
    cells = page.locator("#series-rows tr").first.locator("td")
    daemon.send([stream.start(), stream.image(0)])
    expect(page.locator("#frame-caption")).to_contain_text(f"0 of series {number}")
    expect(cells.nth(2)).to_have_text("1 of 8")
    expect(cells.last).to_have_text("running")

    page.check("#hits-only")
    daemon.send([stream.image(1)])
    expect(trace(page, "totals: sum")).to_have_text(f"{COUNTS[1].sum():,}")
    expect(page.locator("#frame-peaks")).to_contain_text(", hit")
    page.uncheck("#hits-only")
    expect(page.locator("#frame-caption")).to_contain_text(f"1 of series {number}")
    expect(page.locator("#frame-peaks")).to_contain_text("no hit")
    assert_shows_frame(page, 1)

    daemon.run([*map(stream.image, [5, 6, 7]), stream.end()])
    expect(cells.last).to_have_text("missing 2\N{EN DASH}4")
    assert cells.all_text_contents()[2:6] == ["5 of 8", "3", "0", "0"]
    expect(page.locator("#lost")).to_have_text("3")
    expect(page.locator("#verdict-detail")).to_have_text("The last series is incomplete.")


def test_the_last_series_warnings_are_shown_until_one_without_follows(start_daemon, open_page):
    daemon = start_daemon(http=free_http_address(), input={"connections": 2, "end_wait": 60})
    page, frames = open_page(daemon), np.ones((2, 8, 8), np.uint16)
    for _ in range(2):
        outcome = daemon.run(make_stream("dectris-v1", frames, series=1).messages())
    [warning] = outcome.ledger["warnings"]
    expect(page.locator("#warning-rows p")).to_have_text([f"Series 1: {warning}"])
    expect(page.locator("#series-rows td").nth(6)).to_have_text("complete; 1 warning")
    expect(page.locator("#verdict-detail")).to_have_text("The results have warnings.")
    with Command("status", daemon.config["http"]) as command:
        assert f"Warning      {warning}" in command.finish()[0]

    daemon.run(make_stream("dectris-v2", frames, series=2).messages())
    expect(page.locator("#warnings")).to_be_hidden()


def test_missing_and_damaged_frames_are_shown_while_their_series_runs(start_daemon, open_page):
    daemon = start_daemon(http=free_http_address())
    page, frame = open_page(daemon), np.ones((8, 8), np.uint16)
    daemon.send([sls_message(frame, 0, 16), sls_message(frame, 3, 16, completeImage=0)])
    cells = page.locator("#series-rows td")
    expect(cells.nth(6)).to_have_text("running; 1 damaged; 1 warning")
    expect(cells.nth(3)).to_have_text("2")
    expect(page.locator("#warning-rows")).to_contain_text("as incomplete")
    with Command("status", daemon.config["http"]) as command:
        assert "2 missing, 1 damaged, no frame for" in command.finish()[0]
    daemon.run([SLS_END])
    expect(cells.nth(6)).to_have_text("missing 1\N{EN DASH}2; damaged 3; 1 warning")


def test_channels_and_markup_from_the_detector(daemon, open_page, series_numbers):
    number, page = next(series_numbers), open_page(daemon)
    markup = ["<b>bold</b>", "\"'><img src=x>&channel=#"]
    stream = make_stream(
        "dectris-v2", FRAMES, series=number, channels=markup, metadata={"detector_description": markup[0]}
    )
    expect(page.locator("#identity")).to_contain_text("config")
    daemon.run([stream.start(), *map(stream.image, range(8)), stream.end()])
    expect(page.locator("#verdict-detail")).to_have_text(markup[0])
    for offset, channel in enumerate(markup):
        page.select_option("#channel", label=channel)
        expect(trace(page, "totals: sum")).to_have_text(f"{COUNTS[(7 + offset) % 8].sum():,}")
    assert page.locator("b, img[src=x]").count() == 0


def test_moving_one_region_clears_only_its_own_map(start_daemon, open_page):
    daemon = start_daemon(http=free_http_address(), analyses=scan_analyses(10))
    stream = make_stream("dectris-v2", np.ones((1, 33, 47), np.uint16), count=12)
    page = open_page(daemon)
    daemon.send([stream.start()])
    send_and_wait(daemon, stream, range(5))
    applied(reload(daemon, analyses=scan_analyses(20)))
    daemon.run([*map(stream.image, range(5, 12)), stream.end()])
    expect(page.locator("#maps-caption")).to_contain_text("100%")

    def maps():
        panels = read_panels(get(daemon.config["http"], "/page/live").body)
        return {
            header["name"]: arrays["images"].reshape(-1, 12)
            for header, arrays in panels
            if header.get("kind") == "maps"
        }

    wait_until(lambda: all(np.isfinite(images[:, -1]).all() for images in maps().values()), "the last frame")
    np.testing.assert_array_equal(maps()["steady"], [[470] * 12])
    np.testing.assert_array_equal(maps()["edited"], [[470] * 12, [np.nan] * 5 + [235] * 7])


def test_a_reload_the_limit_and_the_end_of_the_daemon(start_daemon, open_page):
    daemon = start_daemon(http=free_http_address(), output={"queue_size": "1 MiB"}, read_results=False)
    page = open_page(daemon)
    expect(page.locator("#verdict-title")).to_have_text("Idle")
    expect(page.locator("#no-frame")).to_be_visible()

    daemon.config["analyses"] = {"later": {"type": "stats"}, "image": {"type": "image"}}
    daemon.config_file.write_text(yaml.safe_dump(daemon.config, sort_keys=False))
    daemon.process.send_signal(signal.SIGHUP)
    daemon.status(lambda status: status["last_reload"])
    daemon.send(make_stream("dectris-v2", FRAMES, count=20).messages())
    expect(page.locator("#verdict-title")).to_have_text("Falling behind")
    expect(page.locator("#verdict-detail")).to_contain_text("output.push")
    expect(trace(page, "later: valid")).to_have_text(f"{VALID[0].sum():,}")
    expect(page.locator("#no-frame")).to_be_hidden()

    daemon.process.kill()
    expect(page.locator("#verdict-title")).to_have_text("No answer")
