import json

import cbor2
import h5py
import hdf5plugin
import numpy as np
import pytest
import zmq

from ingestd.errors import UserError
from ingestd.simulator.compress import compress
from ingestd.simulator.frames import make_frames
from ingestd.simulator.stack import open_stack
from tests.commands import Command, open_socket, refusal
from tests.files.facility_files import write, write_channels
from tests.harness import Daemon, assert_stats, valid_pixels

FRAMES = make_frames("powder", (30, 41), "uint16", 6)
WHOLE_FRAMES = {"chunks": (1, 30, 41)}


def write_master(folder, files=(1, 2)):
    with h5py.File(folder / "scan_master.h5", "w") as master:
        for number in (1, 2, 3):
            link = h5py.ExternalLink(f"scan_data_{number:06}.h5", "/entry/data/data")
            master[f"entry/data/data_{number:06}"] = link
        detector = master.create_group("entry/instrument/detector")
        detector["detectorSpecific/pixel_mask"] = (FRAMES[0] == 65535).astype("u4")
        detector["description"] = np.bytes_("Dectris EIGER2")
        for name, value, unit in [
            ("frame_time", 20, "ms"),
            ("x_pixel_size", 75, "um"),
            ("count_time", 1, "?"),
        ]:
            detector[name] = value
            detector[name].attrs["units"] = np.bytes_(unit)
    for number, frames in zip(files, (FRAMES[:4], FRAMES[4:]), strict=False):
        with h5py.File(folder / f"scan_data_{number:06}.h5", "w") as file:
            # Not the simulator's block size, so that a chunk compressed again would show.
            file.create_dataset("entry/data/data", data=frames, **WHOLE_FRAMES, **hdf5plugin.Bitshuffle(256))
    return folder / "scan_master.h5"


def test_a_master_file_plays_with_its_chunks_mask_and_geometry(tmp_path):
    with Command("replay", write_master(tmp_path), "tcp://127.0.0.1:*") as replay:
        assert "first 2 of 3 data files" in replay.wait_for("scan_data_000003.h5")
        with open_socket(zmq.PULL, *replay.endpoints()) as receiver:
            start, *images, end = (cbor2.loads(receiver.recv()) for _ in range(8))
        replay.finish()

    assert (start["number_of_images"], start["frame_time"], end["type"]) == (6, 0.02, "end")
    assert (start["detector_description"], start["pixel_size_x"]) == ("Dectris EIGER2", pytest.approx(75e-6))
    assert {"count_time", "beam_center_x", "incident_wavelength"}.isdisjoint(start)
    assert start["pixel_mask"]["threshold_1"].value[1].value == (FRAMES[0] == 65535).astype("<u4").tobytes()
    with h5py.File(tmp_path / "scan_data_000002.h5") as file:
        _, chunk = file["entry/data/data"].id.read_direct_chunk((1, 0, 0))
    assert images[5]["data"]["threshold_1"].value[1].value.value == ("bslz4", 2, chunk)


@pytest.mark.parametrize("files", [(), (1, 3)])
def test_a_hole_among_the_data_files_is_refused(tmp_path, files):
    with (
        pytest.raises(UserError, match="put it in the same folder"),
        open_stack(write_master(tmp_path, files), None, "dectris-v2", pytest.fail),
    ):
        pass


@pytest.mark.parametrize(
    ("storage", "format", "encoding"),
    [
        ({**WHOLE_FRAMES, **hdf5plugin.Bitshuffle(cname="zstd")}, "dectris-v2", "bszstd"),
        ({**WHOLE_FRAMES, **hdf5plugin.LZ4()}, "dectris-v2", "lz4-hdf5"),
        ({**WHOLE_FRAMES, **hdf5plugin.LZ4()}, "dectris-v1", "none"),
        ({**WHOLE_FRAMES, **hdf5plugin.Bitshuffle(cname="none")}, "dectris-v2", "none"),
        ({"chunks": (2, 30, 41), **hdf5plugin.Bitshuffle()}, "array", "none"),
        ({**WHOLE_FRAMES, "compression": "gzip"}, "sls", "none"),
    ],
)
def test_chunks_go_as_they_are_only_where_the_format_has_their_encoding(tmp_path, storage, format, encoding):
    with h5py.File(tmp_path / "stack.h5", "w") as file:
        dataset = file.create_dataset("anywhere", (7, 30, 41), "u2", **storage)
        dataset[:6] = FRAMES
        file.flush()
        expected = FRAMES[4].tobytes() if encoding == "none" else dataset.id.read_direct_chunk((4, 0, 0))[1]
    warnings = []
    with open_stack(tmp_path / "stack.h5", None, format, warnings.append) as stream:
        assert ["never written" in warning for warning in warnings] == [True]
        assert (stream.count, stream.frames.encoding) == (7, encoding)
        assert stream.frames.payloads[4] == expected
        assert stream.frames.payloads[6] == compress(np.zeros_like(FRAMES[0]), encoding), "never written"


