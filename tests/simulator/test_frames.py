import numpy as np
import pytest

from ingestd.errors import UserError
from ingestd.simulator.compress import compress
from ingestd.simulator.frames import bragg_spots, jungfrau_gains, jungfrau_pedestals, make_frames, poni_text
from ingestd.simulator.geometry import PHOTON_ENERGY_KEV, RING_Q, module_gaps
from ingestd.simulator.streams.base import PIXEL_TYPES


@pytest.mark.parametrize(("pattern", "shape", "count"), [("powder", (2162, 2068), 1), ("stem", (96, 96), 64)])
def test_frames_compress_like_real_ones(pattern, shape, count):
    for frame in make_frames(pattern, shape, "uint16", count):
        assert 4 < frame.nbytes / len(compress(frame, "bslz4")) < 8


@pytest.mark.parametrize("dtype", [*PIXEL_TYPES, ">u2", ">f4"])
def test_only_gaps_are_invalid(dtype):
    frames = make_frames("crystal", (50, 61), dtype, 2)
    assert frames.dtype == dtype
    invalid = np.isnan(frames) if frames.dtype.kind == "f" else frames == np.iinfo(dtype).max
    assert invalid.any()
    assert (invalid == module_gaps((50, 61))).all()


@pytest.mark.parametrize("pattern", ["powder", "crystal", "stem", "jungfrau"])
def test_frames_differ_and_a_seed_repeats_them(pattern):
    frames = make_frames(pattern, (40, 33), "uint16", 4, seed=1)
    assert len({frame.tobytes() for frame in frames}) == 4
    assert np.array_equal(frames, make_frames(pattern, (40, 33), "uint16", 4, seed=1))
    assert not np.array_equal(frames, make_frames(pattern, (40, 33), "uint16", 4, seed=2))
    assert make_frames(pattern, (1, 1), "uint16", 1).shape == (1, 1, 1)


@pytest.mark.filterwarnings("ignore:::pyFAI", "ignore:::silx", "ignore:::pyopencl")
def test_pyfai_finds_the_rings_from_the_poni_file(tmp_path):
    import pyFAI

    shape = (400, 520)
    (tmp_path / "geometry.poni").write_text(poni_text(shape))
    q = pyFAI.load(str(tmp_path / "geometry.poni")).array_from_unit(shape, unit="q_nm^-1")
    frame = make_frames("powder", shape, "float32", 1, brightness=100, gaps=False)[0]
    for ring in RING_Q[:4]:
        bright = (abs(q - ring) < 1) & (frame > 0.7 * frame[abs(q - ring) < 1].max())
        assert q[bright].mean() == pytest.approx(ring, abs=0.01)
        assert q[bright].std() < 0.1


def test_spots_are_where_they_are_said_to_be():
    shape = (200, 300)
    hit, blank = make_frames("crystal", shape, "int32", 2, seed=3, gaps=False)
    assert len(bragg_spots(shape, 1, seed=3)) == 0
    assert blank.max() < 60
    for row, column, photons in bragg_spots(shape, 0, seed=3):
        assert hit[round(row), round(column)] > 0.1 * photons


def test_the_stem_disc_shifts_and_dims():
    frames = make_frames("stem", (64, 64), "uint16", 144, brightness=10).astype(float)
    bright_field = frames[:, 22:43, 22:43].sum(axis=(1, 2)).reshape(12, 12)
    rows = (frames.sum(axis=2) @ np.arange(64) / frames.sum(axis=(1, 2))).reshape(12, 12)
    assert bright_field[0, 0] < 0.8 * bright_field[2, 2]
    assert rows[3].mean() - rows[1].mean() > 1


def test_jungfrau_words_convert_back_to_photons():
    shape = (256, 512)
    words = make_frames("jungfrau", shape, "uint16", 1)[0]
    photons = make_frames("crystal", shape, "uint32", 1, gaps=False)[0]
    assert set(np.unique(words >> 14)) == {0, 1, 3}
    stage = np.minimum(words >> 14, 2)
    energy = ((words & 0x3FFF) - stage.choose(jungfrau_pedestals(shape))) / stage.choose(
        jungfrau_gains(shape)
    )
    np.testing.assert_allclose(energy / PHOTON_ENERGY_KEV, photons, rtol=0.1, atol=0.2)
    with pytest.raises(UserError, match="uint16"):
        make_frames("jungfrau", shape, "uint32", 1)
