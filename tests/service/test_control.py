"""`control`: preparing series, waiting for them, and who may ask."""

import http.client
import json
import statistics
import time
from contextlib import closing

import h5py
import numpy as np
import pytest
import yaml

import ingestd
from ingestd.simulator.geometry import poni_text
from tests.commands import Command, refusal
from tests.files.kept import FRAMES, HIT, assert_kept, master_of, stream_of
from tests.harness import TIMEOUT_S, Daemon
from tests.service.web import free_http_address

SHAPE = FRAMES.shape[1:]
IQ = {"type": "azimuthal", "poni": "base.poni", "bins": 8, "unit": "2th_deg"}


def write_poni(path, distance):
    lines = [line for line in poni_text(SHAPE).splitlines() if not line.startswith("Distance")]
    path.write_text("\n".join([*lines, f"Distance: {distance}\n"]))


def distance_in(results):
    """By the axis of I(q), and not by what a file says of itself."""
    return 1 / np.tan(np.radians(results["radial"][-1]))


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    folder, address = tmp_path_factory.mktemp("control"), free_http_address()
    write_poni(folder / "base.poni", 1.0)
    sections = {
        "analyses": {"iq": IQ, "hit": HIT},
        "output": {"files": {"folder": "kept"}},
        "control": address,
    }
    with Daemon(folder, input={"end_wait": 0.05}, **sections) as running:
        running.address, running.control = address, ingestd.Control(address)
        running.unit = distance_in(run(running, 1).result("iq"))
        yield running


def run(daemon, number, count=2):
    return daemon.run(stream_of(number, count, format="array", dialect="stins").messages())


def distance_of(daemon, outcome):
    return round(distance_in(outcome.result("iq")) / daemon.unit, 2)


