"""The page's plots in headless Chromium, against a live daemon. What they show is held against NumPy."""

import itertools
import json
from urllib.parse import urlencode

import numpy as np
import pytest
from matplotlib import colormaps
from playwright.sync_api import expect

from ingestd.calibration.poni import load_geometry, quiet_pyfai
from ingestd.simulator.frames import make_frames
from ingestd.simulator.geometry import module_gaps, poni_text
from ingestd.simulator.streams import make_stream
from tests.analyses.peaks_reference import peak_lists
from tests.harness import Daemon, cpu_seconds_by_thread, valid_pixels, wait_until
from tests.service.browser import (
    PORTRAIT,
    TABLET,
    WALL,
    WholeImage,
    colors_of,
    drag,
    needs_chromium,
    numbers_in,
    point_in,
    reading_at,
    resize,
    touch,
    trace,
    until,
    zoom_in,
)
from tests.service.browser import browser as browser
from tests.service.browser import open_page as open_page
from tests.service.test_reload import applied, reload, send_and_wait
from tests.service.web import free_http_address, get, read_panels

pytestmark = needs_chromium

SHAPE, SCAN, BINS, Q_RANGE = (560, 600), (2, 4), 3000, (5, 35)
BOX = np.s_[100:180, 120:260]
LONG_NAMES = [f"annular_dark_field_detector_outer_segment_{letter}" for letter in "AB"]
FRAMES = make_frames("crystal", SHAPE, np.uint16, 8)
"""Those with even numbers are hits."""
VALID = valid_pixels(FRAMES)
COUNTS = np.where(VALID, FRAMES, 0).astype(np.int64)
IMAGES = np.where(VALID, FRAMES, np.nan)
INVALID_COLOR, MARK_COLOR = (0x56, 0x65, 0x7A), (0x4D, 0xF0, 0xE0)
TOKEN = "s3cret"
CHANNEL = "channel=threshold_1"
ONE_MAP = f"{CHANNEL}&maps-choice=maps:roi&map-choice=map:box"


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dashboard")
    (folder / "geometry.poni").write_text(poni_text(SHAPE))
    (folder / "token").write_text(TOKEN)
    regions = {
        "box": {"rect": {"rows": [BOX[0].start, BOX[0].stop], "columns": [BOX[1].start, BOX[1].stop]}},
        LONG_NAMES[0]: {"annulus": {"center": [450, 300], "inner": 20, "outer": 50}},
        LONG_NAMES[1]: {"annulus": {"center": [450, 300], "inner": 52, "outer": 56}},
    }
    poni = {"poni": "geometry.poni"}
    analyses = {
        "totals": {"type": "stats"},
        "iq": {"type": "azimuthal", "bins": BINS, "radial_range": list(Q_RANGE), "average": True} | poni,
        "cake": {"type": "azimuthal", "bins": 40, "sectors": 4, "unit": "2th_deg"} | poni,
        "spots": {"type": "peaks"} | poni,
        "roi": {"type": "regions", "regions": regions},
        "total": {"type": "accumulate"},
        "beam": {"type": "dpc"},
        "decay": {"type": "xpcs", "edges": [1, 2, 3], "levels": 1, "window": 1} | poni,
    }
    with Daemon(
        folder,
        http=free_http_address(),
        control={"address": free_http_address(), "token_file": "token"},
        analyses=analyses,
        scan={"shape": list(SCAN)},
        input={"end_wait": 0.1, "frame_fields": {"i0": "i0"}},
    ) as running:
        yield running


def stream_of(number, frames=FRAMES, **options):
    return make_stream("dectris-v2", frames, series=number, appendix=lambda n: {"i0": 100 + n}, **options)


def frame_plot(page):
    return page.locator("#frame .plot")


def assert_reads(page, point, image, readout="#frame-pointer"):
    """The reading must name the pixels that it is of, and say so if it is their mean. Returns the first."""
    text = reading_at(page, point, readout)
    places, _, value = text.partition(": ")
    if text.startswith("mean of rows"):
        top, bottom, left, right = map(int, numbers_in(places))
    else:
        top, left = bottom, right = list(map(int, numbers_in(places)))
    pixels = image[top : bottom + 1, left : right + 1]
    expected = [] if np.isnan(pixels).all() else [np.nanmean(pixels)]
    assert numbers_in(value) == pytest.approx(expected, rel=1e-4), text
    return top, left


