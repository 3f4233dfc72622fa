"""`output.files`: what a daemon writes, and that other programs read it."""

import contextlib
import io
import os
import re
import shutil
import subprocess
from pathlib import Path

import fabio
import h5py
import hdf5plugin
import numpy as np
import nxmx
import pytest
import yaml
import zmq
from nexusformat.nexus.validate import validate_application
from rsciio.arina import file_reader as read_arina

import ingestd
from ingestd.files.capture import CaptureReader
from ingestd.simulator.frames import bragg_spots, make_frames
from ingestd.simulator.geometry import Geometry, poni_text
from tests.commands import Command
from tests.files.kept import (
    FRAMES,
    HIT,
    HITS,
    assert_kept,
    counts,
    master_of,
    read_master,
    spoiled,
    stream_of,
)
from tests.files.test_nxmx import pixel_position
from tests.harness import Daemon, cpu_seconds_by_thread, random_frames, wait_until
from tests.service.web import free_http_address

CRYSTAL_SHAPE = (256, 256)


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    sections = {
        "input": {"end_wait": 0.05, "idle_timeout": 0.3},
        "analyses": {"stats": {}, "hit": HIT},
        "output": {"files": {"folder": "kept", "name": "{sample}/run_{series:04}", "frames_per_file": 4}},
        "control": free_http_address(),
    }
    with Daemon(tmp_path_factory.mktemp("keeping"), **sections) as running:
        running.control = ingestd.Control(sections["control"])
        yield running
        assert running.stop() == 0
        assert not list(running.folder.glob("kept/**/.*")), "hidden files are left"


def keep(daemon, messages, **preparation):
    if preparation:
        daemon.control.prepare(**preparation)
    outcome = daemon.run(messages)
    saved = daemon.saved(outcome)
    assert sum(counts(saved)) + sum(outcome.counts("corrupt", "duplicate")) == outcome.ledger["received"]
    assert saved["error"] is None
    return saved


def copy_of(master):
    """What `ingestd process` writes of it."""
    (config := master.with_suffix(".yaml")).write_text("analyses: {stats: {}}")
    with Command("process", config, master, "--output", master.parent / "copy", "--frames", "all") as command:
        return re.search(r"Wrote (\S+_master.h5)", command.stderr.read())[1]


def only(frames):
    return {"output": {"files": {"frames": frames}}}


def test_frames_are_the_senders_chunks_with_the_results_beside_them(daemon):
    stream = stream_of(7, count=10)
    saved = keep(daemon, stream.messages())
    names = [".nxs", "_master.h5", *(f"_data_00000{number}.h5" for number in (1, 2, 3))]
    assert saved["files"] == [f"{daemon.folder}/kept/unknown/run_0007{name}" for name in names]
    assert (counts(saved), saved["complete"]) == ((10, 0, 0), True)
    assert assert_kept(master_of(saved), FRAMES, range(10)).complete
    with h5py.File(saved["files"][3]) as file:
        data = file["entry/data/data"]
        assert [data.id.read_direct_chunk((row, 0, 0))[1] for row in range(3)] == stream.frames.payloads[4:]
        assert (len(data), data.attrs["image_nr_low"], data.attrs["image_nr_high"]) == (4, 5, 8)
    assert ingestd.open(saved["files"][0]).result("stats")["frame"].tolist() == list(range(10))
    assert daemon.status()["counters"]["payload_bytes_copied"] == 0

    # The same number again, as after the detector's restart.
    before = Path(saved["files"][2]).read_bytes()
    again = keep(daemon, stream_of(7, frames=FRAMES[::-1]).messages())
    assert master_of(again).name == "run_0007-2_master.h5"
    assert_kept(master_of(again), FRAMES[::-1], range(7))
    assert Path(saved["files"][2]).read_bytes() == before


@pytest.mark.parametrize(
    ("format", "encoding", "dtype"),
    [
        ("dectris-v1", "bslz4", "uint32"),
        ("dectris-v1", "lz4", "uint16"),
        ("dectris-v1", "none", ">u2"),
        ("dectris-v2", "bslz4", ">u2"),
        ("dectris-v2", "lz4", "uint32"),
        ("dectris-v2", "bszstd", "uint16"),
        ("array", "bslz4", "float32"),
        ("sls", "none", "uint16"),
    ],
)
def test_every_format_and_encoding_reads_back(daemon, series_numbers, format, encoding, dtype):
    frames = random_frames((33, 47), dtype, 5)
    saved = keep(daemon, stream_of(next(series_numbers), 5, format, frames, encoding).messages())
    assert_kept(master_of(saved), frames, range(5))


