"""`xpcs` against NumPy in float64."""

import contextlib
import io
import json

import h5py
import numpy as np
import pyFAI
import pyopencl as cl
import pytest
from nexusformat.nexus.validate import validate_application

import ingestd
from ingestd.analyses.registry import SETTINGS_BY_TYPE
from ingestd.config.load import load_config
from ingestd.errors import UserError
from ingestd.files.nexus.series_file import SeriesFile
from ingestd.files.nexus.xpcs import write_xpcs_entry
from ingestd.pipeline.chains import FrameSpec
from ingestd.simulator.geometry import poni_text
from testbed.xpcs import reference_g2
from tests.analyses.test_jungfrau import converted
from tests.processing import Analyser, bits_of
from tests.results.recording import recording

SHAPE = (3, 7)
LABELS = np.array([0, 1, 1, 7, 7, 7, 7] * 3).reshape(SHAPE)
WINDOW = 32


def speckle(count, shape=SHAPE, decay_frames=10, mean=20, dtype="uint16"):
    """g2 tends to 1 + exp(-2 lag / decay_frames)."""
    rng, kept = np.random.default_rng(count), np.exp(-1 / decay_frames)
    field = rng.normal(size=(count, 2, *shape))
    for frame in range(1, count):
        field[frame] = kept * field[frame - 1] + np.sqrt(1 - kept**2) * field[frame]
    return rng.poisson(mean / 2 * (field**2).sum(axis=1)).astype(dtype)


def analyser(folder, labels=LABELS, corrections=None, **settings):
    np.save(folder / "labels.npy", labels)
    analysis = {"type": "xpcs", "labels": "labels.npy", "window": WINDOW} | settings
    return Analyser(folder, analyses={"g2": analysis}, corrections=corrections)


def assert_g2(summary, values, labels=LABELS, **settings):
    lags, g2 = reference_g2(values, labels, **settings)
    np.testing.assert_array_equal(summary["lag"], lags)
    np.testing.assert_allclose(summary["g2"], g2, rtol=1e-5)


def placed(frames, numbers):
    """With NaN for the frames between them."""
    values = np.full((np.ptp(numbers) + 1, *frames.shape[1:]), np.nan)
    values[numbers - numbers.min()] = frames
    return values


@pytest.mark.kernels
def test_lost_and_corrupt_frames_and_invalid_pixels_are_left_out_in_any_order(tmp_path):
    numbers = 1000 + np.r_[5:20, 0:5, 21:32, 150:157]
    frames, mask = speckle(len(numbers)), np.eye(*SHAPE, dtype=bool)
    frames[7, 2, 4] = frames[24:29, 0, 1] = 65535
    data = analyser(tmp_path).process(frames, numbers=numbers, lost=[2, 30], mask=mask, batch=33)
    values = np.where((frames == 65535) | mask, np.nan, frames)
    values[[2, 30]] = np.nan
    assert_g2(data.summary("g2"), placed(values, numbers))
    assert data.summary("g2")["label"].tolist() == [1, 7]
    assert data.results == [] and not any("g2" in text for text in data.warnings)


def test_no_bit_depends_on_batches_on_order_or_on_the_series_before(tmp_path):
    one, numbers = analyser(tmp_path), np.r_[3:200, 700:800]
    frames = speckle(len(numbers))
    whole = one.process(frames, numbers=numbers)
    assert_g2(whole.summary("g2"), placed(frames, numbers))
    order = np.argsort(numbers + np.random.default_rng(0).uniform(0, WINDOW, len(numbers)))
    for batch in (1, 7, 100):
        assert bits_of(one.process(frames[order], numbers=numbers[order], batch=batch)) == bits_of(whole)
    for count in (1, 9):
        assert_g2(one.process(frames[:count]).summary("g2"), frames[:count])


@pytest.mark.parametrize("batch", [1, 200])
def test_a_frame_behind_the_window_is_left_out_with_a_warning(tmp_path, batch):
    numbers = np.r_[0:10, 12:43, 10, 11, 43:90]
    frames = speckle(len(numbers))
    data = analyser(tmp_path).process(frames, numbers=numbers, batch=batch)
    assert_g2(data.summary("g2"), placed(frames[numbers != 10], numbers[numbers != 10]))
    [warning] = data.warnings
    assert "'g2'" in warning and "leaves out 1 of the frames" in warning and "window above 32" in warning


