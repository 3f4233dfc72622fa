import os
from pathlib import Path

import h5py
import numpy as np
import pytest

from ingestd.calibration.jungfrau import MODULE_SHAPE, read_gain, read_pedestal, read_pixel_mask
from ingestd.errors import ConfigError

SHAPE = (4, 6)


def planes(count: int, shape: tuple[int, int] = SHAPE) -> np.ndarray:
    """Every value differs, and is exact in float32."""
    return np.arange(count * shape[0] * shape[1], dtype=np.float32).reshape(count, *shape)


def swissfel(path: Path, count: int) -> Path:
    with h5py.File(path, "w") as file:
        file["gains"] = planes(count).astype(np.float64)
        file["gainsRMS"] = np.ones((count, *SHAPE))
        file["pixel_mask"] = 4 * np.eye(*SHAPE, dtype=np.int32)
    return path


@pytest.mark.parametrize(
    ("count", "high_gain", "chosen"),
    [(3, False, [0, 1, 2]), (6, False, [0, 1, 2]), (4, True, [3, 1, 2]), (6, True, [3, 4, 5])],
)
def test_planes_follow_the_gain_mode(tmp_path, count, high_gain, chosen):
    path = swissfel(tmp_path / "file.h5", count)
    np.testing.assert_array_equal(read_pedestal(path, high_gain), planes(count)[chosen], strict=True)
    np.testing.assert_array_equal(read_gain(path, SHAPE, high_gain), planes(count)[chosen], strict=True)


def test_only_a_swissfel_pedestal_has_a_mask(tmp_path):
    np.testing.assert_array_equal(read_pixel_mask(swissfel(tmp_path / "a.h5", 3)), np.eye(*SHAPE, dtype=bool))
    np.save(tmp_path / "b.npy", planes(3))
    assert read_pixel_mask(tmp_path / "b.npy") is None


def test_headerless_files(tmp_path):
    module = planes(6, MODULE_SHAPE)
    module.astype("<f8").tofile(tmp_path / "gainMaps_M001.bin")
    paths = [tmp_path / f"pedeG{stage}.bin" for stage in range(3)]
    for path, plane in zip(paths, module, strict=False):
        plane.tofile(path)
    np.testing.assert_array_equal(read_gain(tmp_path / "gainMaps_M001.bin", MODULE_SHAPE), module[:3])
    np.testing.assert_array_equal(read_pedestal(paths), module[:3])
    with pytest.raises(ConfigError, match="list the files of all three stages"):
        read_pedestal(paths[0])
    with pytest.raises(ConfigError, match=r"\(512, 1024\), but the pedestal has \(256, 1024\)"):
        read_gain(tmp_path / "gainMaps_M001.bin", (256, 1024))


def test_three_numbers_fill_the_planes():
    gain = read_gain([41, -1.5, -0.125], (3, *SHAPE))
    assert (gain.shape, gain.dtype) == ((3, *SHAPE), np.float32)
    assert [set(plane.flat) for plane in gain] == [{41}, {-1.5}, {-0.125}]


def test_files_that_do_not_fit(tmp_path):
    np.save(tmp_path / "one.npy", planes(1)[0])
    np.save(tmp_path / "turned.npy", planes(1)[0].T)
    with pytest.raises(ConfigError, match="a plane for each gain stage"):
        read_pedestal(tmp_path / "one.npy")
    with pytest.raises(ConfigError, match=r"turned\.npy is \(6, 4\)"):
        read_pedestal([tmp_path / "one.npy", tmp_path / "one.npy", tmp_path / "turned.npy"])
    with pytest.raises(ConfigError, match="high_gain needs a fourth"):
        read_gain(swissfel(tmp_path / "gains.h5", 3), SHAPE, high_gain=True)


@pytest.mark.skipif("INGESTD_SAMPLES" not in os.environ, reason="INGESTD_SAMPLES names no folder of samples")
def test_a_real_module_s_pedestals():
    folder = Path(os.environ["INGESTD_SAMPLES"]) / "jungfrau"
    pedestal = read_pedestal([folder / f"mod5_pedeG{stage}.bin" for stage in range(3)])
    assert pedestal.shape == (3, *MODULE_SHAPE)
    np.testing.assert_allclose(np.median(pedestal, axis=(1, 2)), [2446, 13584, 14100], atol=1)
