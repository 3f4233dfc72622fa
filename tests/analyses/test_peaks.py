import numpy as np
import pytest

from ingestd.analyses.rings import MIN_RING_PIXELS, distance_from, make_rings
from ingestd.errors import ConfigError, UserError
from ingestd.simulator.frames import bragg_spots, make_frames, poni_text
from ingestd.simulator.geometry import Geometry, module_gaps
from tests.analyses.peaks_reference import distances, find_peaks, peak_lists, spot_profile
from tests.harness import valid_pixels
from tests.processing import Analyser

TINY = (37, 45)
TINY_CENTER = [17.3, 20.6]


def peaks_analyser(folder, corrections=None, **settings):
    return Analyser(folder, analyses={"spots": {"type": "peaks", **settings}}, corrections=corrections)


def spotted(shape, count, spots, level=3.0, seed=0):
    """Poisson frames with spots anywhere, up to the very edge."""
    random = np.random.default_rng(seed)
    expected = np.full((count, *shape), level)
    for frame in expected:
        for _ in range(spots):
            frame += random.uniform(40, 400) * spot_profile(shape, *random.uniform(-0.5, shape))
    return random.poisson(expected)


def values_of(frames):
    return np.where(valid_pixels(frames), frames.astype(np.float64), np.nan)


def assert_matches_reference(analyser, result, values, masked=None, channel=""):
    analysis = analyser.settings.processing.analyses["spots"]
    settings, rings = analysis.settings, analysis.rings(channel, values.shape[1:], masked)
    wanted = [find_peaks(frame, rings, settings) for frame in values]
    found = np.array([len(spots) for spots in wanted])
    assert found.sum() > 0
    np.testing.assert_array_equal(result["found"], found)
    np.testing.assert_array_equal(result["count"], np.minimum(found, settings.max_peaks))
    np.testing.assert_array_equal(result["overflow"], found > settings.max_peaks)
    np.testing.assert_array_equal(result["hit"], found >= settings.min_peaks)
    for got, spots in zip(peak_lists(result), wanted, strict=True):
        np.testing.assert_allclose(got, spots[: settings.max_peaks], rtol=1e-5, atol=1e-5)


@pytest.mark.kernels
def test_an_overfull_list_keeps_the_strongest(tmp_path):
    frames = np.concatenate([spotted(TINY, 1, 9), spotted(TINY, 1, 2), spotted(TINY, 1, 0)]).astype(np.uint16)
    frames[:, 24] = 65535
    analyser = peaks_analyser(tmp_path, center=TINY_CENTER, max_peaks=4, min_peaks=2)
    result = analyser.process(frames).result("spots")
    assert result["overflow"].tolist() == [True, False, False]
    assert_matches_reference(analyser, result, values_of(frames))


@pytest.mark.kernels
def test_corrections_apply(tmp_path):
    random = np.random.default_rng(1)
    dark, flat = random.uniform(5, 50, TINY).astype("f4"), random.uniform(0.5, 2, TINY).astype("f4")
    mask = random.random(TINY) < 0.05
    for name, array in {"dark": dark, "flat": flat, "mask": mask}.items():
        np.save(tmp_path / name, array)
    frames = (spotted(TINY, 2, 5) * flat + dark).astype(np.float32)
    frames[:, mask] = 1e6
    frames[0, 5, 5:8] = np.nan, np.inf, -np.inf
    own_mask = np.zeros(TINY, bool)
    own_mask[30:32] = True
    frames[:, own_mask] = 1e5
    analyser = peaks_analyser(
        tmp_path, {name: f"{name}.npy" for name in ("dark", "flat", "mask")}, center=TINY_CENTER
    )
    result = analyser.process(frames, mask=own_mask).result("spots")
    values = np.where(mask | own_mask, np.nan, (frames.astype(np.float64) - dark) / flat)
    assert_matches_reference(analyser, result, values, mask)


@pytest.mark.parametrize("dtype", ["uint8", "int32"])
def test_other_pixel_types_and_settings(tmp_path, dtype):
    limits = np.iinfo(dtype)
    frames = np.minimum(spotted((61, 83), 3, 12), limits.max).astype(dtype)
    frames[1, :, 40:42] = limits.max
    frames[2, 30:32] = limits.min if limits.min else limits.max
    settings = {"snr": 5, "pixel_snr": 2.5, "min_pixels": 3, "radius": 3, "noise_floor": 0.5, "clip": 3.5}
    analyser = peaks_analyser(tmp_path, center=[-10, 30], ring_width=2.5, clip_cycles=3, **settings)
    assert_matches_reference(analyser, analyser.process(frames).result("spots"), values_of(frames))