def test_each_channel_has_a_master_with_its_own_mask_and_threshold(daemon, series_numbers):
    masks = {"low": np.eye(32, 40, dtype="u4") * 2, "../high": np.eye(32, 40, 1, dtype="u4") * 16}
    metadata = {"threshold_energy": {"low": 4000.0, "../high": 9000.0}}
    stream = stream_of(next(series_numbers), channels=list(masks), mask=masks, metadata=metadata)
    saved = keep(daemon, stream.messages())
    assert counts(saved) == (14, 0, 0)
    for index, (channel, suffix) in enumerate(
        zip(masks, ("_low_master.h5", "__._high_master.h5"), strict=True)
    ):
        assert_kept(master_of(saved, suffix), np.roll(FRAMES, -index, axis=0), range(7))
        with h5py.File(master_of(saved, suffix)) as file:
            detector = file["entry/instrument/detector"]
            np.testing.assert_array_equal(detector["pixel_mask"], masks[channel])
            assert detector["threshold_energy"][()] == metadata["threshold_energy"][channel]
            assert (detector["flatfield"][...] == 1).all()


def test_lost_and_corrupt_frames_keep_their_rows_and_corrupt_messages_are_kept(daemon, series_numbers):
    stream = stream_of(next(series_numbers), 14, "dectris-v1")
    images = {number: stream.image(number) for number in (2, 1, 3, 8, 9, 10, 11, 12)}
    images[9], images[11][2] = spoiled(images[9]), images[11][2][:-5]
    saved = keep(daemon, [stream.start(), *images.values(), stream.image(3), stream.end()])
    assert (counts(saved), saved["complete"]) == ((6, 0, 0), False)
    assert not assert_kept(master_of(saved), FRAMES, range(14), absent={0, 4, 5, 6, 7, 9, 11, 13}).complete
    with CaptureReader(master_of(saved, "_corrupt.zmqcap")) as capture:
        assert sorted(capture) == sorted([images[9], images[11]])

    data = ingestd.process(master_of(saved), {"analyses": {"stats": {}}})
    assert data.result("stats")["frame"].tolist() == [1, 2, 3, 8, 10, 12]
    assert data.ledger["missing"] == [[0, 0], [4, 7], [9, 9], [11, 11], [13, 13]]
    assert_kept(copy_of(master_of(saved)), FRAMES, range(14), absent={0, 4, 5, 6, 7, 9, 11, 13})


def test_frames_of_another_shape_get_a_master_of_their_own(daemon, series_numbers):
    number, small = next(series_numbers), FRAMES[:, :8, :8].copy()
    first, second = stream_of(number, 4, "dectris-v1"), stream_of(number, 4, "dectris-v1", small)
    saved = keep(daemon, [first.start(), *map(first.image, (0, 1)), *map(second.image, (2, 3)), first.end()])
    masters = [name for name in saved["files"] if name.endswith("_master.h5")]
    assert_kept(masters[0], FRAMES, range(4), absent={2, 3})
    assert_kept(masters[1], small, range(4), absent={0, 1})


def test_a_flag_keeps_its_frames_and_all_results_stay(daemon, series_numbers):
    stream = stream_of(next(series_numbers), 14, "dectris-v1")
    messages = list(stream.messages())
    messages[1 + 8] = spoiled(messages[1 + 8])
    saved = keep(daemon, messages, settings=only("hit.sum"))
    assert counts(saved) == (5, 8, 0)
    assert_kept(master_of(saved), FRAMES, [*HITS, 11, 12])
    assert len(ingestd.open(saved["files"][0]).result("stats")["frame"]) == 13
    with h5py.File(master_of(saved, "_data_000002.h5")) as file:
        np.testing.assert_array_equal(file["entry/data/data"], FRAMES[[5]])
    # Processed again, the hits keep their numbers.
    again = ingestd.process(master_of(saved), {"analyses": {"stats": {}}})
    assert (again.result("stats")["frame"].tolist(), again.ledger["complete"]) == ([*HITS, 11, 12], True)
    assert assert_kept(copy_of(master_of(saved)), FRAMES, [*HITS, 11, 12]).complete


