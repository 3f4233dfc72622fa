"""A p4p client against the daemon, in a network of their own."""

import contextlib
import os
import queue
import re
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
import yaml

import ingestd
from tests.analyses.azimuthal_reference import write_poni
from tests.analyses.test_curves import reload
from tests.cluster.network import attempts_to_leave, listening_hosts, own_network
from tests.epics.support import HAS_P4P, LOOPBACK, PREFIX, Pvs
from tests.files.kept import FRAMES, assert_kept, spoiled, stream_of
from tests.harness import TIMEOUT_S, Daemon, cpu_seconds_by_thread, valid_pixels, wait_until

pytestmark = pytest.mark.skipif(not HAS_P4P, reason="the `epics` extra is missing")

PAGE = (Path(__file__).parents[2] / "docs/how-to/epics.md").read_text()
ANALYSES = {"stats": {}, "iq": {"type": "azimuthal", "poni": "g.poni", "bins": 20}, "image": {}}
SHOWN = np.where(valid_pixels(FRAMES), FRAMES, np.nan)


def example(language):
    return re.search(f"```{language}\n(.*?)```", PAGE, re.DOTALL)[1]


@pytest.fixture(scope="module")
def network():
    with own_network() as is_isolated, pytest.MonkeyPatch.context() as patch:
        if not is_isolated:
            pytest.skip("EPICS broadcasts, and only root may make a network namespace for it")
        for name, value in LOOPBACK.items():
            patch.setenv(name, value)
        yield
        assert attempts_to_leave() == 0


@pytest.fixture(scope="module")
def daemon(network, tmp_path_factory):
    """It has no `control` and no `http`, which `epics` must not need."""
    write_poni((folder := tmp_path_factory.mktemp("epics")) / "g.poni", FRAMES.shape[1:])
    sections = {"analyses": ANALYSES, "input": {"end_wait": 0.1}, "output": {"files": {"folder": "kept"}}}
    with Daemon(folder, **sections, **yaml.safe_load(example("yaml"))) as running:
        assert listening_hosts() == {"127.0.0.1"}
        yield running


@pytest.fixture
def pvs(network):
    with Pvs() as client:
        yield client


def refusal(pvs, name, value):
    from p4p.client.thread import RemoteError

    with pytest.raises(RemoteError) as caught:
        pvs[name] = value
    return str(caught.value)


def origin(value):
    if hasattr(value, "attrib"):
        return tuple(value.attrib[key] for key in ("series", "frame", "channel"))
    return tuple(value.raw[key] for key in ("series", "frame", "channel"))


def test_the_page_s_example(daemon, pvs, series_numbers):
    def acquire():
        assert pvs["Capture"] == 1
        daemon.run(stream_of(next(series_numbers)).messages())
        pvs.until("Capture", 0)

    exec(example("python").replace("...", "acquire()"), names := {"acquire": acquire})
    assert names["files"][0] == str(daemon.folder / "kept/day_1/lysozyme.nxs")
    assert_kept(daemon.folder / "kept/day_1/lysozyme_master.h5", FRAMES, range(7))
    assert names["total"] == np.nansum(SHOWN[6])
    np.testing.assert_array_equal(names["image"], SHOWN[6])
    assert (pvs["SeriesSample"], pvs["Complete"], pvs["Complete"].severity) == ("lysozyme", 1, 0)
    pvs["Sample"] = pvs["FileName"] = ""
    assert (pvs["Sample"], pvs["FileName"]) == ("unknown", "series_{series:06}")
    assert re.search(r"epics: 127.0.0.1:\d+ has set Sample to 'lysozyme'", daemon.log)


def test_every_pv_on_the_page_is_served(daemon, pvs):
    rows = [line.split("|")[1] for line in PAGE.splitlines() if line.startswith("| `")]
    names = re.findall(r"`(\w+)`", "".join(rows))
    values = dict(zip(names, pvs.context.get([PREFIX + one for one in names], timeout=60), strict=True))
    assert len(values) == 30
    assert (values["State"], values["State"].severity, values["Connected"]) == ("running", 0, 1)
    assert (values["Config"], values["Folder"]) == (daemon.status()["config"], str(daemon.folder / "kept"))
    assert values["FreeSpace"] > 0


def test_no_thread_of_epics_comes_before_the_data_path(daemon):
    threads = {int(task.name) for task in Path(f"/proc/{daemon.process.pid}/task").iterdir()}
    assert "PVXTCP" in cpu_seconds_by_thread(daemon.process.pid)
    for thread in threads:
        with contextlib.suppress(ProcessLookupError):
            assert os.sched_getscheduler(thread) == os.SCHED_OTHER