def test_simulated_crystals_with_a_geometry(tmp_path):
    shape = (401, 433)
    (tmp_path / "geometry.poni").write_text(poni_text(shape))
    frames = make_frames("crystal", shape, np.uint16, 4)
    analyser = peaks_analyser(tmp_path, poni="geometry.poni")
    result = analyser.process(frames).result("spots")
    assert_matches_reference(analyser, result, values_of(frames))
    assert result["hit"].tolist() == [True, False, True, False]
    assert result["found"][1::2].tolist() == [0, 0], "powder rings are background"

    planted, got = bragg_spots(shape, 0), peak_lists(result)[0]
    gaps = np.argwhere(module_gaps(shape))
    clear = (distances(planted, gaps).min(axis=1) > 4) & (np.sort(distances(planted, planted))[:, 1] > 7)
    nearest = got[distances(planted[clear], got).argmin(axis=1)]
    np.testing.assert_allclose(nearest[:, :2], planted[clear, :2], atol=0.3)
    assert np.all(np.abs(nearest[:, 2] - planted[clear, 2]) < 5 * np.sqrt(planted[clear, 2] + 100))

    inner = peak_lists(
        peaks_analyser(tmp_path, poni="geometry.poni", radial_range=[10, 25]).process(frames).result("spots")
    )
    q = Geometry(shape).q()[tuple(np.rint(inner[0][:, :2]).astype(int).T)]
    assert 0 < len(q) < len(got)
    assert np.all((q > 9.5) & (q < 25.5))


@pytest.mark.parametrize("level", [0.02, 1, 10, 1000])
def test_finds_spots_at_signal_to_noise_10(tmp_path, level):
    """On average a spot's 3 x 3 centre has 10 times the noise of its background. Gaps cross the frame."""
    shape, center, random = (600, 1100), (280.0, 590.0), np.random.default_rng(2)
    radius = distance_from(center, shape)
    background = level * (0.5 + np.exp(-radius / 200) + np.exp(-0.5 * ((radius - 230) / 12) ** 2))
    gaps = module_gaps(shape)
    grid = np.mgrid[20:590:50, 20:1090:50].reshape(2, -1).T
    frames, planted = [], []
    for _ in range(4):
        expected = background.copy()
        places = grid + random.uniform(-10, 10, grid.shape)
        places = places[~gaps[tuple(np.rint(places).astype(int).T)]]
        for place in places:
            row, column = np.rint(place).astype(int)
            profile = spot_profile((9, 9), *(place - (row, column) + 4))
            photons = 10 * np.sqrt(9 * (background[row, column] + 1)) / profile[3:6, 3:6].sum()
            expected[row - 4 : row + 5, column - 4 : column + 5] += photons * profile
        frames.append(np.where(gaps, 65535, random.poisson(expected)))
        planted.append(places)
    result = (
        peaks_analyser(tmp_path, center=list(center)).process(np.array(frames, np.uint16)).result("spots")
    )
    recovered = sum(
        (distances(places, got).min(axis=1) < 1.5).sum()
        for places, got in zip(planted, peak_lists(result), strict=True)
    )
    total, listed = sum(map(len, planted)), result["count"].sum()
    print(f"level {level}: {recovered} of {total} found, {listed - recovered} false")
    assert recovered >= 0.95 * total
    assert listed - recovered < 0.01 * listed


def test_plateaus_hot_pixels_and_blank_frames(tmp_path):
    frames = np.zeros((5, 120, 130), np.uint16)
    frames[0, 20:23, 30:33] = frames[0, 90:92, 100:102] = 500
    frames[0, 60, 10] = 60000
    frames[1, 10:17, 100:108] = 500
    frames[3], frames[4] = 40000, 65535
    result = peaks_analyser(tmp_path, center=[60, 60]).process(frames).result("spots")
    assert result["found"].tolist() == [2, 1, 0, 0, 0]
    np.testing.assert_allclose(peak_lists(result)[0][:, :3], [[21, 31, 4500], [90.5, 100.5, 2000]], rtol=1e-6)


