from pathlib import Path

import fabio.cbfimage
import fabio.edfimage
import fabio.fit2dmaskimage
import fabio.tifimage
import h5py
import hdf5plugin
import numpy as np
import PIL.Image
import pytest

from ingestd.calibration.images import read_array, read_image
from ingestd.errors import ConfigError

IMAGE = np.random.default_rng(0).integers(0, 100, (37, 53))
FABIO_WRITERS = {
    ".edf": fabio.edfimage.EdfImage,
    ".tif": fabio.tifimage.TifImage,
    ".cbf": fabio.cbfimage.CbfImage,
    ".msk": fabio.fit2dmaskimage.Fit2dMaskImage,
}


def write(path: Path, array: np.ndarray) -> Path:
    if path.suffix == ".npy":
        np.save(path, array)
    elif path.suffix == ".h5":
        with h5py.File(path, "w") as file:
            file.create_dataset("entry/data", data=array, **hdf5plugin.Bitshuffle())
    else:
        FABIO_WRITERS[path.suffix](data=array).write(str(path))
    return path


@pytest.mark.parametrize(
    ("suffix", "dtype"),
    [
        *((".npy", dtype) for dtype in ("?", "i1", ">u2", "<i8", ">f4", "f2")),
        *((".h5", dtype) for dtype in ("?", ">u4", ">f8")),
        *((".edf", dtype) for dtype in ("u2", "i4", "f8")),
        *((".tif", dtype) for dtype in ("u1", "i4", "f4")),
        (".cbf", "i4"),
    ],
)
def test_values_and_type_survive(tmp_path, suffix, dtype):
    array = read_array(write(tmp_path / f"image{suffix}", IMAGE.astype(dtype)))
    np.testing.assert_array_equal(array, IMAGE.astype(np.dtype(dtype).newbyteorder("=")), strict=True)


def test_big_endian_edf(tmp_path):
    pixels = IMAGE.astype(">u2").tobytes()
    keys = f"ByteOrder = HighByteFirst ;\nDataType = UnsignedShort ;\nSize = {len(pixels)} ;\n"
    header = f"{{\n{keys}Dim_1 = 53 ;\nDim_2 = 37 ;\n".ljust(510) + "}\n"
    (tmp_path / "image.edf").write_bytes(header.encode() + pixels)
    np.testing.assert_array_equal(read_array(tmp_path / "image.edf"), IMAGE.astype(np.uint16), strict=True)


def test_fit2d_mask(tmp_path):
    mask = (IMAGE > 50).astype(np.uint8)
    np.testing.assert_array_equal(read_array(write(tmp_path / "mask.msk", mask)), mask)


@pytest.mark.parametrize(("dtype", "compression"), [(">u2", None), ("<u2", "tiff_lzw")])
def test_tiff_from_an_image_editor(tmp_path, dtype, compression):
    PIL.Image.fromarray(IMAGE.astype(dtype)).save(tmp_path / "image.TIFF", compression=compression)
    np.testing.assert_array_equal(read_array(tmp_path / "image.TIFF"), IMAGE)


def test_fortran_order_comes_back_contiguous(tmp_path):
    array = read_array(write(tmp_path / "image.npy", np.asfortranarray(IMAGE)))
    assert array.tobytes("A") == IMAGE.tobytes()


def test_hdf5_paths(tmp_path):
    path = tmp_path / "calibration.nxs"
    with h5py.File(path, "w") as file:
        file["entry/dark"], file["other/flat"], file["other/title"] = IMAGE, IMAGE + 1, "flat"
    np.testing.assert_array_equal(read_array(Path(f"{path}::/entry/dark")), IMAGE)
    np.testing.assert_array_equal(read_array(Path(f"{path}::other")), IMAGE + 1)
    with pytest.raises(ConfigError, match=r"2 images .* as in calibration\.nxs::/entry/dark"):
        read_array(path)
    with pytest.raises(ConfigError, match="did you mean '/entry/dark'"):
        read_array(Path(f"{path}::/entry/drak"))
    with pytest.raises(ConfigError, match="not real numbers"):
        read_array(Path(f"{path}::/other/title"))


def test_a_stack_is_an_image_only_if_it_holds_one(tmp_path):
    np.testing.assert_array_equal(read_image(write(tmp_path / "one.h5", IMAGE[None])), IMAGE, strict=True)
    stack = fabio.edfimage.EdfImage(data=IMAGE)
    stack.append_frame(data=IMAGE)
    stack.write(str(tmp_path / "two.edf"))
    with pytest.raises(ConfigError, match=r"shape \(2, 37, 53\); one image"):
        read_image(tmp_path / "two.edf")


@pytest.mark.parametrize("suffix", [".npy", ".h5", *FABIO_WRITERS])
@pytest.mark.parametrize("kept", [0, 0.01, 0.05, 0.1, 0.15, 0.2, 0.5, 0.9])
def test_a_file_cut_short_is_refused(tmp_path, suffix, kept):
    path = write(tmp_path / f"image{suffix}", IMAGE.astype(np.int32))
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(ConfigError, match=rf"cannot read .*image\{suffix}: \w"):
        read_array(path)


def test_files_that_hold_no_numbers(tmp_path):
    (tmp_path / "notes.txt").write_text("not an image")
    np.save(tmp_path / "objects.npy", np.array([{}]))
    for name, words in {
        "notes.txt": "not one of .npy, TIFF",
        "objects.npy": "Object arrays",
        "objects.npy::/data": "not an HDF5 file",
        "absent.tif": "No such file",
    }.items():
        with pytest.raises(ConfigError, match=words):
            read_array(tmp_path / name)
