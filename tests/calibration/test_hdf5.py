"""Calibration files with NeXus signals, links and virtual datasets."""

import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from h5py import ExternalLink, SoftLink

from ingestd.calibration.digest import file_digest
from ingestd.calibration.images import extract_hdf5, linked_files, read_image, read_mask
from ingestd.calibration.jungfrau import read_pedestal, read_pixel_mask
from ingestd.errors import ConfigError
from tests.files.facility_files import virtual, write

IMAGE = np.arange(20.0).reshape(4, 5)
BITS = np.eye(4, 5, dtype="u4") * 256 + 2**31
PIXEL_MASK = "entry/instrument/detector/pixel_mask"
INDIRECT = {
    "a link": ({"dark": ExternalLink("data.h5", "/image")}, ""),
    "a linked group": ({"entry": ExternalLink("data.h5", "/")}, "::/entry/image"),
    "a chain": ({"dark": SoftLink("/other"), "other": ExternalLink("between.h5", "/next")}, "::dark"),
    "virtual": ({"entry/dark": virtual(IMAGE.shape, "f8", ("data.h5", "image", IMAGE.shape))}, ""),
    "virtual, linked": ({"dark": virtual(IMAGE.shape, "f8", ("between.h5", "next", IMAGE.shape))}, "::dark"),
    "the signal": (
        {"entry/data/x": ExternalLink("data.h5", "/image"), "entry/data@signal": "x", "errors": -IMAGE},
        "",
    ),
}


@pytest.mark.parametrize(("items", "named"), INDIRECT.values(), ids=INDIRECT)
def test_an_image_in_another_file_is_read_hashed_sent_and_missed(tmp_path, items, named):
    (folder := tmp_path / "calibration").mkdir()
    data = write(folder / "data.h5", {"image": IMAGE})
    write(folder / "between.h5", {"next": ExternalLink("data.h5", "/image")})
    path = Path(f"{write(folder / 'master.h5', items)}{named}")
    np.testing.assert_array_equal(read_image(path), IMAGE)

    (tmp_path / "sent.h5").write_bytes(extract_hdf5(folder / "master.h5", named[2:] or None))
    np.testing.assert_array_equal(read_image(tmp_path / f"sent.h5{named}"), IMAGE)

    before = file_digest(path)
    assert file_digest(shutil.copytree(folder, tmp_path / "copy") / f"master.h5{named}") == before
    write(data, {"image": IMAGE + 1})
    assert file_digest(path) != before
    np.testing.assert_array_equal(read_image(path), IMAGE + 1)

    data.unlink()
    assert data in linked_files(path)
    with pytest.raises(ConfigError, match=r"cannot read .*master\.h5.*: cannot open data\.h5"):
        read_image(path)


def test_only_the_links_on_the_way_to_the_named_dataset_count(tmp_path):
    master = write(tmp_path / "master.h5", {"dark": IMAGE, "frames": ExternalLink("gone.h5", "/data")})
    assert linked_files(Path(f"{master}::/dark")) == []
    np.testing.assert_array_equal(read_image(Path(f"{master}::/dark")), IMAGE)


def test_a_file_that_the_caller_has_open(tmp_path):
    with h5py.File(path := write(tmp_path / "a.h5", {"dark": IMAGE})):
        np.testing.assert_array_equal(read_image(path), IMAGE)


def test_the_bits_of_a_pixel_mask_follow_nxmx(tmp_path):
    path = write(tmp_path / "a.nxs", {PIXEL_MASK: BITS[None]})
    (sent := tmp_path / "sent.h5").write_bytes(extract_hdf5(path, None))
    for one in (path, sent, Path(f"{path}::{PIXEL_MASK}")):
        np.testing.assert_array_equal(read_mask(one), np.eye(4, 5, dtype=bool), strict=True)
    np.testing.assert_array_equal(read_image(path), BITS)
    assert read_mask(write(tmp_path / "b.h5", {"mask": BITS})).all()


def test_an_exposure_is_not_taken_for_a_mask_and_a_stack_is_not_read(tmp_path):
    items = {"entry/data/data": IMAGE, "entry/data@signal": "data", PIXEL_MASK: BITS}
    np.testing.assert_array_equal(read_image(path := write(tmp_path / "a.h5", items)), IMAGE)
    with pytest.raises(ConfigError, match=rf"name one, as in a\.h5::/{PIXEL_MASK}"):
        read_mask(path)
    with h5py.File(path, "w") as file:
        file.create_dataset("frames", (10**6, 4000, 4000), "u4", chunks=(1, 4000, 4000))
    with pytest.raises(ConfigError, match=r"has shape \(1000000, 4000, 4000\); one image"):
        read_image(path)


def test_values_that_were_never_written_are_logged(tmp_path, caplog):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("dark", IMAGE.shape, "f4")
    assert not read_image(tmp_path / "a.h5").any()
    assert "a.h5::/dark was never written" in caplog.text


def test_the_dataset_that_is_suggested_for_a_mask_is_the_pixel_mask(tmp_path):
    path = write(tmp_path / "a.h5", {"entry/data/data": IMAGE, PIXEL_MASK: BITS})
    with pytest.raises(ConfigError, match=f"name one, as in a.h5::/{PIXEL_MASK}$"):
        read_mask(path)
    with pytest.raises(ConfigError, match=r"name one, as in a.h5::/entry/data/data$"):
        read_image(path)


def test_a_pedestal_files_mask_behind_a_link(tmp_path):
    items = {"gains": np.stack([IMAGE] * 3), "pixel_mask": ExternalLink("mask.h5", "/mask")}
    path = Path(f"{write(tmp_path / 'a.h5', items)}::/gains")
    assert read_pedestal(path).shape == (3, 4, 5)
    assert tmp_path / "mask.h5" in linked_files(path)
    with pytest.raises(ConfigError, match=r"cannot open mask\.h5"):
        read_pixel_mask(path)