def assert_shows(page, image):
    whole = WholeImage(frame_plot(page), SHAPE)
    for place in np.random.default_rng(0).integers(20, np.subtract(SHAPE, 20), (4, 2)):
        assert np.abs(place - assert_reads(page, whole.point(*place), image)).max() < 5
    return whole


def test_a_page_opened_after_a_series_shows_its_results(daemon, open_page, series_numbers):
    number, last = next(series_numbers), 6
    outcome = daemon.run(stream_of(number, count=last + 1).messages())
    page = open_page(daemon, "maps-choice=maps:roi")
    expect(page.locator("#frame-caption")).to_contain_text(f"{last} of series {number}")
    expect(page.locator("#frame-facts")).to_contain_text("means of 2 \N{MULTIPLICATION SIGN} 2")

    whole, spots, screen = (
        assert_shows(page, IMAGES[last]),
        peak_lists(outcome.result("spots")),
        colors_of(page),
    )
    expect(page.locator("#frame-peaks")).to_have_text(f"{len(spots[last])} peaks, hit")
    marked = [
        np.mean([whole.has(screen, MARK_COLOR, *spot[:2], 7) for spot in spots[at]]) for at in (last, 4)
    ]
    assert marked[0] > 0.9 and marked[1] < 0.6, "only a region's name may cover a spot's circle"
    assert all(whole.has(screen, MARK_COLOR, 140, edge, 2) for edge in (BOX[1].start, BOX[1].stop))
    gap = np.flatnonzero(module_gaps(SHAPE).all(axis=1)).mean()
    assert whole.has(screen, INVALID_COLOR, gap, 50, 0)
    assert reading_at(page, whole.point(gap, 50), "#frame-pointer").endswith("invalid")

    for label, value in [("totals: sum", COUNTS[last].sum()), ("box", COUNTS[last][BOX].sum()), ("i0", 106)]:
        expect(trace(page, label).locator(".value")).to_have_text(f"{value:,}")
    expect(page.locator("#processed")).to_have_text(f"{daemon.status()['counters']['processed']:,}")

    expect(page.locator("#maps-caption")).to_contain_text(f"4 scan of series {number}, 87% measured")
    tile = WholeImage(page.locator(".tile .plot").first, SCAN)
    sums = np.append(COUNTS[:7, *BOX].sum(axis=(1, 2)), np.nan).reshape(SCAN)
    for place in [(0, 1), (1, 2), (1, 3)]:
        assert assert_reads(page, tile.point(*place), sums, "#maps-pointer") == place

    # Each bin is a sixth of a screen pixel wide, and the pointer must still catch the top of a peak.
    with quiet_pyfai():
        q, intensity = load_geometry(daemon.folder / "geometry.poni").integrate1d(
            FRAMES[last], BINS, mask=~VALID[last], radial_range=Q_RANGE, method=("bbox", "csr", "cython")
        )
    highest = pytest.approx([intensity.max(), q[intensity.argmax()]], rel=1e-3)
    assert numbers_in(page.text_content("#curve-peak")) == highest
    plot, rem = (
        page.locator("#curve .plot").first,
        page.evaluate("parseFloat(getComputedStyle(document.body).fontSize)"),
    )
    left, y = point_in(plot, 0, 0.5)
    share = (q[intensity.argmax()] - Q_RANGE[0]) / np.ptp(Q_RANGE)
    peak = left + 4.6 * rem + share * (plot.bounding_box()["width"] - 8.8 * rem), y
    assert numbers_in(reading_at(page, peak, "#curve-pointer")) == highest
    zoom_in(page, point_in(plot, 0.5, 0.5), 8)
    expect(page.locator("#curve-peak")).to_contain_text("in view")
    value, at_q = numbers_in(reading_at(page, point_in(plot, 0.4, 0.5), "#curve-pointer"))
    assert abs(at_q - 20) < 1 and value == pytest.approx(intensity[np.abs(q - at_q).argmin()], rel=1e-3)

    page.select_option("#curve-choice", "cake")
    expect(page.locator("#curve-caption")).to_have_text(f"frame {last} of series {number}, mean of 4 sectors")
    profile = np.nanmean(outcome.result("cake")["intensity"][last], axis=0)
    assert numbers_in(page.text_content("#curve-peak"))[0] == pytest.approx(np.nanmax(profile), rel=1e-3)
    trace(page, "i0").click()
    expect(page.locator("#curve .x-label")).to_have_text("frames ago")
    assert reading_at(page, point_in(plot, 0.99, 0.5), "#curve-pointer").strip() == "frame 6: 106"

    assert_nothing_is_cut(page)


