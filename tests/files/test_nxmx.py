"""Data files and masters without a daemon. The HDF5 library is the judge."""

import os
from datetime import UTC, datetime

import h5py
import numpy as np
import nxmx
import pytest
from pyFAI.detectors import Detector
from pyFAI.integrator.azimuthal import AzimuthalIntegrator

from ingestd.calibration.geometry import Geometry
from ingestd.config.files import Files
from ingestd.files.nxmx.crystfel import Peaks, geom_text
from ingestd.files.nxmx.data_file import DataFile
from ingestd.files.nxmx.experiment import describe_experiment
from ingestd.files.nxmx.master import Heading, MasterFile
from ingestd.files.nxmx.rows import MAX_LOST_ROWS, Rows
from ingestd.files.nxmx.storage import Chunks, Storage, as_chunks
from ingestd.formats.chunks import open_chunk
from ingestd.formats.events import Codec, Family, Frames, Kind, SeriesKey, make_layout
from ingestd.simulator.compress import compress
from tests.files.kept import read_master
from tests.harness import random_frames

SETTINGS = Files(folder=".")
TINY = Storage((1, 2), np.dtype("<u4"))


def tiny_chunks(numbers):
    """Each frame's pixels are its number."""
    return Chunks([np.full(2, number, "<u4").tobytes() for number in numbers], np.full(len(numbers), 8))


def first_pixels(path):
    with h5py.File(path) as file:
        return file["entry/data/data"][:, 0, 0].astype(np.int32).tolist()


def new_master(path, every, experiment=None, shape=TINY.shape, has_peaks=False):
    experiment = experiment or describe_experiment({}, "0", None, SETTINGS)
    heading = Heading(
        shape, TINY.dtype, experiment, "x", None, None, datetime.now(UTC), None, {}, {}, has_peaks
    )
    return MasterFile(path, heading, SETTINGS, every)


@pytest.mark.parametrize("count", [1, 64, 65, 4096, 4097])
def test_every_commit_shows_all_rows_so_far_in_any_order(tmp_path, count):
    file, expected = DataFile([tmp_path / "data.h5"], TINY), np.full(count, -1)
    assert first_pixels(file.path) == []
    order = np.argsort(np.arange(count) + np.random.default_rng(count).integers(0, 300, count))
    for rows in np.array_split(order, min(count, 6)):
        file.append(tiny_chunks(rows), rows)
        file.commit(0, count, is_last=False, is_complete=False)
        expected[rows] = rows
        assert first_pixels(file.path) == expected[: expected.max() + 1].tolist()
    file.commit(0, count - 1, is_last=True, is_complete=True)
    os.close(file.detach())

    # A closed file can lose a row, and HDF5 itself can go on with it.
    assert file.remove(np.array([0, count])).tolist() == [0]
    file.commit(0, count - 1, is_last=True, is_complete=True)
    os.close(file.detach())
    with h5py.File(file.path, "r+") as opened:
        data = opened["entry/data/data"]
        assert (data.id.get_num_chunks(), dict(data.attrs)) == (
            count - 1,
            {"image_nr_low": 1, "image_nr_high": count, "complete": 1},
        )
        data.resize(count + 70, axis=0)
        data[count:] = 5
    assert first_pixels(file.path) == [-1, *range(1, count), *[5] * 70]


def test_a_data_file_takes_the_first_free_name(tmp_path):
    (tmp_path / "1").write_text("mine")
    (tmp_path / "2").symlink_to(tmp_path / "elsewhere")
    DataFile([tmp_path / name for name in "123"], TINY).abandon()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["1", "2", "3"]
    assert (tmp_path / "1").read_text() == "mine"


def test_a_file_that_has_replaced_a_data_file_is_left_alone(tmp_path):
    file = DataFile([tmp_path / "data.h5"], TINY)
    file.commit(0, 0, is_last=True, is_complete=True)
    os.close(file.detach())
    (tmp_path / "mine").write_text("mine")
    (tmp_path / "mine").replace(file.path)
    for _ in range(2):
        with pytest.raises(OSError, match="replaced"):
            file.commit(0, 0, is_last=True, is_complete=False)
    assert file.path.read_text() == "mine"