def ask(address, method, path, body=None, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    with closing(http.client.HTTPConnection(address, timeout=TIMEOUT_S)) as connection:
        connection.request(method, path, body if isinstance(body, str | None) else json.dumps(body), headers)
        response = connection.getresponse()
        return response.status, json.loads(response.read())


def test_a_series_goes_from_prepared_to_saved(daemon, series_numbers):
    series = daemon.control.prepare("lyso/run_7", "lysozyme", metadata={"kelvin": 100}, scan=(2, 3))
    assert series.status()["state"] == "prepared"
    with pytest.raises(TimeoutError, match="still prepared"):
        series.wait(0.01)
    run(daemon, next(series_numbers), 6)
    outcome = series.wait(TIMEOUT_S)
    assert (outcome.state, outcome.complete, outcome.ledger["processed"]) == ("saved", True, 6)
    assert master_of(outcome.saved) == daemon.folder / "kept/lyso/run_7_master.h5"
    data = ingestd.open(outcome.files[0])
    assert (data.metadata["kelvin"], data.summary("hit")["sum"].shape[-2:]) == (100, (2, 3))
    with h5py.File(outcome.files[0]) as results, h5py.File(master_of(outcome.saved)) as master:
        assert results["entry/sample/name"][()] == master["entry/sample/name"][()] == b"lysozyme"
        assert master["entry/ingestd/scan_shape"][...].tolist() == [2, 3]
    assert ask(daemon.address, "DELETE", f"/series/{series.id}")[0] == 409
    later = run(daemon, next(series_numbers))
    assert master_of(daemon.saved(later)).name.startswith("series_unnumbered") and not later.summaries


def test_a_prepared_scan_adds_to_a_reloaded_one_and_needs_no_new_settings(daemon, series_numbers):
    def reload(**sections):
        daemon.config_file.write_text(yaml.safe_dump(daemon.config | sections))
        return daemon.control.reload()

    def corners(count):
        outcome = run(daemon, next(series_numbers), count)
        [(header, arrays)] = outcome.summaries["hit"]
        assert not outcome.ledger["warnings"]
        return header["config"], arrays["sum"][0].tolist(), header["scan"]["unit"]

    reloaded = reload(scan={"shape": [2, 2], "flyback": 1})
    try:
        assert (reloaded["outcome"], reloaded["needs_restart"]) == ("applied", [])
        assert corners(6) == (reloaded["config"], [[0, 9], [0, 9]], None)
        options = ["--scan", "2x3", "--scan", "serpentine=true", "--scan", "step=2 um"]
        with Command("prepare", "--control", daemon.address, "--keep", *options) as command:
            kept = daemon.control.series(command.finish()[0].strip())
        assert corners(8) == (reloaded["config"], [[0, 9, 0], [0, 9, 9]], "um")
        daemon.control.prepare(scan=[3, 1])
        assert corners(6) == (reloaded["config"], [[0], [0], [9]], "um")
    finally:
        reloaded = reload()
    assert corners(6) == (reloaded["config"], [[0, 9, 0], [9, 9, 0]], "um")
    kept.abort()


@pytest.mark.timeout(300)
def test_200_series_back_to_back_each_get_their_own_name_and_geometry(daemon):
    prepared, distances = [], [round(1.1 + step / 100, 2) for step in range(200)]
    for step, distance in enumerate(distances):
        # As a macro does it: the same file again and again, and no wait for the series before.
        write_poni(daemon.folder / "moved.poni", distance)
        prepared.append(
            daemon.control.prepare(f"scan/{step}", settings={"analyses": {"iq": {"poni": "moved.poni"}}})
        )
        daemon.send(stream_of(1000 + step, 2, format="array", dialect="stins").messages())
    outcomes = sorted((daemon.next_outcome() for _ in distances), key=lambda outcome: outcome.start["seq"])
    assert [distance_of(daemon, outcome) for outcome in outcomes] == distances
    for step, (series, outcome) in enumerate(zip(prepared, outcomes, strict=True)):
        saved = series.wait(TIMEOUT_S).saved
        assert (saved["series_uid"], master_of(saved).name) == (
            outcome.start["series_uid"],
            f"{step}_master.h5",
        )
        with h5py.File(master_of(saved)) as file:
            assert file["entry/instrument/detector/distance"][()] == pytest.approx(distances[step])
    assert_kept(master_of(saved), FRAMES, range(2))


def test_unchanged_settings_are_not_read_or_compiled_again(daemon, series_numbers):
    settings, seconds = {"analyses": {"iq": {"bins": 9}}}, []
    for _ in range(21):
        began = time.perf_counter()
        daemon.control.prepare(settings=settings).abort()
        seconds.append(time.perf_counter() - began)
    assert statistics.median(seconds) < seconds[0]
    assert len(run(daemon, next(series_numbers)).result("iq")["radial"]) == 8, "all were withdrawn"


def test_what_is_kept_holds_through_a_reload_until_it_is_withdrawn(daemon, series_numbers):
    kept = daemon.control.prepare(
        "{sample}_{series}", "salt", settings={"analyses": {"iq": {"bins": 5}}}, keep=True
    )
    for preparation in (None, None, {"sample": "sugar"}, None):
        if preparation:
            daemon.control.prepare(**preparation)
        outcome = run(daemon, next(series_numbers))
        assert master_of(daemon.saved(outcome)).name.startswith(f"{'sugar' if preparation else 'salt'}_")
        assert len(outcome.result("iq")["radial"]) == 5
    try:
        write_poni(daemon.folder / "base.poni", 2.0)
        assert daemon.control.reload()["outcome"] == "applied"
        outcome = run(daemon, next(series_numbers))
        assert len(outcome.result("iq")["radial"]) == 5 and distance_of(daemon, outcome) > 2
        kept.abort()
        outcome = run(daemon, next(series_numbers))
        assert master_of(daemon.saved(outcome)).name.startswith("series_unnumbered")
        assert distance_of(daemon, outcome) == 2
    finally:
        write_poni(daemon.folder / "base.poni", 1.0)
        daemon.control.reload()


def test_prepare_reads_a_changed_file_and_a_reload_leaves_that_series_alone(daemon, series_numbers):
    start, first, second, end = stream_of(next(series_numbers), 2, format="array", dialect="stins").messages()
    write_poni(daemon.folder / "base.poni", 3.0)
    daemon.control.prepare()
    daemon.send([start, first])
    daemon.status(lambda status: status["series"])
    write_poni(daemon.folder / "base.poni", 4.0)
    daemon.control.reload()
    outcome = daemon.run([second, end])
    assert (
        distance_of(daemon, outcome) == 3
        and len({header["config"] for header, _ in outcome.results["iq"]}) == 1
    )
    write_poni(daemon.folder / "base.poni", 1.0)
    daemon.control.reload()


def test_named_settings_hold_through_a_reload_even_if_they_were_in_force(daemon, series_numbers):
    daemon.control.prepare(**iq(poni="base.poni"))
    daemon.control.prepare("follows")
    write_poni(daemon.folder / "base.poni", 2.0)
    daemon.control.reload()
    assert [distance_of(daemon, run(daemon, next(series_numbers))) for _ in range(2)] == [1, 2]
    write_poni(daemon.folder / "base.poni", 1.0)
    daemon.control.reload()


def test_null_undoes_a_kept_flag_and_ending_a_keep_leaves_a_later_series_running(daemon, series_numbers):
    kept = daemon.control.prepare(settings={"output": {"files": {"frames": "hit.sum"}}}, keep=True)
    daemon.control.prepare(settings={"output": {"files": {"frames": None}}})
    assert [daemon.saved(run(daemon, next(series_numbers), 7))["written"] for _ in range(2)] == [3, 7]
    messages = list(stream_of(next(series_numbers)).messages())
    daemon.send(messages[:3])
    daemon.status(lambda status: status["series"])
    kept.abort()
    assert daemon.run(messages[3:]).ledger["complete"]


def test_absurd_metadata_costs_neither_the_daemon_nor_the_master(daemon, series_numbers):
    metadata = dict.fromkeys(["detector_distance", "frame_time", "beam_center_x", "wavelength"], 10**400)
    daemon.control.prepare(metadata=metadata | {"arm_date": "9999-12-31T23:59:59+00:00"})
    assert daemon.saved(daemon.run(stream_of(next(series_numbers)).messages()))["complete"]


def test_series_without_start_or_end_messages(start_daemon):
    control = ingestd.Control(address := free_http_address())
    daemon = start_daemon(
        input={"idle_timeout": 3},
        analyses={"stats": {}},
        output={"files": {"folder": "kept"}},
        control=address,
    )
    first, second, aborted, last, rest = (control.prepare(name) for name in "abcde")
    forward, backward = (
        list(stream_of(1, 7, "array", frames).messages()) for frames in (FRAMES, FRAMES[::-1])
    )
    # Numbers that begin again begin a new series, and what follows an abort is late.
    daemon.send([*forward, *backward, *forward[:3]])
    daemon.wait_for_counter("received", 17)
    aborted.abort()
    daemon.send(forward[3:])
    daemon.wait_for_counter("late", 4)
    daemon.send(backward[:5])
    assert_kept(master_of(first.wait(TIMEOUT_S).saved), FRAMES, range(7))
    assert_kept(master_of(second.wait(TIMEOUT_S).saved), FRAMES[::-1], range(7))
    assert_kept(master_of(last.wait(TIMEOUT_S).saved), FRAMES[::-1], range(5))
    daemon.send(backward[5:])
    [warning] = rest.wait(TIMEOUT_S).warnings
    assert "go on from those of the series before" in warning


def test_a_start_that_overtakes_another_is_warned_of(start_daemon):
    control = ingestd.Control(address := free_http_address())
    daemon = start_daemon(input={"connections": 2, "start_wait": 60}, analyses={"stats": {}}, control=address)
    prepared, streams = [control.prepare() for _ in range(2)], [stream_of(2), stream_of(1)]
    for count, stream in enumerate(streams, 1):
        daemon.send([stream.start()])
        daemon.wait_for_counter("series", count)
    daemon.send(message for stream in streams for message in list(stream.messages())[1:])
    assert "may have the other's name" in prepared[1].wait(TIMEOUT_S).warnings[0]


def iq(**keys):
    return {"settings": {"analyses": {"iq": keys}}}


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ({"name": "../up"}, 400, "no name below the folder"),
        ({"name": "/absolute"}, 400, "no name below the folder"),
        ({"name": "{sample.__class__}"}, 400, "there is no field"),
        ({"name": "link/x"}, 403, "leads out of"),
        ({"nmae": "x"}, 400, "did you mean 'name'"),
        ("{", 400, "not JSON"),
        ("[]", 400, "JSON object"),
        ({"metadata": {"x": "y" * 70_000}}, 413, "65536 bytes"),
        ({"scan": [0, 3]}, 400, "scan"),
        ({"scan": {"shape": [2, 3], "step": 2}}, 400, "scan.step: needs a unit"),
        ({"scan": {"shape": [2, 3], "x": "px", "y": "py"}}, 422, "frames have no field 'py'"),
        ({"scan": [100_000, 100_000]}, 422, "the maps of analyses.hit would take"),
        ({"settings": {"output": {"files": {"folder": "/tmp"}}}}, 400, "unknown key"),
        ({"settings": {"output": {"files": {"frames": "spots.hit"}}}}, 422, "there is no analysis 'spots'"),
        ({"settings": {"analyses": {"x": {"type": " Kernel", "file": "base.poni"}}}}, 403, "built-in"),
        (iq(bins=-1), 422, "analyses.iq.bins"),
        (iq(poni="absent.poni"), 422, "does not exist"),
        (iq(poni="../absent.poni"), 403, "only files in"),
        (iq(poni="kept/link/outside.poni"), 403, "only files in"),
        ({"settings": {"corrections": {"mask": "linked.h5::/mask"}}}, 403, "only files in"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_refusal_names_its_cause_and_changes_nothing(daemon, tmp_path, body, status, cause):
    write_poni(tmp_path / "outside.poni", 1.0)
    (link := daemon.folder / "kept/link").unlink(missing_ok=True)
    link.symlink_to(tmp_path)
    with (
        h5py.File(tmp_path / "outside.h5", "w") as outside,
        h5py.File(daemon.folder / "linked.h5", "w") as inside,
    ):
        outside["mask"], inside["mask"] = np.zeros(SHAPE), h5py.ExternalLink(outside.filename, "/mask")
    answer = ask(daemon.address, "POST", "/series", body)
    assert answer[0] == status and cause in answer[1]["error"], answer
    assert daemon.status()["prepared"] == {"waiting": [], "kept": None}


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "http://example.org"}, 403),
        ({"Sec_Fetch_Site": "cross-site"}, 403),
        ({"Host": "example.org:8561"}, 403),
        ({"Content_Type": "text/plain"}, 415),
    ],
)
def test_what_a_web_page_can_send_is_refused(daemon, headers, status):
    assert ask(daemon.address, "POST", "/series", {}, **headers)[0] == status