def assert_nothing_is_cut(page):
    """Long names, the q readout and the ledger, on each kind of screen."""
    page.select_option("#curve-choice", "iq")
    is_whole = """nodes => nodes.map(node => {
        const [own, card] = [node, node.closest("section")].map(one => one.getBoundingClientRect());
        return own.width > 0 && own.left >= card.left && own.right <= card.right
            && node.scrollWidth <= node.clientWidth + 1 && node.scrollHeight <= node.clientHeight + 2;
    })"""
    for size in (TABLET, PORTRAIT, WALL):
        resize(page, size)
        plot = page.locator("#curve .plot").first
        plot.scroll_into_view_if_needed()
        until(
            page,
            lambda plot=plot: "q = " in reading_at(page, point_in(plot, 0.5, 0.5), "#curve-pointer"),
            "q",
        )
        names = [
            page.locator(".region, .tile .label, .trace .label").get_by_text(name) for name in LONG_NAMES
        ]
        for shown, count in [
            *zip(names, (3, 3), strict=True),
            (page.locator("#curve-pointer, th:last-child"), 2),
        ]:
            until(
                page,
                lambda shown=shown, count=count: shown.evaluate_all(is_whole) == [True] * count,
                f"{shown}",
            )
        width, height = page.evaluate("[document.body.scrollWidth, document.body.scrollHeight]")
        assert width == size[0] and (height == size[1] or size == PORTRAIT)
        assert page.locator("#series .scroll").evaluate("node => node.scrollWidth <= node.clientWidth")


def test_a_paused_frame_is_zoomed_to_single_pixels_by_mouse_and_touch(daemon, open_page, series_numbers):
    stream = stream_of(number := next(series_numbers), count=12)
    page = open_page(daemon, f"{ONE_MAP}&overlay=off")
    daemon.send([stream.start(), stream.image(0)])
    caption, facts = page.locator("#frame-caption"), page.locator("#frame-facts")
    expect(caption).to_contain_text(f"0 of series {number}")
    page.click("#pause")
    # Another viewer goes on, with more frames than the device holds for pages that are not paused.
    for frame in range(1, 9):
        daemon.send([stream.image(frame + (frame == 8))])
        until(page, lambda frame=frame: int(latest_frame(daemon).get("frame", -1)) >= frame, "the next frame")
    expect(page.locator("#series-rows td").nth(2)).to_have_text("9 of 12")
    expect(caption).to_contain_text(f"0 of series {number}")
    expect(trace(page, "i0").locator(".value")).to_have_text("100")

    brightest = np.unravel_index(np.nanargmax(IMAGES[0, 50:-50, 50:-50]), np.subtract(SHAPE, 100)) + np.array(
        50
    )
    point = WholeImage(frame_plot(page), SHAPE).point(*brightest)
    zoom_in(page, point, 5)
    expect(facts).to_contain_text("single pixels")
    seen = {
        assert_reads(page, np.add(point, shift), IMAGES[0])
        for shift in itertools.product((-25, 0, 25), repeat=2)
    }
    assert len(seen) == 9 and np.abs(np.mean(list(seen), axis=0) - brightest).max() < 2

    # The colour on the screen must be that of the value, between the limits that were typed.
    page.uncheck("#frame-log")
    for end, limit in (("low", -3), ("high", 5)):
        page.fill(f"#frame .{end}", str(limit))
        page.press(f"#frame .{end}", "Enter")

    def has_right_colors():
        screen = colors_of(page)
        for x, y in np.add(point, [(0, 0), (-90, 40), (70, -60), (33, 80)]):
            values = [
                IMAGES[0][assert_reads(page, (x + dx, y + dy), IMAGES[0])] for dx, dy in ((0, 0), (1, 1))
            ]
            colors = 255 * colormaps["inferno"]((np.array(values) + 3) / 8)[:, :3]
            if np.abs(screen[y, x] - colors).max(axis=1).min() > 8:
                return False
        return True

    until(page, has_right_colors, "the colours")

    x, y = middle = point_in(frame_plot(page), 0.5, 0.5)

    def place_at(point):
        return numbers_in(reading_at(page, point, "#frame-pointer"))[:2]

    before = place_at(middle)
    drag(page, middle, (60, 0))
    until(page, lambda: place_at((x + 60, y)) == before, "the pan by mouse")
    touch(page, [(x + 60, y), (x + 60, y + 30), (x + 60, y + 60)])
    until(page, lambda: place_at((x + 60, y + 60)) == before, "the pan by touch")

    page.click("#frame .reset")
    expect(facts).to_contain_text("means of")
    touch(page, *([(x + side * reach, y) for reach in range(20, 200, 10)] for side in (-1, 1)))
    expect(facts).to_contain_text("single pixels")
    page.mouse.move(0, 0)
    page.touchscreen.tap(*middle)
    expect(page.locator("#frame-pointer")).to_contain_text("row ")

    page.click("#pause")
    expect(caption).to_contain_text(f"9 of series {number}")
    assert_reads(page, middle, IMAGES[1])
    daemon.run([stream.end()])