FRAME = random_frames((33, 47), "uint16", 1)[0]
BSLZ4 = compress(FRAME, "bslz4")


@pytest.mark.parametrize(
    ("payload", "codec", "options"),
    [
        (BSLZ4[12:], Codec.BSLZ4, {}),
        (bytes(12) + BSLZ4[12:], Codec.BSLZ4, {}),
        (bytes(8) + BSLZ4[8:], Codec.BSLZ4, {}),
        (BSLZ4[:8] + bytes(4) + BSLZ4[12:], Codec.BSLZ4, {}),
        (compress(FRAME.view("u1"), "bslz4"), Codec.BSLZ4, {"element_bytes": 1}),
        (compress(FRAME.T.copy(), "bslz4"), Codec.BSLZ4, {"column_major": True}),
    ],
    ids=["no header", "no sizes", "no frame size", "no block size", "other elements", "column-major"],
)
@pytest.mark.parametrize("is_first", [True, False])
def test_payloads_as_senders_bend_them_read_back(tmp_path, payload, codec, options, is_first):
    layout = open_chunk(memoryview(payload), make_layout(FRAME.shape, FRAME.dtype, codec, **options))
    frames = Frames.of_columns(Kind(SeriesKey(Family("x"), 1), "0", layout), [0], [0], [0], [len(payload)])
    storage = Storage.of(layout if is_first else make_layout(FRAME.shape, FRAME.dtype, Codec.BSZSTD))
    file = DataFile([tmp_path / "data.h5"], storage)
    file.append(as_chunks(frames, np.frombuffer(payload, np.uint8), storage), np.array([0]))
    file.commit(0, 0, is_last=True, is_complete=True)
    file.abandon()
    with h5py.File(file.path) as opened:
        np.testing.assert_array_equal(opened["entry/data/data"][0], FRAME)


@pytest.mark.parametrize(
    ("every", "frames", "span", "expected"),
    [
        (1, [3, 6], None, [3, 4, 5, 6]),
        (1, [3], (0, 5), [0, 1, 2, 3, 4, 5]),
        (3, [4, 10], (0, 14), [1, 4, 7, 10, 13]),
        (None, [6, 3], (0, 9), [3, 6]),
        (1, [0, 2, 2**63 - 1], None, [0, 1, 2, 2**63 - 1]),
        (1, [0, 1], (0, MAX_LOST_ROWS + 2), [0, 1]),
    ],
)
def test_which_lost_frames_keep_their_rows(every, frames, span, expected):
    rows = Rows(every)
    rows.add(np.array(frames), span)
    assert rows.frames_from(0, len(rows)).tolist() == expected


@pytest.mark.parametrize("every", [1, None])
def test_a_master_sorts_frames_and_peaks_that_several_files_got_in_any_order(tmp_path, every):
    chance = np.random.default_rng(0)
    numbers = chance.choice(2000, 1500, replace=False)
    numbers = numbers[np.argsort(numbers + chance.integers(0, 40, 1500))]
    files = [DataFile([tmp_path / f"100%_{index}.h5"], TINY) for index in range(3)]
    master, done = new_master(tmp_path / "master.h5", every, has_peaks=True), []
    for piece in np.array_split(numbers, 4):
        counts = piece % 4
        master.add_peaks(Peaks(piece, counts, np.tile(piece.repeat(counts), (4, 1)).astype("f4")))
        owners = chance.integers(0, 3, len(piece))
        for index, file in enumerate(files):
            own = piece[owners == index]
            file.append(tiny_chunks(own), file.chunk_count + np.arange(len(own)))
            file.commit(0, 0, is_last=False, is_complete=False)
            master.add_frames(file.path.name, None, own)
        master.publish()
        done = sorted([*done, *piece])
        kept = read_master(master.path)
        assert kept.frame == (list(range(done[0], done[-1] + 1)) if every else done)
        expected = np.where(np.isin(kept.frame, done), kept.frame, -1)
        np.testing.assert_array_equal(kept.data[:, 0, 0].astype(np.int32), expected)
        np.testing.assert_array_equal(kept.present, expected >= 0)
        with h5py.File(master.path) as file:
            counts, columns = (file[f"entry/ingestd/peaks/{name}"][...] for name in ("nPeaks", "peakXPosRaw"))
        np.testing.assert_array_equal(counts, np.where(kept.present, expected % 4, 0))
        np.testing.assert_array_equal(columns, np.where(np.arange(3) < counts[:, None], expected[:, None], 0))
    for file in (master, *files):
        file.abandon()


