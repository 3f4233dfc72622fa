"""Frames from HDF5 files, arrays and image files."""

import bz2
import gzip
import os
import subprocess
import sys
from pathlib import Path

import fabio
import h5py
import hdf5plugin
import numpy as np
import pytest

from ingestd.errors import UserError
from ingestd.files.frames import hdf5_chunks
from ingestd.files.frames.array import ArrayFrames
from ingestd.files.frames.hdf5 import Hdf5Frames
from ingestd.files.frames.images import ImageFiles
from ingestd.files.frames.source import UnreadableFrameError
from ingestd.formats.events import Codec
from ingestd.formats.host_decode import decode_chunk

FRAMES = np.random.default_rng(0).poisson(2, (12, 30, 41)).astype("u2")
WHOLE = {"chunks": (1, 30, 41)}
BSLZ4 = {**WHOLE, **hdf5plugin.Bitshuffle()}


def read_all(source, buffer_frames=3.3):
    """Give each frame's codec, and the frames. One that cannot be read has its error in place of a codec."""
    buffer = np.empty(int(buffer_frames * source.layout.frame_bytes), np.uint8)
    codecs, frames = [], []
    while len(codecs) < source.count:
        try:
            runs = source.read(buffer, len(codecs))
        except UnreadableFrameError as error:
            assert error.number == len(codecs)
            codecs.append(str(error))
            continue
        for run in runs:
            for number, offset, size in zip(run.numbers, run.offsets, run.sizes, strict=True):
                assert number == len(codecs)
                codecs.append(run.layout.codec)
                frames.append(decode_chunk(buffer[offset : offset + size].data, run.layout))
    assert {(frame.shape, frame.dtype) for frame in frames} == {(source.shape, source.dtype)}
    return codecs, np.array(frames)


def write(path, frames=FRAMES, file_options=None, **storage):
    with h5py.File(path, "w", **(file_options or {})) as file:
        file.create_dataset("entry/data/data", data=frames, **storage)
    return path


@pytest.mark.parametrize("file_options", [{}, {"userblock_size": 1024}, {"libver": "latest"}], ids=str)
@pytest.mark.parametrize(
    ("storage", "codec"),
    [
        (BSLZ4, Codec.BSLZ4),
        ({**BSLZ4, "maxshape": (None, 30, 41)}, Codec.BSLZ4),
        ({**BSLZ4, "dtype": ">u2"}, Codec.BSLZ4),
        ({**WHOLE, **hdf5plugin.Bitshuffle(cname="zstd")}, Codec.BSZSTD),
        ({**WHOLE, **hdf5plugin.LZ4()}, Codec.LZ4_BLOCKS),
        (WHOLE, Codec.RAW),
        ({}, Codec.RAW),
        ({"dtype": ">u2"}, Codec.RAW),
        ({**BSLZ4, "maxshape": (12, None, 41)}, None),
        ({**BSLZ4, "fletcher32": True}, None),
        ({**BSLZ4, "chunks": (5, 30, 41)}, None),
        ({"chunks": (1, 7, 41), "compression": "gzip", "dtype": ">u2"}, None),
    ],
)
def test_chunks_stay_compressed_where_the_device_takes_them(
    tmp_path, monkeypatch, file_options, storage, codec
):
    monkeypatch.setattr(hdf5_chunks, "_BYTES_FOR_A_THREAD", 500)
    if codec:
        monkeypatch.setattr(Hdf5Frames, "_pixels", lambda *_: pytest.fail("HDF5 was asked for pixels"))
    with Hdf5Frames(write(tmp_path / "a.h5", FRAMES, file_options, **storage)) as source:
        codecs, frames = read_all(source)
        assert (source.codecs, source.warnings, source.has_detector_group) == ([codec], [], False)
    assert set(codecs) == {codec or Codec.RAW}
    np.testing.assert_array_equal(frames, FRAMES, strict=True)