def latest_frame(daemon, kind="frame"):
    panels = read_panels(get(daemon.config["http"], f"/page/live?show={kind}:").body)
    return panels[-1][0]


def test_the_last_hit_and_the_hit_rate_of_a_series_that_nobody_watched(daemon, open_page, series_numbers):
    binned_s = cpu_seconds_by_thread(daemon.process.pid)["preview"]
    daemon.run(stream_of(next(series_numbers), FRAMES[:1], count=3).messages())
    # The hits are frames 2, 12 and 22, each with other spots.
    order = [1, 1, 0, *[1] * 9, 2, *[3] * 9, 4, *[5] * 17]
    stream = stream_of(number := next(series_numbers), count=len(order))
    stream.frames.payloads[:] = [stream.frames.payloads[index] for index in order]
    outcome = daemon.run(stream.messages())
    assert np.flatnonzero(outcome.result("spots")["hit"]).tolist() == [2, 12, 22]
    assert cpu_seconds_by_thread(daemon.process.pid)["preview"] == binned_s

    page = open_page(daemon, f"{ONE_MAP}&frame-choice=hit:")
    expect(page.locator("#frame-caption")).to_contain_text(f"22 of series {number}")
    expect(page.locator("#frame-peaks")).to_have_text(f"{outcome.result('spots')['found'][22]} peaks, hit")
    assert_shows(page, IMAGES[4])
    expect(trace(page, "spots: hit")).to_contain_text("7.5%3 of 40 in this series")

    # A hit is shown though frames without one follow it at once.
    stream = stream_of(number := next(series_numbers), FRAMES[[1, 6, 3, 3, 3]])
    daemon.run(stream.messages())
    expect(page.locator("#frame-caption")).to_contain_text(f"1 of series {number}")
    assert_shows(page, IMAGES[6])
    expect(trace(page, "spots: hit")).to_contain_text("20%1 of 5 in this series")


