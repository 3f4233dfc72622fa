"""`ingestd save` behind the real daemon."""

import signal
from importlib.metadata import version

import h5py
import numpy as np
from silx.io import nxdata

import ingestd
from ingestd.simulator.streams import make_stream
from tests.analyses.azimuthal_reference import write_poni
from tests.commands import TIMEOUT_S, Command
from tests.harness import random_frames, valid_pixels

REGIONS = {
    "top": {"rect": {"rows": [0, 10], "columns": [0, 47]}},
    "all": {"annulus": {"center": [16, 23], "outer": 100}},
}
ANALYSES = {
    "virtual": {"type": "regions", "regions": REGIONS, "center_of_mass": True, "scan": [3, 4]},
    "total": {"type": "accumulate"},
    "preview": {"type": "image", "every": 5},
}


def test_a_scan_with_a_missing_frame_becomes_a_complete_file(start_daemon, tmp_path):
    daemon = start_daemon(analyses=ANALYSES, input={"end_wait": 0.1}, read_results=False)
    frames = random_frames((33, 47), "uint16", 12)
    messages = list(make_stream("dectris-v2", frames, "bslz4", series=3).messages())
    del messages[1 + 7]
    with Command("save", daemon.output["push"], tmp_path / "saved", "--socket=pull", "--series=1") as save:
        daemon.send(messages)
        assert "lacks" not in save.finish()[1]

    arrived = np.arange(12) != 7
    valid = valid_pixels(frames) & arrived[:, None, None]
    values = np.where(valid, frames, 0).astype(np.int64)
    sums = np.array([values[:, :10].sum(axis=(1, 2)), values.sum(axis=(1, 2))])
    with h5py.File(tmp_path / "saved/series_000003.nxs") as file:
        entry = file["entry"]
        assert entry["saving/complete"][()]
        assert entry["ledger/missing"][()].tolist() == [[7, 7]]

        results, maps = entry["results/virtual/threshold_1"], entry["summaries/virtual/threshold_1"]
        np.testing.assert_array_equal(results["frame"], np.flatnonzero(arrived))
        np.testing.assert_array_equal(results["sum"], sums.T[arrived])
        assert list(maps["regions"].asstr()) == list(REGIONS)
        np.testing.assert_array_equal(nxdata.get_default(file).signal, sums.reshape(2, 3, 4))
        np.testing.assert_array_equal(maps["measured"], arrived.reshape(3, 4))
        assert np.isnan(maps["center_of_mass"][:, 1, 3]).all()
        assert maps["beyond_scan"][()] == 0

        total = entry["summaries/total/threshold_1"]
        np.testing.assert_array_equal(total["sum"], values.sum(axis=0))
        np.testing.assert_array_equal(total["max"], values.max(axis=0))
        np.testing.assert_array_equal(nxdata.NXdata(total).signal, values.sum(axis=0) / valid.sum(axis=0))
        np.testing.assert_array_equal(entry["results/preview/threshold_1/image"], frames[::5])


def test_opening_what_was_saved_equals_the_next_series(start_daemon, tmp_path):
    spots = {"type": "peaks", "center": [16, 23], "min_pixels": 1}
    daemon = start_daemon(analyses=ANALYSES | {"spots": spots}, input={"end_wait": 0.1}, read_results=False)
    frames = random_frames((33, 47), "uint16", 12)
    with (
        Command("save", daemon.output["push"], tmp_path / "saved", "--socket=pull", "--series=2") as save,
        ingestd.Client(daemon.output["publish"]) as client,
    ):
        assert isinstance(client.receive(TIMEOUT_S), ingestd.Status)
        start, *images, end = make_stream("dectris-v2", frames, "bslz4", series=3, channels=2).messages()
        daemon.send([start, *images[:2:-1], end])
        first = client.next_series(TIMEOUT_S)
        daemon.send(make_stream("dectris-v1", frames, "bslz4", series=4).messages())
        second = client.next_series(TIMEOUT_S)
        save.finish()

    assert ingestd.open(tmp_path / "saved/series_000003.nxs") == first
    assert ingestd.open(tmp_path / "saved/series_000004.nxs") == second
    assert (first.channels, second.channels) == (["threshold_1", "threshold_2"], ["0"])
    assert first.ledger["missing"] == [[0, 2]]
    assert first.result("spots", "threshold_1")["frame"].tolist() == list(range(3, 12))
    found, in_order = first.result("spots", "threshold_1"), second.result("spots")
    assert len(found["row"]) > 0
    np.testing.assert_array_equal(found["row"], in_order["row"][in_order["count"][:3].sum() :])
    np.testing.assert_array_equal(second.result("preview")["image"], frames[::5])
    assert (second.warnings, second.summary("total").header["frames"]) == ([], 12)


def test_a_file_holds_the_geometry_from_before_and_after_a_reload(start_daemon, tmp_path):
    poni = write_poni(tmp_path / "geometry.poni", (33, 47), distance=0.01)
    daemon = start_daemon(analyses={"iq": {"type": "azimuthal", "poni": str(poni)}}, read_results=False)
    start, *images, end = make_stream("dectris-v2", random_frames((33, 47), "uint16", 4), "bslz4").messages()
    texts = [poni.read_text()]
    with Command("save", daemon.output["push"], tmp_path / "saved", "--socket=pull", "--series=1") as save:
        daemon.send([start, *images[:2]])
        daemon.wait_for_counter("processed", 2)
        texts.append(write_poni(poni, (33, 47), distance=0.02).read_text())
        daemon.process.send_signal(signal.SIGHUP)
        daemon.status(lambda status: status["last_reload"])
        daemon.send([*images[2:], end])
        save.finish()

    (path,) = (tmp_path / "saved").iterdir()
    data = ingestd.open(path)
    assert data.versions == {"ingestd": version("ingestd"), "pyFAI": version("pyFAI")}
    by_hash = {one["config"]: one["poni"] for one in data.configurations}
    for part, text in enumerate(texts):
        assert by_hash[data.result("iq", part=part).header["config"]] == {str(poni): text}
    assert data.result("iq", part=1).units["radial"] == "q_nm^-1"
    with h5py.File(path) as file:
        assert file["entry/results/iq/threshold_1-2/radial"].attrs["units"] == "1/nm"
