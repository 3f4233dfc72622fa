"""Headless Chromium on a daemon of the test's own, and ways to read and work its page."""

import io
import re

import numpy as np
import pytest
from matplotlib.image import imread
from playwright.sync_api import expect, sync_playwright

from tests.harness import wait_until
from tests.service.web import CHROMIUM

LAPTOP, TABLET, PORTRAIT, WALL = (1366, 768), (1024, 768), (768, 1024), (3840, 2160)
needs_chromium = pytest.mark.skipif(
    not CHROMIUM, reason="no chromium on PATH, and INGESTD_CHROMIUM names none"
)

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu", "--disable-quic"])


class Pages:
    """Any script error, breach of the security policy or request to another address fails the test."""

    def __init__(self, browser):
        self._context = browser.new_context(has_touch=True)
        self._faults = []

    def open(self, daemon, choices="", size=LAPTOP):
        page, faults = self._context.new_page(), self._faults
        control = daemon.config.get("control")
        home = f"http://{daemon.config['http']}/"
        allowed = (home, f"http://{control['address']}/page/regions") if control else home
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("console", lambda line: "Failed to load resource" in line.text or faults.append(line.text))
        page.on("request", lambda request: request.url.startswith(allowed) or faults.append(request.url))
        resize(page, size)
        page.goto(f"{home}?{choices}")
        expect(page.locator("#identity")).to_contain_text("config")
        return page

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._context.close()
        assert self._faults == []


@pytest.fixture
def open_page(browser):
    with Pages(browser) as pages:
        yield pages.open


def resize(page, size):
    page.set_viewport_size({"width": size[0], "height": size[1]})


def until(page, condition, what):
    """Like `wait_until`, at the pace of the page."""
    return wait_until(lambda: condition() or page.wait_for_timeout(50), what, timeout=30)


def trace(page, label):
    return page.locator("#trace-list .trace").filter(has=page.get_by_text(label, exact=True))


def numbers_in(text):
    words = re.findall(r"-?\d[\d,]*(?:\.\d+)?(?:e[+-]\d+)?", text)
    return [float(word.replace(",", "")) for word in words]


def point_in(locator, across, down):
    """In the page's pixels, from shares of an element's size."""
    box = locator.bounding_box()
    return round(box["x"] + across * box["width"]), round(box["y"] + down * box["height"])


def reading_at(page, point, readout):
    page.mouse.move(*map(float, point))
    return page.text_content(readout)


def colors_of(page):
    """The screen, as (y, x, RGB)."""
    return (255 * imread(io.BytesIO(page.screenshot()))[:, :, :3]).round().astype(int)


def drag(page, start, shift):
    page.mouse.move(*start)
    page.mouse.down()
    page.mouse.move(start[0] + shift[0], start[1] + shift[1], steps=2)
    page.mouse.up()


def touch(page, *paths):
    """Each path has the points that one finger passes."""
    session = page.context.new_cdp_session(page)
    for step, points in enumerate(zip(*paths, strict=True)):
        fingers = [{"x": x, "y": y, "id": finger} for finger, (x, y) in enumerate(points)]
        session.send(
            "Input.dispatchTouchEvent",
            {"type": "touchMove" if step else "touchStart", "touchPoints": fingers},
        )
    session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})


def zoom_in(page, point, turns):
    page.mouse.move(*point)
    for _ in range(turns):
        page.mouse.wheel(0, -200)


class WholeImage:
    """Where the pixels of an image that is not zoomed lie on the screen."""

    def __init__(self, plot, shape):
        box = plot.bounding_box()
        self.zoom = min(box["height"] / shape[0], box["width"] / shape[1])
        self._left = box["x"] + (box["width"] - self.zoom * shape[1]) / 2
        self._top = box["y"] + (box["height"] - self.zoom * shape[0]) / 2

    def point(self, row, column):
        return int(self._left + (column + 0.5) * self.zoom), int(self._top + (row + 0.5) * self.zoom)

    def has(self, screen, color, row, column, reach):
        x, y = self.point(row, column)
        near = screen[y - reach : y + reach + 1, x - reach : x + reach + 1]
        return bool((np.abs(near - color).sum(axis=2) < 60).any())