def test_equal_spots_are_kept_in_row_order(tmp_path):
    frames = np.zeros((1, 300, 300), np.uint16)
    frames[0, 10::20, 10::20] = 100
    result = peaks_analyser(tmp_path, center=[150, 150], min_pixels=1, max_peaks=20, ring_width=8).process(
        frames
    )
    assert result.result("spots")["found"].tolist() == [225]
    np.testing.assert_array_equal(peak_lists(result.result("spots"))[0][:, :2], np.argwhere(frames[0])[:20])


def test_batch_boundaries_and_corrupt_frames_change_no_bit(tmp_path):
    frames = spotted((150, 170), 7, 60).astype(np.uint16)
    analyser = peaks_analyser(tmp_path, center=[70, 90], max_peaks=56)
    whole = analyser.process(frames).result("spots")
    assert 0 < whole["overflow"].sum() < len(frames)
    for batch in (1, 3):
        cut = analyser.process(frames, batch=batch).result("spots")
        assert {name: cut[name].tobytes() for name in cut} == {name: whole[name].tobytes() for name in whole}
    rest = analyser.process(frames, lost=[0, 4], batch=4).result("spots")
    assert rest["frame"].tolist() == [1, 2, 3, 5, 6]
    for frame, spots in zip(rest["frame"], peak_lists(rest), strict=True):
        np.testing.assert_array_equal(spots, peak_lists(whole)[frame])


def test_each_channel_has_its_own_center(tmp_path):
    frames = spotted(TINY, 1, 5).astype(np.uint16)
    analyser = peaks_analyser(tmp_path, center={"a": TINY_CENTER, "b": [0, 0]})
    for channel in "ab":
        result = analyser.process(frames, channel=channel).result("spots")
        assert_matches_reference(analyser, result, values_of(frames), channel=channel)
    with pytest.raises(UserError, match="no center for this channel"):
        analyser.process(frames, channel="c")


def test_rings_cover_the_frame_and_are_sampled_all_round():
    radius = distance_from((300, 300), (601, 601))
    used = radius < 299
    rings = make_rings(radius, used, 256)
    assert np.all((rings.ring_of == rings.count - 1) == ~used)
    assert np.bincount(rings.ring_of[used]).min() >= MIN_RING_PIXELS
    assert len(np.unique(rings.samples)) == len(rings.samples)
    for ring in range(50, rings.count - 1):
        rows, columns = np.divmod(rings.samples[rings.starts[ring] : rings.starts[ring + 1]], 601)
        assert len(rows) == 256
        assert np.all(rings.ring_of[rows, columns] == ring)
        assert np.ptp(radius[rows, columns]) < 1
        assert 0.4 < np.mean(rows < 300) < 0.6
        assert 0.35 < np.mean(columns < 300) < 0.65


def test_a_range_beyond_the_frame_finds_nothing(tmp_path):
    analyser = peaks_analyser(tmp_path, center=TINY_CENTER, radial_range=[500, 600])
    assert analyser.process(spotted(TINY, 1, 5).astype(np.uint16)).result("spots")["found"].tolist() == [0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "give poni, or center"),
        ({"center": [1, 2], "poni": "geometry.poni"}, "not both"),
        ({"center": [1, 2], "radial_range": [5, 5]}, "low below high"),
        ({"center": [1, 2], "min_pixels": 26}, "only 5 x 5 pixels"),
        ({"center": [1, float("nan")]}, "center"),
        ({"center": [1, 2], "snr": 0}, "snr"),
    ],
)
def test_bad_settings_are_refused(tmp_path, settings, message):
    (tmp_path / "geometry.poni").write_text(poni_text(TINY))
    with pytest.raises(ConfigError, match=message):
        peaks_analyser(tmp_path, **settings)


def test_a_geometry_of_another_shape_is_refused(tmp_path):
    (tmp_path / "geometry.poni").write_text(poni_text(TINY[::-1]))
    with pytest.raises(UserError, match=r"45 x 37 but the frames are 37 x 45.*transposed"):
        peaks_analyser(tmp_path, poni="geometry.poni").process(np.zeros((1, *TINY), np.uint16))