@pytest.mark.parametrize("maxshape", [None, (None, 4, 30, 41), (3, None, 30, 41), (None, None, 30, 41)])
@pytest.mark.parametrize("chunks", [(1, 1, 30, 41), (2, 2, 30, 41)])
def test_a_scan_is_run_through_in_row_major_order(tmp_path, maxshape, chunks):
    scan = FRAMES.reshape(3, 4, 30, 41)
    path = write(
        tmp_path / "a.h5", scan, {"libver": "latest"}, maxshape=maxshape, **BSLZ4 | {"chunks": chunks}
    )
    with Hdf5Frames(path) as source:
        np.testing.assert_array_equal(read_all(source, 7)[1], FRAMES)
        (run,) = source.read(np.empty(1 << 20, np.uint8), 5, 7)
        assert run.numbers.tolist() == [5, 6]


def test_skipped_filters_and_unwritten_chunks(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("frames", (5, 30, 41), "u2", fillvalue=9, **BSLZ4)
        dataset[4], dataset[0] = FRAMES[4], FRAMES[0]
        dataset.id.write_direct_chunk((1, 0, 0), FRAMES[1].tobytes(), filter_mask=1)
        file.create_dataset("nothing", (2, 30, 41), "u2", **BSLZ4)
        file.create_dataset("single", data=FRAMES[3], chunks=(30, 41), **hdf5plugin.Bitshuffle())
    with Hdf5Frames(f"{tmp_path}/a.h5::/frames") as source:
        codecs, frames = read_all(source, 10)
        assert "2 of the 5 chunks" in source.warnings[0]
    assert codecs == [Codec.BSLZ4, *[Codec.RAW] * 3, Codec.BSLZ4]
    np.testing.assert_array_equal(frames, [FRAMES[0], FRAMES[1], *np.full((2, 30, 41), 9), FRAMES[4]])
    with Hdf5Frames(f"{tmp_path}/a.h5::nothing") as source:
        assert not read_all(source)[1].any()
    with Hdf5Frames(f"{tmp_path}/a.h5::single") as source:
        codecs, frames = read_all(source)
    assert (codecs, frames.tobytes()) == ([Codec.BSLZ4], FRAMES[3].tobytes())


def test_noise_fits_a_buffer_of_one_frame(tmp_path):
    noise = np.random.default_rng(0).integers(0, 65536, (2, 30, 41), "u2")
    with Hdf5Frames(write(tmp_path / "a.h5", noise, **BSLZ4)) as source:
        np.testing.assert_array_equal(read_all(source, 1)[1], noise)


def test_a_type_that_only_hdf5_understands_is_converted_by_it(tmp_path):
    twelve_bits = h5py.h5t.STD_U16LE.copy()
    twelve_bits.set_precision(12)
    twelve_bits.set_offset(4)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        h5py.h5d.create(file.id, b"frames", twelve_bits, h5py.h5s.create_simple(FRAMES.shape))
        file["frames"][...] = FRAMES
    with Hdf5Frames(tmp_path / "a.h5") as source:
        np.testing.assert_array_equal(read_all(source)[1], FRAMES)


def test_one_bad_frame_costs_only_itself(tmp_path):
    wide = FRAMES.astype("i8")
    wide[7, 0, 0] = 2**40
    with h5py.File(write(tmp_path / "a.h5", wide, **WHOLE, compression="gzip"), "r+") as file:
        file["entry/data/data"].id.write_direct_chunk((1, 0, 0), b"damaged")
    with Hdf5Frames(tmp_path / "a.h5") as source:
        codecs, frames = read_all(source)
    assert "damaged" in codecs[1]
    assert "1099511627776 does not fit int32" in codecs[7]
    np.testing.assert_array_equal(frames, np.delete(FRAMES, [1, 7], axis=0))


def test_a_file_that_shrinks_is_not_misread(tmp_path):
    with Hdf5Frames(path := write(tmp_path / "a.h5")) as source:
        os.truncate(path, path.stat().st_size - 1)
        codecs, frames = read_all(source, 20)
    assert "the file ends before" in codecs[11]
    np.testing.assert_array_equal(frames, FRAMES[:11])


def write_master(folder):
    with h5py.File(folder / "master.h5", "w") as master:
        for number, frame in enumerate(FRAMES, 1):
            write(folder / f"{number}.h5", frame[None], **BSLZ4)
            master[f"entry/data/data_{number:06}"] = h5py.ExternalLink(f"{number}.h5", "/entry/data/data")
        detector = master.create_group("entry/instrument/detector")
        detector.create_dataset("pixel_mask", data=FRAMES[0].astype("u4"), **BSLZ4 | {"chunks": (30, 41)})
        detector["count_time"] = 0.5
    return folder / "master.h5"


def test_a_master_file_has_one_data_file_open_at_a_time(tmp_path):
    def descriptors():
        return len(list(Path("/proc/self/fd").iterdir()))

    path, before = write_master(tmp_path), descriptors()
    with Hdf5Frames(path) as source:
        np.testing.assert_array_equal(read_all(source)[1], FRAMES)
        assert descriptors() == before + 2
        np.testing.assert_array_equal(source.mask, FRAMES[0])
        assert (source.metadata, source.has_detector_group) == (
            {"count_time": 0.5, "source_file": "master.h5"},
            True,
        )
    assert descriptors() == before


def test_a_detector_group_is_known_by_its_class(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["scan/plot/frames"] = file["other/frames"] = FRAMES
        file.create_group("scan/beamline").attrs["NX_class"] = "NXinstrument"
        file.create_group("scan/beamline/lambda").attrs["NX_class"] = np.bytes_("NXdetector")
    for dataset, described in [("scan/plot/frames", True), ("other/frames", False)]:
        with Hdf5Frames(f"{tmp_path}/a.h5::{dataset}") as source:
            assert source.has_detector_group == described


READ_IN_A_NEW_PROCESS = """
import sys, numpy
from ingestd.files.frames.hdf5 import Hdf5Frames
from ingestd.files.frames.source import UnreadableFrameError
if sys.argv[2] == "absent":
    sys.modules["hdf5plugin"] = None
with Hdf5Frames(sys.argv[1]) as source:
    try:
        runs = source.read(buffer := numpy.zeros(1 << 20, "u1"), 0)
        print(runs[-1].numbers[-1], bool(sys.modules.get("hdf5plugin")), buffer.view("u2").sum())
    except UnreadableFrameError as error:
        print(error)
"""


def test_hdf5plugin_is_needed_only_for_what_hdf5_decodes(tmp_path):
    def read(path, plugin):
        return subprocess.check_output([sys.executable, "-c", READ_IN_A_NEW_PROCESS, path, plugin], text=True)

    assert read(write_master(tmp_path), "absent").startswith("11 False")
    assert read(write(tmp_path / "gzip.h5", compression="gzip"), "present") == f"11 False {FRAMES.sum()}\n"
    layout = h5py.VirtualLayout(FRAMES.shape, "u2")
    layout[:] = h5py.VirtualSource(
        write(tmp_path / "a.h5", **BSLZ4 | {"chunks": (2, 30, 41)}), "entry/data/data", FRAMES.shape
    )
    with h5py.File(tmp_path / "virtual.h5", "w") as file:
        file.create_virtual_dataset("frames", layout)
    assert read(tmp_path / "virtual.h5", "present") == f"11 True {FRAMES.sum()}\n"
    assert "needs the package hdf5plugin" in read(tmp_path / "virtual.h5", "absent")


def write_virtual(path, *sources):
    """Each source, a file's name and a dataset's, stands for all of FRAMES."""
    layout = h5py.VirtualLayout((len(sources), *FRAMES.shape), "u2")
    for index, (file_name, name) in enumerate(sources):
        layout[index] = h5py.VirtualSource(file_name, name, FRAMES.shape)
    with h5py.File(path, "a") as file:
        file.create_virtual_dataset("frames", layout)
    return f"{path}::frames"


def test_the_sources_of_a_virtual_dataset_are_found_where_hdf5_finds_them(tmp_path, monkeypatch):
    (tmp_path / "below").mkdir()
    (tmp_path / "working").mkdir()
    monkeypatch.chdir(tmp_path / "working")
    for name in ("beside.h5", "below/a.h5", "moved.h5", "working/here.h5", "virtual.h5"):
        write(tmp_path / name)
    names = ["beside.h5", "below/a.h5", str(tmp_path / "gone/moved.h5"), "here.h5", "."]
    location = write_virtual(tmp_path / "virtual.h5", *((name, "entry/data/data") for name in names))
    with Hdf5Frames(location) as source:
        np.testing.assert_array_equal(read_all(source)[1], np.concatenate([FRAMES] * 5))
        assert source.warnings == []


@pytest.mark.parametrize(
    ("absent", "message"),
    [
        (
            ("b.h5", "entry/data/data"),
            r"cannot open b\.h5, a source of the virtual dataset .*virtual\.h5::/frames",
        ),
        (("a.h5", "entry/other"), r"a\.h5 has no dataset entry/other, which is a source of"),
        (("a.h5", "link"), r"cannot open data_000002\.h5, which .*a\.h5::/link links to"),
        (("inner.h5", "frames"), r"cannot open c\.h5, a source of the virtual dataset .*inner\.h5"),
        ((".", "frames"), "is among its own sources"),
    ],
)
def test_an_absent_source_of_a_virtual_dataset_is_named(tmp_path, absent, message):
    with h5py.File(write(tmp_path / "a.h5"), "a") as file:
        file["link"] = h5py.ExternalLink("data_000002.h5", "/data")
    write_virtual(tmp_path / "inner.h5", ("c.h5", "entry/data/data"))
    with pytest.raises(UserError, match=message):
        Hdf5Frames(write_virtual(tmp_path / "virtual.h5", ("a.h5", "entry/data/data"), absent))


@pytest.mark.parametrize(
    ("array", "dtype"),
    [
        (FRAMES, "u2"),
        (FRAMES[0], "u2"),
        (FRAMES.astype(">i4")[::-2, :, ::3].transpose(0, 2, 1), "i4"),
        (FRAMES > 1, "u1"),
        (FRAMES.astype("i8") - 2**31, "i4"),
        (FRAMES.astype(">i8") + 2**31, "u4"),
        (FRAMES.astype("u8"), "u4"),
        (FRAMES.astype("f2"), "f4"),
        (np.array([[0.1, np.nan, np.inf, 1e-300]]), "f4"),
        ([[1, 2], [3, 4]], "i4"),
    ],
)
def test_arrays_become_plain_pixels_of_a_type_that_the_device_takes(array, dtype):
    expected = np.array(array, ndmin=3).astype(dtype)
    np.testing.assert_array_equal(read_all(ArrayFrames(array))[1], expected, strict=True)


@pytest.mark.parametrize(
    ("array", "complaint"),
    [
        (np.array([[-1, 2**31]]), "fit neither int32 nor uint32"),
        (np.array([[1e300]]), "too large for float32"),
        (np.ones((2, 2), complex), "complex128 pixels are not supported"),
        (np.array([["a"]]), "not supported"),
        (np.ones(4), r"shape \(4,\)"),
        (np.ones((0, 2, 2), int), "holds no frames"),
        ([np.ones((2, 2)), np.ones((3, 3))], "differ in shape"),
        (np.ma.masked_equal(FRAMES, 1), "masked array"),
    ],
)
def test_arrays_that_would_be_misread_are_refused(array, complaint):
    with pytest.raises(UserError, match=complaint):
        ArrayFrames(array).read(np.empty(1 << 20, np.uint8), 0)


def test_image_files_are_one_series_and_a_bad_one_costs_only_itself(tmp_path):
    frames = FRAMES[:5].astype("i4")
    kinds = [fabio.cbfimage.CbfImage, fabio.tifimage.TifImage, fabio.edfimage.EdfImage]
    paths = [tmp_path / name for name in ("z.cbf", "y.tif", "x.edf", "w.cbf", "v.edf")]
    for kind, frame, path in zip([*kinds, kinds[0], kinds[2]], frames, paths, strict=True):
        kind(data=frame).write(str(path))
    for number, suffix, module in [(3, "gz", gzip), (4, "bz2", bz2)]:
        packed = Path(f"{paths[number]}.{suffix}")
        packed.write_bytes(module.compress(paths[number].read_bytes()))
        paths[number] = packed
    kinds[2](data=frames[0, :1]).write(str(tmp_path / "row.edf"))

    codecs, read = read_all(
        ImageFiles([tmp_path / "absent.cbf", *paths[:2], tmp_path / "row.edf", *paths[2:]])
    )
    np.testing.assert_array_equal(read, frames, strict=True)
    assert "absent.cbf: No such file" in codecs[0]
    assert "row.edf is int32 of shape (1, 41)" in codecs[3]
    with pytest.raises(UserError, match="No such file"):
        ImageFiles([tmp_path / "absent.cbf"])