def test_unknown_routes_ids_and_too_many_preparations(daemon):
    assert [ask(daemon.address, "GET", path)[0] for path in ("/", "/series", "/series/x")] == [404, 405, 404]
    prepared = [daemon.control.prepare() for _ in range(256)]
    assert ask(daemon.address, "GET", f"/series/{prepared[0].id}?wait=nan")[0] == 400
    with pytest.raises(ingestd.ControlError, match="256 prepared series") as refused:
        daemon.control.prepare()
    assert (refused.value.status, prepared[-1].ahead) == (429, 255)
    for series in prepared:
        series.abort()
    assert (outcome := prepared[0].wait()).state == "aborted" and outcome.files == []


def test_the_commands_with_a_token_and_without_files(start_daemon, tmp_path):
    address = free_http_address()
    (tmp_path / "token").write_bytes(b"\xef\xbb\xbfs3cret\r\n")
    daemon = start_daemon(analyses={"stats": {}}, control={"address": address, "token_file": "token"})
    where = ["--control", address, "--token-file", tmp_path / "token"]
    assert "token is missing or wrong" in refusal("reload", "--control", address)
    with pytest.raises(ingestd.ControlError, match="token"):
        ingestd.Control(address, "wrong").prepare()

    def command(*arguments, status=0):
        with Command(*arguments, *where) as running:
            return running.finish(status)

    series_id, _ = command("prepare", "--set", "analyses.image.bin=2", "--metadata", "cell.a=79.1")
    stream = stream_of(1, 3)
    outcome = daemon.run([stream.start(), stream.image(0), stream.end()])
    assert outcome.start["metadata"]["cell"] == {"a": 79.1}
    assert outcome.result("image")["image"].shape == (1, 16, 20)
    assert "the series is incomplete: 2 missing" in command("wait", series_id.strip(), status=1)[1]

    daemon.config_file.write_text(yaml.safe_dump(daemon.config | {"analyses": {"stats": {"binz": 1}}}))
    assert "binz" in command("reload", status=1)[1]
    daemon.config_file.write_text(yaml.safe_dump(daemon.config | {"analyses": {"image": {}}}))
    assert command("reload")[0] == "applied\n"
    assert list(daemon.run(stream_of(2).messages()).results) == ["image"]