def test_without_a_hit_or_with_none_nothing_is_written(daemon, series_numbers):
    saved = keep(daemon, stream_of(next(series_numbers), 1).messages(), settings=only("hit.sum"))
    assert (counts(saved), saved["complete"], read_master(master_of(saved)).frame) == ((0, 1, 0), True, [])
    saved = keep(daemon, stream_of(next(series_numbers)).messages(), settings=only("none"))
    assert (counts(saved), saved["complete"], len(saved["files"])) == ((0, 7, 0), True, 1)


def test_in_doubt_a_frame_is_kept(daemon, series_numbers):
    np.save(daemon.folder / "misfit.npy", np.zeros((3, 3)))
    misfit = only("hit.sum") | {"corrections": {"mask": "misfit.npy"}}
    no_flag = only("image.image") | {"analyses": {"image": {}}}
    for settings in (misfit, no_flag):
        saved = keep(daemon, stream_of(next(series_numbers)).messages(), settings=settings)
        assert counts(saved) == (7, 0, 0)
        assert_kept(master_of(saved), FRAMES, range(7))
    [warning] = ingestd.open(saved["files"][0]).warnings
    assert "image.image is no array with one number a frame" in warning


def crystal_frames():
    frames = make_frames("crystal", CRYSTAL_SHAPE, "uint16", 4)
    return frames, [index for index in range(4) if len(bragg_spots(CRYSTAL_SHAPE, index))]


def test_hits_come_with_their_peaks_and_a_geom_file(daemon, series_numbers):
    frames, hits = crystal_frames()
    assert 0 < len(hits) < 4
    spots = {"type": "peaks", "center": Geometry(CRYSTAL_SHAPE).beam_center, "min_peaks": 3}
    settings = only("spots.hit") | {"analyses": {"spots": spots}}
    saved = keep(daemon, stream_of(next(series_numbers), 4, frames=frames).messages(), settings=settings)
    assert_kept(master_of(saved), frames, hits)
    found = ingestd.open(saved["files"][0]).result("spots")
    geom = dict(re.findall(r"(?m)^(\S+) = (.*)$", master_of(saved, ".geom").read_text()))
    with h5py.File(master_of(saved)) as file:
        table = file[geom["peak_list"]]
        np.testing.assert_array_equal(table["nPeaks"], found["count"][hits])
        for name, array in {
            "peakXPosRaw": "column",
            "peakYPosRaw": "row",
            "peakTotalIntensity": "intensity",
        }.items():
            lists = np.split(found[array], found["count"].cumsum())
            for row, frame in enumerate(hits):
                np.testing.assert_array_equal(table[name][row, : found["count"][frame]], lists[frame])
        assert len(file[geom["data"]]) == len(hits)
    corner = float(geom["panel/corner_y"]), float(geom["panel/corner_x"])
    assert corner == pytest.approx(Geometry(CRYSTAL_SHAPE).beam_center)


@pytest.fixture(scope="module")
def square(daemon, series_numbers):
    """A master as other programs get it, with its frames."""
    frames = FRAMES[:, :, :32].copy()
    goniometer = {
        "goniometer": {"omega": {"start": 10.0, "increment": 0.5}, "chi": {"start": 0, "increment": 0}}
    }
    stream = stream_of(next(series_numbers), 9, frames=frames, mask=np.eye(32), metadata=goniometer)
    saved = keep(daemon, stream.messages(), sample="lysozyme")
    return master_of(saved), frames[np.arange(9) % 7]


def errors_of_nxvalidate(path):
    with contextlib.redirect_stdout(io.StringIO()):
        return validate_application(path)[1]


