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
    assert "several stacks (/darks, /scan/plot/patterns)" in refusal("replay", path, "tcp://127.0.0.1:*")
    assert "no images at /lights" in refusal("replay", f"{path}::/lights", "tcp://127.0.0.1:*")
    with open_stack(path, "/flat", "array", pytest.fail) as stream:
        assert [pixels for _, pixels in stream.messages()] == [FRAMES[0].tobytes()]

    with h5py.File(path, "a") as file:
        file.attrs["default"], file["scan"].attrs["default"] = "scan", "plot"
        file["scan/plot"].attrs["signal"] = "patterns"
    with open_stack(path, None, "array", pytest.fail) as stream:
        header, pixels = stream.image(4)
        assert (stream.count, json.loads(header)["endianness"]) == (6, "big")
    assert pixels == FRAMES[4].astype(">i4").tobytes()
