"""The saved maps and the master of a scan, judged by the programs that read them."""

from datetime import UTC, datetime

import fabio
import h5py
import hyperspy.api as hs
import numpy as np
import nxmx
import pytest
import yaml
from silx.io import nxdata

import ingestd
from ingestd.config.scan import Scan
from ingestd.files.nxmx.data_file import DataFile
from ingestd.files.nxmx.experiment import describe_experiment
from ingestd.files.nxmx.master import Heading, MasterFile
from tests.analyses.azimuthal_reference import write_poni
from tests.analyses.test_scans import CORNER, IQ, SHAPE
from tests.commands import Command
from tests.files.test_keeping import errors_of_nxvalidate
from tests.files.test_nexus_readers import nxcheck_errors
from tests.files.test_nxmx import SETTINGS, TINY, tiny_chunks
from tests.harness import DEVICE

FRAMES = np.random.default_rng(1).poisson(50, (14, *SHAPE)).astype(np.uint16)
SCAN = {"shape": [3, 4], "flyback": 1, "serpentine": True, "step": ["0.5 nm", "0.2 nm"], "origin": [1, 2]}
NUMBERS = np.array([[0, 1, 2, 3], [8, 7, 6, 5], [10, 11, 12, 13]])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scan")
    write_poni(folder / "g.poni", SHAPE, distance=0.0021)
    analyses = {"roi": CORNER | {"center_of_mass": True}, "dpc": {}, "iq": IQ | {"maps": {"ring": [5, 30]}}}
    (folder / "c.yaml").write_text(yaml.safe_dump({"device": DEVICE, "analyses": analyses, "scan": SCAN}))
    with h5py.File(folder / "run.h5", "w") as file:
        file["entry/data/data"] = FRAMES
    arguments = folder / "c.yaml", folder / "run.h5", "--output", folder / "out", "--frames", "all"
    with Command("process", *arguments) as command:
        command.finish()
    return folder


def test_maps_open_as_calibrated_images(folder):
    data = ingestd.open(path := folder / "out/run.nxs")
    assert not data.warnings
    expected = {
        "roi/channel_0/corner": FRAMES[NUMBERS, 0, 0],
        "roi/channel_0/corner_com_x": np.zeros((3, 4)),
        "iq/channel_0/ring": data.summary("iq")["ring"],
        "dpc/channel_0/phase": data.summary("dpc")["phase"],
        "dpc/channel_0/field_x": data.result("dpc")["field"][NUMBERS, 1],
    }
    by_title = {signal.metadata.General.title: signal for signal in hs.load(path)}
    with h5py.File(path) as file:
        np.testing.assert_array_equal(nxdata.get_default(file).signal, expected["iq/channel_0/ring"])
        for name, values in expected.items():
            plot, signal = nxdata.NXdata(file["entry/maps"][name]), by_title[name.rpartition("/")[2]]
            assert plot.interpretation == "image" and plot.axes_names == ["y (nm)", "x (nm)"]
            np.testing.assert_allclose(plot.axes[1], [2, 2.2, 2.4, 2.6])
            assert isinstance(signal, hs.signals.Signal2D) and np.isfinite(values).all()
            assert [
                (one.name, one.offset, one.scale, one.units) for one in signal.axes_manager.signal_axes
            ] == [
                ("x", 2, pytest.approx(0.2), "nm"),
                ("y", 1, 0.5, "nm"),
            ]
            np.testing.assert_array_equal([plot.signal, signal.data], [values, values])
    assert nxcheck_errors(path) == (0, [])


def test_the_master_has_the_scan_and_is_read_as_before(folder):
    path = folder / "out/run_master.h5"
    assert errors_of_nxvalidate(path) == 0
    with h5py.File(path) as file:
        plot = nxdata.NXdata(file["entry/ingestd/scan"])
        np.testing.assert_array_equal(plot.signal, FRAMES[NUMBERS])
        [data] = nxmx.NXmx(file).entries[0].data
        np.testing.assert_array_equal(data[data.signal], FRAMES)
    with fabio.open(path) as image:
        np.testing.assert_array_equal([image.getframe(index).data for index in range(image.nframes)], FRAMES)
    again = ingestd.process(path, folder / "c.yaml")
    np.testing.assert_array_equal(again.summary("roi")["sum"][0], FRAMES[NUMBERS, 0, 0])
    signal = hs.load(path, file_format="nexus", dataset_path="/entry/ingestd/scan", lazy=True)
    assert (signal.axes_manager.navigation_shape, signal.axes_manager["y"].scale) == ((4, 3), 0.5)
    np.testing.assert_array_equal(signal.data, FRAMES[NUMBERS])


def write_master(path, scan, numbers, span):
    data = DataFile([path.with_name("data.h5")], TINY)
    data.append(tiny_chunks(numbers), np.arange(len(numbers)))
    data.commit(0, len(numbers), is_last=True, is_complete=True)
    data.abandon()
    experiment, now = describe_experiment({}, "0", None, SETTINGS), datetime.now(UTC)
    heading = Heading(TINY.shape, TINY.dtype, experiment, "x", None, None, now, None, {}, {}, False, scan)
    master = MasterFile(path, heading, SETTINGS, 1)
    master.add_frames("data.h5", None, numbers)
    master.publish()
    master.close(span, now, {})


@pytest.mark.parametrize("span", [(0, 40), (0, 13), (5, 20), (4, 4), (50, 51)])
@pytest.mark.parametrize("keys", [{}, {"flyback": 2, "serpentine": True}, {"serpentine": True}])
def test_a_series_that_does_not_fill_its_scan_leaves_holes(tmp_path, keys, span):
    scan, numbers = Scan(shape=(6, 3), **keys), np.setdiff1d(np.arange(span[0], span[1] + 1), [7])
    write_master(tmp_path / "m.h5", scan, numbers, span)
    expected = np.arange(scan.frame_count).reshape(6, -1)[:, :3]
    if scan.serpentine:
        expected[1::2] = expected[1::2, ::-1]
    with h5py.File(tmp_path / "m.h5") as file:
        found = file["entry/ingestd/scan/data"][:, :, 0, 0].astype(np.int32)
    np.testing.assert_array_equal(found, np.where(np.isin(expected, numbers), expected, -1))


def test_a_large_serpentine_scan_keeps_the_master_small(tmp_path):
    scan = Scan(shape=(512, 512), flyback=1, serpentine=True)
    write_master(path := tmp_path / "m.h5", scan, np.array([511 * 513]), (0, scan.frame_count - 1))
    assert path.stat().st_size < 300_000
    with h5py.File(path) as file:
        assert file["entry/ingestd/scan/data"][511, 511, 0, 0] == 511 * 513