def test_summaries_are_shown_as_they_grow(daemon, open_page, series_numbers):
    stream = stream_of(number := next(series_numbers))
    page = open_page(
        daemon,
        f"{CHANNEL}&frame-choice=mean:total&curve-choice=average:iq&maps-choice=maps:beam&map-choice=map:phase",
    )
    daemon.send([stream.start(), *map(stream.image, range(4))])
    for caption in ("#frame-caption", "#curve-caption"):
        expect(page.locator(caption)).to_contain_text(f"4 frames of series {number} so far")
    expect(page.locator("#maps-caption")).to_contain_text(f"series {number}, 50% measured")
    assert_shows(page, IMAGES[:4].mean(axis=0))

    outcome = daemon.run([*map(stream.image, range(4, 8)), stream.end()])
    expect(page.locator("#curve-caption")).to_have_text(f"8 frames of series {number}")
    assert numbers_in(page.text_content("#curve-peak"))[0] == pytest.approx(
        np.nanmax(outcome.summary("iq")["intensity"]), rel=1e-4
    )
    expect(page.locator("#maps-caption")).to_contain_text("100% measured")
    tile, phase = page.locator(".tile .plot"), outcome.summary("beam")["phase"]
    point = WholeImage(tile, SCAN).point(1, 2)
    assert assert_reads(page, point, phase, "#maps-pointer") == (1, 2)
    drag(page, point, (-WholeImage(tile, SCAN).zoom, 0))
    until(page, lambda: "column 3" in reading_at(page, point, "#maps-pointer"), "the pan")

    page.select_option("#curve-choice", "g2:decay")
    expect(page.locator("#curve-legend span")).to_have_count(2)
    at_q, g2, sigma, lag = numbers_in(
        reading_at(page, point_in(page.locator("#curve .plot"), 0.5, 0.5), "#curve-pointer").replace("g2", "")
    )
    summary, place = outcome.summary("decay"), (int(lag), int(at_q) - 1)
    assert [g2, sigma] == pytest.approx([summary["g2"][place], summary["sigma"][place]], rel=1e-2)


def test_each_channel_has_its_last_frame_and_its_name_is_no_markup(daemon, open_page, series_numbers):
    number, markup = next(series_numbers), ["<b>bold</b>", "\"'><img src=x>&channel=#"]
    daemon.run(stream_of(number, count=3, channels=markup).messages())
    page = open_page(daemon, ONE_MAP.removeprefix(CHANNEL))
    for offset, channel in enumerate(markup):
        page.select_option("#channel", label=channel)
        expect(trace(page, "totals: sum").locator(".value")).to_have_text(f"{COUNTS[2 + offset].sum():,}")
        expect(page.locator("#frame-peaks")).to_contain_text([", hit", "no hit"][offset])
        expect(page.locator("#frame-caption")).to_contain_text(f"2 of series {number}")
        assert_shows(page, IMAGES[2 + offset])
    assert page.locator("b, img[src=x]").count() == 0


def test_a_dragged_region_applies_as_a_reload_would_and_needs_the_token(daemon, open_page, series_numbers):
    stream = stream_of(next(series_numbers), count=2)
    page = open_page(daemon, ONE_MAP)
    daemon.send([stream.start()])
    send_and_wait(daemon, stream, [0])
    page.check("#move-regions")
    before, outcome = daemon.status()["config"], page.locator("#move-outcome")
    name, zoom = page.locator(".region").first, WholeImage(frame_plot(page), SHAPE).zoom
    home = name.bounding_box()
    drag(page, point_in(name, 0.5, 0.5), (40, 20))
    expect(outcome).to_contain_text("token of control is missing or wrong")
    until(page, lambda: name.bounding_box() == home, "the region to go back")
    assert daemon.status()["config"] == before

    page.fill("#control-token", TOKEN)
    drag(page, point_in(name, 0.5, 0.5), (40, 20))
    expect(outcome).to_contain_text("analyses.roi.regions.box: {rect: {rows: [")
    top, bottom, left, right = map(int, numbers_in(outcome.text_content()))
    assert [top, left] == pytest.approx([100 + 20 / zoom, 120 + 40 / zoom], abs=2)
    assert (bottom - top, right - left) == (80, 140)
    x, y = point_in(page.locator(".handle").nth(3), 0.5, 0.5)
    touch(page, [(x, y), (x + 15, y), (x + 30, y)])
    expect(outcome).to_contain_text(LONG_NAMES[1][:-1])
    assert numbers_in(outcome.text_content())[-1] > 50 + 28 / zoom

    ended = daemon.run([stream.image(1), stream.end()])
    assert ended.result("roi")["sum"][:, 0].tolist() == [
        COUNTS[0][BOX].sum(),
        COUNTS[1, top:bottom, left:right].sum(),
    ]
    moved = ended.ledger["reloads"][-1]["settings"]["analyses"]["roi"]["regions"]["box"]["rect"]
    assert moved == {"rows": [top, bottom], "columns": [left, right]}
    assert ended.summaries["total"][0][0]["frames"] == 2, "other analyses go on"

    prepared = json.loads(ask_control(daemon, "/series", {"settings": {"analyses": {"cake": None}}}).body)
    later = daemon.run(stream_of(next(series_numbers), count=1).messages())
    assert later.start["prepared"]["id"] == prepared["id"]
    assert later.start["settings"]["analyses"]["roi"]["regions"]["box"]["rect"] == moved
    assert applied(reload(daemon)) == before