def test_a_leap_in_the_frame_numbers_costs_no_time(tmp_path):
    frames, near, far = speckle(64), np.r_[0:32, 2**18 : 2**18 + 32], np.r_[0:32, 2**50 : 2**50 + 32]
    first, second = (analyser(tmp_path).process(frames, numbers=one).summary("g2") for one in (near, far))
    np.testing.assert_array_equal(first["g2"][:16], second["g2"][:16])
    assert np.isfinite(second["g2"][:16]).all() and np.isnan(second["g2"][-1]).all()


def test_skipped_frames_and_empty_regions_are_warned_of(tmp_path):
    np.save(tmp_path / "mask.npy", LABELS == 7)
    frames, numbers = speckle(30), 3 * np.arange(30)
    data = analyser(tmp_path, corrections={"mask": "mask.npy"}).process(frames, numbers=numbers)
    assert_g2(data.summary("g2"), placed(np.where(LABELS == 7, np.nan, frames), numbers))
    assert "one frame in 3" in " ".join(data.warnings) and "labelled 7," in " ".join(data.warnings)


def test_rings_from_a_geometry_with_a_flat_and_other_buffers(tmp_path):
    shape = (24, 32)
    (tmp_path / "a.poni").write_text(poni_text(shape))
    q = pyFAI.load(str(tmp_path / "a.poni")).array_from_unit(shape, "center", "q_nm^-1")
    edges = q.max() * np.array([0.1, 0.4, 0.8])
    flat = np.random.default_rng(0).uniform(0.5, 2, shape).astype(np.float32)
    np.save(tmp_path / "flat.npy", flat)
    settings = {"buffers": 10, "levels": 3}
    analysis = {"type": "xpcs", "poni": "a.poni", "edges": edges.tolist()} | settings
    frames = speckle(301, shape)
    data = Analyser(tmp_path, analyses={"g2": analysis}, corrections={"flat": "flat.npy"}).process(frames)
    assert_g2(data.summary("g2"), frames / flat, np.digitize(q, edges) % 3, **settings)
    np.testing.assert_allclose(data.summary("g2")["radial"], q.max() * np.array([0.25, 0.6]))


def test_a_jungfrau_is_correlated_after_its_gain_conversion(tmp_path):
    pedestal, gains = np.full((3, *SHAPE), 1000, np.float32), [41, -1.44, -0.115]
    np.save(tmp_path / "pedestal.npy", pedestal)
    frames = 990 + 41 * speckle(40, mean=3)
    frames[::9, 1, 3:5] = 0x4000 + 500, 0xC000
    one = analyser(tmp_path, corrections={"jungfrau": {"pedestal": "pedestal.npy", "gain": gains}})
    assert_g2(one.process(frames).summary("g2"), converted(frames, pedestal, gains))


def test_a_planted_decay_time_is_recovered_and_sigma_is_the_scatter(tmp_path):
    labels = 1 + np.arange(40 * 64).reshape(40, 64) // 128
    summary = analyser(tmp_path, labels).process(speckle(1000, labels.shape, 12)).summary("g2")
    lag, g2, sigma = (summary[name][1:12] for name in ("lag", "g2", "sigma"))
    assert -2 / np.polyfit(lag, np.log(g2.mean(axis=1) - 1), 1)[0] == pytest.approx(12, rel=0.03)
    assert np.sqrt(np.mean(g2.var(axis=1, ddof=1) / (sigma**2).mean(axis=1))) == pytest.approx(1, abs=0.3)