def test_counters_and_rows_follow_a_series_with_losses(daemon, pvs, series_numbers):
    names = ("Received", "Processed", "Corrupt", "Missing", "Lost", "Written")
    daemon.status(lambda status: not status["files"]["unsaved_series"])
    before = {name: int(pvs[name]) for name in names}
    stream = stream_of(number := next(series_numbers), 10, "dectris-v1")
    daemon.send([stream.start(), *map(stream.image, (0, 3, 4)), spoiled(stream.image(5))])
    pvs.until("Lost", before["Lost"] + 3)
    assert [pvs[name] for name in ("Series", "SeriesExpected", "Acquiring", "Capture")] == [number, 10, 1, 1]
    assert "not prepared through Capture" in refusal(pvs, "Capture", 0)
    assert origin(pvs.until("stats:sum", lambda value: origin(value)[:2] == (number, 4))) == (number, 4, "0")

    outcome = daemon.run([stream.image(8), stream.end()])
    pvs.until("Capture", 0)
    assert [pvs[name] - before[name] for name in names] == [5, 4, 1, 5, 6, 4]
    assert [pvs[name] for name in ("Acquiring", "SeriesProcessed", "Complete")] == [0, 4, 0]
    assert pvs["Complete"].severity == 2
    assert (pvs["stats:frame"], pvs["stats:sum"]) == (8, np.nansum(SHOWN[1]))
    curves = outcome.result("iq")
    np.testing.assert_array_equal(pvs["iq:intensity"], curves["intensity"][-1])
    np.testing.assert_array_equal(pvs["iq:radial"], curves["radial"])
    assert pvs["iq:radial"].raw["display.units"] == "q_nm^-1"
    assert (pvs["image:image"].dtype, pvs["image:image"].raw["uniqueId"]) == (np.uint16, 8)
    np.testing.assert_array_equal(pvs["image:image"], FRAMES[1])


def test_a_monitor_sees_frames_while_they_come_at_a_bounded_rate_and_cost(daemon, pvs, series_numbers):
    seen, stream = queue.SimpleQueue(), stream_of(number := next(series_numbers), 100_000)
    cpu_s, began = cpu_seconds_by_thread(daemon.process.pid)["epics"], time.monotonic()
    images, frames = [], iter(range(100_000))

    def has_seen_three():
        daemon.send([stream.image(next(frames))])
        while not seen.empty():
            images.extend(one for one in [seen.get()] if one.attrib.get("series") == number)
        return len(images) >= 3

    with pvs.context.monitor(PREFIX + "Image", seen.put):
        daemon.send([stream.start()])
        wait_until(has_seen_three, "three images")
        assert pvs["Rate"] > 0
    took_s = time.monotonic() - began
    assert cpu_seconds_by_thread(daemon.process.pid)["epics"] - cpu_s < 0.05 * took_s + 0.02
    daemon.saved(daemon.run([stream.end()]))
    assert images[2].timestamp - images[0].timestamp > 0.1
    for image in images:
        np.testing.assert_array_equal(image, SHOWN[image.attrib["frame"] % 7])


def test_two_channels_never_share_a_pv(daemon, pvs, series_numbers):
    daemon.run(stream_of(number := next(series_numbers), 3, channels=["low ü", "high"]).messages())
    for name, channel, sent in (("", "high", 3), (":high", "high", 3), (":low_ü", "low ü", 2)):
        value = pvs.until(f"stats:sum{name}", lambda value: origin(value)[:2] == (number, 2))
        assert (origin(value)[2], value) == (channel, np.nansum(SHOWN[sent]))
        image = pvs.until(f"Image{name}", lambda value: origin(value)[:2] == (number, 2))
        assert origin(image)[2] == channel
        np.testing.assert_array_equal(image, SHOWN[sent])
    assert pvs["SeriesExpected"] == pvs.until("SeriesProcessed", 6)