def test_nxmx_and_nxvalidate_take_the_master(square):
    path, geometry = square[0], Geometry((32, 32))
    assert errors_of_nxvalidate(path) == 0
    row, column = geometry.beam_center
    position = pixel_position(path, row - 0.5 + 2, column - 0.5 + 1)
    np.testing.assert_allclose(position, [-75e-6, -150e-6, geometry.distance_m])
    with h5py.File(path) as file:
        entry = nxmx.NXmx(file).entries[0]
        detector, [sample] = entry.instruments[0].detectors[0], entry.samples
        assert entry.instruments[0].beams[0].incident_wavelength.to("angstrom").magnitude == pytest.approx(1)
        assert (detector.sensor_material, detector.bit_depth_readout, sample.name) == ("Si", 16, "lysozyme")
        assert sample.depends_on[()].to("deg").magnitude.tolist() == [10 + 0.5 * n for n in range(9)]
        assert entry.start_time <= entry.end_time
        assert list(file["entry/data"]) == ["data"]


def test_fabio_and_rosettasciio_read_the_frames(square):
    path, frames = square
    with fabio.open(path) as image:
        np.testing.assert_array_equal([image.getframe(index).data for index in range(image.nframes)], frames)
    [scan] = read_arina(path, navigation_shape=(3, 3))
    np.testing.assert_array_equal(scan["data"], frames.reshape(3, 3, 32, 32))


@pytest.mark.skipif(not shutil.which("h5dump"), reason="h5dump is not installed")
def test_the_systems_h5dump_reads_the_frames(square, tmp_path):
    path, frames = square
    for options in (["-d", "/entry/data/data", "-b", "-o", tmp_path / "frames"], []):
        environment = os.environ | {"HDF5_PLUGIN_PATH": hdf5plugin.PLUGIN_PATH}
        subprocess.run(["h5dump", *options, path], env=environment, check=True, capture_output=True)
    assert (tmp_path / "frames").read_bytes() == frames.tobytes()


def test_what_the_sender_does_not_say_comes_from_the_settings_or_is_named(daemon, series_numbers):
    saved = keep(daemon, stream_of(next(series_numbers), format="array", dialect="stins").messages())
    assert errors_of_nxvalidate(master_of(saved)) == 0
    with h5py.File(master_of(saved)) as file:
        assert np.isnan(file["entry/instrument/detector/distance"][()])
        assert b"distance" in file["entry/ingestd/unknown"][...]

    (daemon.folder / "near.poni").write_text(poni_text((32, 40)))
    np.save(daemon.folder / "mask.npy", np.eye(32, 40))
    np.save(daemon.folder / "flat.npy", np.full((32, 40), 2.0))
    settings = {
        "analyses": {"iq": {"type": "azimuthal", "poni": "near.poni", "bins": 8}},
        "corrections": {"mask": "mask.npy", "flat": "flat.npy"},
    }
    messages = stream_of(next(series_numbers), format="array", dialect="stins").messages()
    with h5py.File(master_of(keep(daemon, messages, settings=settings))) as file:
        detector, geometry = file["entry/instrument/detector"], Geometry((32, 40))
        placed = [detector[name][()] for name in ("beam_center_y", "beam_center_x", "distance")]
        assert placed == pytest.approx([*geometry.beam_center, geometry.distance_m])
        np.testing.assert_array_equal(detector["pixel_mask"], 256 * np.eye(32, 40))
        assert (detector["flatfield"][...] == 0.5).all()


@pytest.mark.parametrize("text", ["../../out", "/etc/x", "..", "", "a\0b", "é" * 300, "link", "file"])
def test_a_detectors_text_never_leads_out_of_the_folder(daemon, series_numbers, tmp_path, text):
    folder = daemon.folder / "kept"
    (folder / "link").unlink(missing_ok=True)
    (folder / "link").symlink_to(tmp_path)
    (folder / "file").touch()
    stream = stream_of(next(series_numbers), 1, start_appendix={"dir": text})
    saved = keep(daemon, stream.messages(), name="{metadata.user_data.dir}/{metadata.user_data.dir}")
    assert counts(saved) == (1, 0, 0)
    assert all(Path(name).resolve().is_relative_to(folder) for name in saved["files"])
    assert not list(tmp_path.iterdir())