def ask_control(daemon, path, body, method="POST", **headers):
    headers = {"Authorization": f"Bearer {TOKEN}", "Content-Type": "application/json"} | headers
    return get(daemon.config["control"]["address"], path, method, headers, json.dumps(body))


def test_only_the_daemons_own_page_may_move_a_region_and_it_may_do_nothing_else(daemon):
    move = {"analysis": "roi", "region": "box", "rect": {"rows": [0, 8], "columns": [0, 8]}}
    own, before = f"http://{daemon.config['http']}", daemon.status()["last_reload"]
    port = own.rpartition(":")[2]
    for origin in (f"http://example.org:{port}", "http://127.0.0.1:1", f"{own}0", "null"):
        for method in ("POST", "OPTIONS"):
            answer = ask_control(daemon, "/page/regions", move, method, Origin=origin)
            assert (answer.status, answer.headers["Access-Control-Allow-Origin"]) == (403, None)
    assert [ask_control(daemon, path, {}, Origin=own).status for path in ("/series", "/reload")] == [403, 403]
    assert ask_control(daemon, "/page/regions", move, Origin=own, Authorization="Bearer no").status == 401
    assert get(daemon.config["http"], "/page/regions", "POST").status == 405
    for change, status, cause in [
        ({"region": "none"}, 404, "no region 'none'"),
        ({"analysis": "totals"}, 404, "no region"),
        ({"rect": None}, 400, "exactly one"),
        ({"rect": {"rows": [8, 8], "columns": [0, 8]}}, 400, "holds no pixel"),
        ({"weights": "token"}, 400, "weights"),
    ]:
        answer = ask_control(daemon, "/page/regions", move | change, Origin=own)
        assert answer.status == status and cause in answer.body.decode()
    assert daemon.status()["last_reload"] == before


def test_the_pixels_are_those_of_the_frame_that_is_named_while_batches_are_under_way(daemon, series_numbers):
    stream, seen = stream_of(number := next(series_numbers), count=24), set()

    def has_seen_the_last():
        for kind in ("frame", "hit"):
            if (panel := latest_frame(daemon, kind)).get("series") == str(number):
                window = {"index": 0, "top": 250, "left": 250, "rows": 40, "columns": 50, "bin": 1}
                query = urlencode({"stack": panel["stack"]} | window)
                pixels = np.frombuffer(get(daemon.config["http"], f"/page/image?{query}").body, "<f4")
                frame = int(panel["frame"])
                np.testing.assert_array_equal(pixels, IMAGES[frame % 8, 250:290, 250:300].ravel())
                assert panel["peaks"][0]["hit"] == (frame % 2 == 0)
                seen.add((kind, frame))
        return {("frame", 23), ("hit", 22)} <= seen

    for message in stream.messages():
        daemon.send([message])
        has_seen_the_last()
    wait_until(has_seen_the_last, "the last frame and the last hit")
    daemon.next_outcome()


def test_a_window_must_lie_in_its_image(daemon, series_numbers):
    daemon.run(stream_of(next(series_numbers), count=1).messages())
    stack = wait_until(lambda: latest_frame(daemon).get("stack"), "a frame")

    def status_of(**changes):
        query = {
            "stack": stack,
            "index": 0,
            "top": 558,
            "left": 0,
            "rows": 1,
            "columns": 1,
            "bin": 3,
        } | changes
        return get(daemon.config["http"], f"/page/image?{urlencode(query)}").status

    assert [status_of(), status_of(stack="gone")] == [200, 204]
    wrong = [{"rows": 2}, {"rows": 0}, {"bin": 0}, {"bin": 2**40}, {"left": -1}, {"index": 1}, {"top": "x"}]
    assert [status_of(**change) for change in wrong] == [400] * len(wrong)