def test_capture_has_the_guards_of_control(daemon, pvs, series_numbers, tmp_path):
    pvs.until("Capture", 0)
    assert "no name below the folder" in refusal(pvs, "FileName", "../outside")
    assert "there is no field {sampel}" in refusal(pvs, "FileName", "a_{sampel}")
    assert "256" in refusal(pvs, "Sample", "x" * 257)
    assert "0 or 1" in refusal(pvs, "Capture", 2)
    assert "must set its value" in refusal(pvs, "Sample", {"alarm.message": "x"})
    assert "Processed is read-only" in refusal(pvs, "Processed", 0)
    (daemon.folder / "kept/link").symlink_to(tmp_path)
    pvs["FileName"] = "link/run"
    assert "leads out of" in refusal(pvs, "Capture", 1)
    assert (pvs["Capture"], daemon.status()["prepared"]["waiting"]) == (0, [])

    with contextlib.suppress(TimeoutError), Pvs() as impatient:
        assert impatient["Sample"] == "unknown"
        impatient.context.put(PREFIX + "Sample", "", timeout=0.005)

    pvs["FileName"] = "withdrawn"
    pvs["Capture"] = pvs["Capture"] = "Yes"
    assert len(daemon.status()["prepared"]["waiting"]) == 1
    assert "prepared already" in refusal(pvs, "FileName", "too_late")
    pvs["Capture"] = 0
    assert (pvs["Capture"], daemon.status()["prepared"]["waiting"]) == (0, [])

    pvs["FileName"], pvs["Capture"] = "closed_early", 1
    stream = stream_of(number := next(series_numbers))
    daemon.send([stream.start(), stream.image(0)])
    pvs.until("stats:sum", lambda value: origin(value)[0] == number)
    assert "not saved yet" in refusal(pvs, "Capture", 1)
    pvs["Capture"] = 0
    assert daemon.next_outcome().ledger["reason"] == "aborted"
    pvs.until("Capture", 0)
    assert ingestd.open(pvs["Files"][0]).ledger["processed"] == 1
    assert Path(pvs["Files"][0]).name == "closed_early.nxs"
    pvs["FileName"] = ""


def test_pvs_come_go_and_change_type_with_a_reload(daemon, pvs, series_numbers):
    from p4p.client.thread import Disconnected

    daemon.run(stream_of(next(series_numbers)).messages())
    seen = queue.SimpleQueue()
    corner = {"type": "regions", "regions": {"corner": {"rect": {"rows": [0, 1], "columns": [0, 1]}}}}
    with pvs.context.monitor(PREFIX + "iq:intensity", seen.put, notify_disconnect=True):
        while isinstance(seen.get(timeout=TIMEOUT_S), Disconnected):
            pass
        assert pvs["stats:sum"].raw.getID() == "epics:nt/NTScalar:1.0"
        assert reload(daemon, {"stats": corner})["outcome"] == "applied"
        while not isinstance(seen.get(timeout=TIMEOUT_S), Disconnected):
            pass
    daemon.run(stream_of(number := next(series_numbers), 5).messages())
    with Pvs() as later:
        assert later.until("stats:sum", lambda value: origin(value)[:2] == (number, 4)).tolist() == [9]
    assert pvs["Config"] == daemon.status()["config"]

    assert reload(daemon, {"stats": {"type": "nonsense"}})["outcome"] == "refused"
    assert "reload refused" in pvs.until("Config", lambda value: value.severity == 1).raw["alarm.message"]
    assert reload(daemon, ANALYSES)["outcome"] == "applied"


def test_a_folder_that_has_gone_raises_alarms(daemon, pvs):
    daemon.status(lambda status: not status["files"]["unsaved_series"])
    shutil.rmtree(daemon.folder / "kept")
    for name in ("State", "Folder", "Capture"):
        assert "cannot write in" in pvs.until(name, lambda value: value.severity == 2).raw["alarm.message"]
    (daemon.folder / "kept").mkdir()
    pvs.until("State", lambda value: value.severity == 0)


def test_read_only_by_default_and_to_the_stop(pvs, tmp_path):
    with Daemon(tmp_path, analyses={"stats": {}}, epics={"prefix": PREFIX + "RO:"}) as daemon:
        for name, value in (("FileName", "run"), ("Sample", "water"), ("Capture", 1)):
            assert "epics.writable: true" in refusal(pvs, f"RO:{name}", value)
        assert (pvs["RO:Image"].size, pvs["RO:Image"].severity, pvs["RO:Series"]) == (0, 3, -1)
        assert daemon.status()["prepared"] is None

        tall = np.arange(1000 * 4, dtype="uint16").reshape(1, 1000, 4)
        daemon.run(stream_of(1, 1, frames=tall).messages())
        image = pvs.until("RO:Image", lambda value: value.size)
        np.testing.assert_array_equal(image, tall.reshape(500, 2, 2, 2).mean(axis=(1, 3)))
        assert [one.binning for one in image.raw["dimension"]] == [2, 2]

        seen = queue.SimpleQueue()
        with pvs.context.monitor(PREFIX + "RO:State", seen.put):
            assert seen.get(timeout=TIMEOUT_S) == "running"
            assert daemon.stop() == 0
            assert seen.get(timeout=TIMEOUT_S) == "stopping"