def test_files_can_be_read_while_they_grow(daemon, series_numbers):
    stream = stream_of(next(series_numbers), 10)
    series, path = daemon.control.prepare("growing"), daemon.folder / "kept/growing_master.h5"
    daemon.send([stream.start()])
    for count in (3, 6):
        daemon.send(map(stream.image, range(count - 3, count)))
        wait_until(lambda count=count: path.exists() and len(read_master(path).frame) == count, "the frames")
        assert not assert_kept(path, FRAMES, range(count)).complete
    assert series.status()["received"] == 6
    series.abort()
    assert (outcome := series.wait()).state == outcome.ledger["reason"] == "aborted"
    assert counts(daemon.saved(daemon.next_outcome())) == (6, 0, 0)
    assert_kept(path, FRAMES, range(10), absent=range(6, 10))


def test_several_connections_write_large_frames_to_files_of_their_own(start_daemon):
    frames = random_frames((600, 1000), "uint16", 3)
    daemon = start_daemon(
        input={"connections": 3}, analyses={"stats": {}}, output={"files": {"folder": "kept"}}
    )
    saved = keep(daemon, stream_of(1, 20, frames=frames).messages())
    assert_kept(master_of(saved), frames, range(20))
    assert sum("_data_" in name for name in saved["files"]) in range(3, 10)
    # Small ones share a file, in the order of their numbers.
    saved = keep(daemon, stream_of(2, 5000).messages())
    assert_kept(master_of(saved), FRAMES, range(5000))
    assert sum("_data_" in name for name in saved["files"]) == 1


def test_several_threads_write_one_connections_files_in_turn(start_daemon):
    daemon = start_daemon(analyses={"stats": {}}, output={"files": {"folder": "kept", "frames_per_file": 7}})
    saved = keep(daemon, stream_of(1, 100).messages())
    assert_kept(master_of(saved), FRAMES, range(100))
    data_files = [name for name in saved["files"] if "_data_" in name]
    assert [name[-9:-3] for name in data_files] == [f"{number:06}" for number in range(1, 16)]
    for number, name in enumerate(data_files):
        with h5py.File(name) as file:
            wanted = np.arange(7 * number, min(100, 7 * number + 7)) % len(FRAMES)
            np.testing.assert_array_equal(file["entry/data/data"], FRAMES[wanted])
    assert {"files-0", "files-1"} <= cpu_seconds_by_thread(daemon.process.pid).keys()


def test_files_are_output_enough_and_a_stop_closes_them(tmp_path):
    with zmq.Context() as context, context.socket(zmq.PUSH) as sender:
        sender.linger = 0
        sender.bind("tcp://127.0.0.1:*")
        settings = {"endpoints": sender.last_endpoint.decode(), "every": 2}
        config = {"input": settings, "ring": {"slot_size": "1 MiB"}, "output": {"files": {"folder": "kept"}}}
        (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
        with Command("run", tmp_path / "config.yaml") as daemon:
            stream, path = stream_of(1, 10), tmp_path / "kept/series_000001_master.h5"
            for message in (stream.start(), *map(stream.image, (1, 3, 7))):
                sender.send_multipart(message)
            wait_until(lambda: path.exists() and 7 in read_master(path).frame, "the frames")
            daemon.terminate()
            assert "series 1 is saved: 3 written" in daemon.finish()[1]
    assert_kept(path, FRAMES, [1, 3, 5, 7, 9], absent={5, 9})
    assert ingestd.open(tmp_path / "kept/series_000001.nxs").ledger["reason"] == "shutdown"


def test_process_writes_the_same(square, tmp_path):
    path, frames = square
    config = {"analyses": {"hit": HIT}, "output": {"files": {"folder": "unused", "frames": "hit.sum"}}}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config | {"corrections": {"stream_mask": False}}))
    for options in ([], ["--frames", "all"]):
        with Command(
            "process", tmp_path / "config.yaml", path, "--output", tmp_path / "out", *options
        ) as command:
            command.finish()
    assert_kept(tmp_path / f"out/{path.stem}_master.h5", frames, [*HITS, 8])
    assert_kept(tmp_path / f"out/{path.stem}-2_master.h5", frames, range(9))
    assert len(ingestd.open(tmp_path / f"out/{path.stem}.nxs").result("hit")["frame"]) == 9
    copy = tmp_path / f"out/{path.stem}-2_master.h5"
    np.testing.assert_allclose(pixel_position(copy, 3, 4), pixel_position(path, 3, 4))
    with h5py.File(copy) as file:
        assert file["entry/sample/transformations/omega"][1] == 10.5
    assert not (tmp_path / "unused").exists()