def test_a_master_does_not_change_under_a_reader(tmp_path):
    master = new_master(tmp_path / "master.h5", 1)
    master.publish()
    with h5py.File(master.path) as reader:
        for number in range(3):
            master.add_frames("absent.h5", 0, np.array([number]))
            master.publish()
        assert reader["entry/data/data"].shape == (0, 1, 2)
    master.abandon()


def pixel_position(path, row, column):
    """A pixel's centre in metres, by the nxmx package's reading of the axes."""
    with h5py.File(path) as file:
        module = nxmx.NXmx(file).entries[0].instruments[0].detectors[0].modules[0]
        fast, slow = module.fast_pixel_direction, module.slow_pixel_direction
        origin = nxmx.get_cumulative_transformation(nxmx.get_dependency_chain(fast.depends_on))[0, :3, 3]
        steps = [axis.vector * axis[()].to("m").magnitude for axis in (fast, slow)]
    return origin / 1000 + (column + 0.5) * steps[0] + (row + 0.5) * steps[1]


@pytest.mark.parametrize("orientation", [1, 2, 3, 4])
def test_a_tilted_geometry_puts_pixels_where_pyfai_does(tmp_path, orientation):
    detector = Detector(1e-4, 2e-4, max_shape=(30, 50), orientation=orientation)
    integrator = AzimuthalIntegrator(0.1, 0.001, 0.003, 0.1, -0.2, 0.3, detector=detector, wavelength=1e-10)
    integrator.save(tmp_path / "tilted.poni")
    experiment = describe_experiment({"wavelength": 0}, "0", Geometry(tmp_path / "tilted.poni"), SETTINGS)
    master = new_master(tmp_path / "master.h5", 1, experiment, (30, 50))
    master.close((0, 0), datetime.now(UTC), {})

    along, up, right = integrator.position_array()[7, 41]
    expected = [-right, -up if orientation == 3 else up, along]
    np.testing.assert_allclose(pixel_position(master.path, 7, 41), expected, atol=1e-7)
    x, y, distance = experiment.placement.beam
    np.testing.assert_allclose(pixel_position(master.path, y - 0.5, x - 0.5), [0, 0, distance], atol=1e-9)
    assert (experiment.wavelength, experiment.unknown) == (pytest.approx(1), ["sensor_thickness"])


def test_the_geom_file_has_what_is_known_and_names_what_is_not():
    said = {
        "beam_center_x": 10,
        "beam_center_y": 20.5,
        "x_pixel_size": 1e-4,
        "y_pixel_size": 1e-4,
        "wavelength": 1.3,
    }
    experiment = describe_experiment(said, "0", None, SETTINGS)
    lines = geom_text(experiment, (30, 50), np.dtype("u2"), has_mask=False, has_peaks=True).splitlines()
    assert {
        "wavelength = 1.3 A",
        "; clen = (not known: fill it in) m",
        "res = 10000",
        "flag_morethan = 65534",
    } < {*lines}
    panel = ["min_fs = 0", "max_fs = 49", "min_ss = 0", "max_ss = 29", "fs = -x", "ss = -y"]
    assert lines[-8:] == [f"panel/{line}" for line in (*panel, "corner_x = 10", "corner_y = 20.5")]