def test_the_stack_is_found_or_asked_for(tmp_path):
    path = tmp_path / "scan.nxs"
    with h5py.File(path, "w") as file:
        file["scan/plot/patterns"] = FRAMES.reshape(2, 3, 30, 41).astype(">i4")
        file["darks"] = FRAMES[:2]
        file["flat"] = FRAMES[0]
    assert "2 stacks of images (/darks, /scan/plot/patterns)" in refusal("replay", path, "tcp://127.0.0.1:*")
    assert "it has no /lights" in refusal("replay", f"{path}::/lights", "tcp://127.0.0.1:*")
    with open_stack(path, "/flat", "array", pytest.fail) as stream:
        assert [pixels for _, pixels in stream.messages()] == [FRAMES[0].tobytes()]

    with h5py.File(path, "a") as file:
        file.attrs["default"], file["scan"].attrs["default"] = "scan", "plot"
        file["scan/plot"].attrs["signal"] = "patterns"
    with open_stack(path, None, "array", pytest.fail) as stream:
        header, pixels = stream.image(4)
        assert (stream.count, json.loads(header)["endianness"]) == (6, "big")
    assert pixels == FRAMES[4].astype(">i4").tobytes()


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("replay"), analyses={"stats": {}}) as running:
        yield running


def replayed(daemon, path, format="dectris-v2", channel=None):
    with open_stack(path, None, format, pytest.fail, channel) as stream:
        return daemon.run(stream.messages())


@pytest.mark.parametrize(
    ("format", "about_the_frames"),
    [
        (
            "dectris-v1",
            "bit_depth_image compression nimages ntrigger x_pixels_in_detector y_pixels_in_detector",
        ),
        (
            "dectris-v2",
            "type series_id series_unique_id channels image_dtype image_size_x image_size_y number_of_images",
        ),
    ],
    ids=["v1", "v2"],
)
def test_a_bare_file_is_announced_with_nothing_but_its_name(daemon, tmp_path, format, about_the_frames):
    frames = np.random.default_rng(0).normal(size=(6, 30, 41))
    outcome = replayed(daemon, write(tmp_path / "bare.h5", {"frames": frames}), format)
    assert set(outcome.start["metadata"]) - set(about_the_frames.split()) == {"source_file"}
    assert outcome.start["metadata"]["source_file"] == "bare.h5"
    stats = outcome.result("stats")
    np.testing.assert_array_equal(stats["max"], frames.astype("f4").max(axis=(1, 2)))
    assert np.isnan(stats["time"]).all()


@pytest.mark.parametrize(
    ("format", "cutoff"),
    [("dectris-v1", "countrate_correction_count_cutoff"), ("dectris-v2", "saturation_value")],
)
def test_what_the_file_says_is_announced_and_no_more(daemon, tmp_path, format, cutoff):
    said = {
        "saturation_value": 900,
        "error_value": 901,
        "distance": 0.2,
        "frame_time": 0.5,
        "pixel_mask": np.eye(30, 41),
    }
    items = {f"entry/instrument/detector/{name}": value for name, value in said.items()}
    path = write(tmp_path / "a.h5", items | {"entry/data/data": FRAMES})
    outcome = replayed(daemon, path, format)
    metadata, stats = outcome.start["metadata"], outcome.result("stats")
    assert [metadata[name] for name in (cutoff, "error_value", "detector_distance")] == [900, 901, 0.2]
    assert "detector_translation" not in metadata
    assert stats["time"].tolist() == [0, 0.5, 1, 1.5, 2, 2.5]
    assert_stats(stats, FRAMES, valid_pixels(FRAMES) & ~np.eye(30, 41, dtype=bool))
    with open_stack(path, None, format, pytest.fail) as stream:
        assert not any(word in b"".join(stream.start()) for word in (b"flatfield", b"table"))

    warnings = []
    with open_stack(path, None, "sls", warnings.append) as stream:
        header = json.loads(stream.image(0)[0])
    assert (header["fname"], header["detType"], header["expLength"]) == ("a.h5", 0, 0)
    assert "cannot carry the file's mask or saturation value or error value" in warnings[0]


def test_channels_are_sent_with_their_masks_and_thresholds(daemon, tmp_path):
    path = write_channels(tmp_path / "a_master.h5", FRAMES.reshape(3, 2, 30, 41))
    both, second = replayed(daemon, path), replayed(daemon, path, "dectris-v1", "threshold_2")
    assert both.start["metadata"]["threshold_energy"] == {"threshold_1": 4000, "threshold_2": 8000}
    assert second.start["metadata"]["threshold_energy"] == 8000
    for index, stats in [
        (0, both.result("stats", "threshold_1")),
        (1, both.result("stats", "threshold_2")),
        (1, second.result("stats")),
    ]:
        frames = FRAMES[index::2]
        assert_stats(stats, frames, valid_pixels(frames) & ~np.eye(30, 41, index, dtype=bool))
    assert "choose it with --channel" in refusal("replay", path, "tcp://127.0.0.1:*", "--format", "array")