class Driven:
    """A summary that gets the same frames again and again, with rising numbers."""

    def __init__(self, one, frames):
        chain, validity = one.chains().get(FrameSpec("0", frames.shape[1:], frames.dtype))
        self.summary, self.count = chain.steps[0].plan.begin_series(), 0
        self._feed, self._size = chain.feed, len(frames)
        pixels = np.zeros((len(frames), chain.feed.stride_bytes // frames.itemsize), frames.dtype)
        pixels[:, : frames[0].size] = frames.reshape(len(frames), -1)
        device = chain.feed.device
        self._buffers = device.upload(pixels), device.allocate(4 * len(frames)), validity

    def add(self):
        device, numbers = self._feed.device, self.count + np.arange(self._size)
        self.summary.enqueue(self._feed.batch(device.compute_queue, numbers, *self._buffers))
        device.wait(cl.enqueue_marker(device.compute_queue))
        self.count += self._size


def by_name(arrays):
    return {array.name: array.values for array in arrays}


def test_a_snapshot_has_all_frames_so_far_and_changes_nothing(tmp_path):
    frames = speckle(50)
    driven = Driven(analyser(tmp_path), frames)
    assert by_name(driven.summary._snapshot()[0])["g2"].shape == (0, 2)
    for repeats in (1, 2, 3):
        driven.add()
        assert_g2(by_name(driven.summary._snapshot()[0]), np.tile(frames, (repeats, 1, 1)))
    assert_g2(by_name(driven.summary.finish()), np.tile(frames, (3, 1, 1)))


def test_precision_holds_over_a_million_bright_frames(tmp_path):
    # A nearly constant value is the worst case, since its rounding errors do not cancel.
    frames = (60001 + np.random.default_rng(0).integers(0, 2, (4096, 1, 2)) * [0, 4000]).astype(np.uint16)
    labels = np.array([[1, 1]])
    driven = Driven(analyser(tmp_path, labels, window=4096), frames)
    for _ in range(256):
        driven.add()
    assert_g2(by_name(driven.summary.finish()), np.tile(frames, (256, 1, 1)), labels)


@pytest.mark.parametrize(
    ("labels", "settings", "words"),
    [
        (LABELS / 2, {}, "holds 0.5"),
        (LABELS - 1, {}, "holds -1"),
        (LABELS * 0, {}, "has 0 labels"),
        (LABELS, {"buffers": 7}, "must be even"),
        (LABELS, {"edges": [1, 2]}, "goes with poni"),
        (LABELS, {"poni": "labels.npy"}, "either labels, or poni"),
    ],
)
def test_mistakes_are_named(tmp_path, labels, settings, words):
    with pytest.raises(UserError, match=words):
        analyser(tmp_path, labels, **settings)


@pytest.mark.parametrize(
    ("sections", "words"),
    [
        ({"cluster": {"workers": 2}}, "cannot run in a cluster"),
        ({"input": {"every": 2}}, "needs every frame"),
    ],
    ids=["cluster", "every"],
)
def test_a_configuration_that_gives_it_only_some_frames_is_refused(tmp_path, sections, words):
    np.save(tmp_path / "labels.npy", LABELS)
    config = {"analyses": {"g2": {"type": "xpcs", "labels": str(tmp_path / "labels.npy")}}} | sections
    config["input"] = {"endpoints": ["tcp://127.0.0.1:9999"]} | sections.get("input", {})
    config["output"] = {"publish": "tcp://127.0.0.1:9998"}
    (tmp_path / "a.yaml").write_text(json.dumps(config))
    with pytest.raises(UserError, match=words):
        load_config(tmp_path / "a.yaml", SETTINGS_BY_TYPE)


def test_the_nxxpcs_entry_is_valid_and_the_file_still_opens(tmp_path):
    computed = analyser(tmp_path).process(speckle(40)).summary("g2")
    daemon, messages = recording()
    metadata = {"incident_energy": 8000.0, "frame_time": 0.001, "beam_center_x": -3.5}
    daemon.start(1, metadata=metadata, settings={"analyses": {"my-g2": {"type": "xpcs"}}})
    arrays = {name: (values, {"per_frame": False}) for name, values in computed.items()}
    daemon.summary("my-g2", arrays, 1, frames=40, partial=False, type="xpcs")
    daemon.end(40, 1)
    file = SeriesFile(path := tmp_path / "a.nxs", messages[0])
    for message in messages[1:]:
        file.add(message)
    file.close()
    with h5py.File(path, "r+") as saved:
        write_xpcs_entry(saved["entry"], messages[1])
        entry = saved[entry_name := max(saved)]
        for name, array in (("g2", "g2"), ("g2_derr", "sigma"), ("delay_difference", "lag")):
            np.testing.assert_array_equal(entry["data"][name], computed[array])
        assert entry["instrument/incident_beam/incident_energy"][()] == pytest.approx(8000)
        detector = entry["instrument/detector"]
        assert (detector["frame_time"][()], detector["beam_center_x"][()]) == (0.001, -3.5)
        assert np.isnan(detector["count_time"][()])
    with contextlib.redirect_stdout(report := io.StringIO()):
        assert validate_application(path, path=entry_name)[1] == 0, report.getvalue()
    np.testing.assert_array_equal(ingestd.open(path).summary("my-g2")["g2"], computed["g2"])
