"""From messages to maps and findings, and from the file back to a calibration."""

import h5py
import numpy as np
import pytest

from ingestd.calibration.corrections import load_calibration
from ingestd.calibration.jungfrau import VERSION_ATTRIBUTE, ports_in
from ingestd.cluster.bundle import _needed_part
from ingestd.config.corrections import Corrections
from ingestd.errors import ConfigError, UserError
from ingestd.pedestal.darks import Darks, Header
from ingestd.pedestal.maps import make_maps
from ingestd.pedestal.pedestal_file import write_pedestals
from ingestd.pedestal.review import review_run
from ingestd.pedestal.stream import DarkRun, DarkStream
from tests.commands import sample
from tests.formats.senders import sls_message, synchronizer_series
from tests.pedestal.support import SHAPE, dark_frames, reference, sls_run, sls_series


def review_of(*ports, every=1):
    run = DarkRun()
    for port, messages in enumerate(ports, 30001):
        stream = DarkStream(run, "the test", str(port), "auto", every)
        for message in messages:
            stream.read(message)
        stream.close()
    return review_run(run.ports.values(), run.warnings)


def calibration_of(file, channel="30001", **keys):
    settings = {"jungfrau": {"pedestal": str(file), "gain": [41, -1.44, -0.115], **keys}}
    return load_calibration(Corrections.model_validate(settings), channel)


def assert_pedestals(calibration, frames):
    np.testing.assert_array_equal(calibration.pedestal, reference(frames)[0].astype(np.float32))


def test_stages_in_any_order_with_each_kind_of_bad_pixel():
    darks = dark_frames()
    darks[0, 17, 1, 1] = darks[1, 0, 1, 1]
    darks[1, :, 2, 2] = 0x4000 | 13000
    darks[0, ::2, 3, 3] += 150
    darks[2, :, 4, 4] = darks[1, :, 4, 4]
    darks[:, :, 5, 5] = 0xFFFF
    frames = np.random.default_rng(1).permutation(darks.reshape(-1, *SHAPE))
    review = review_of(sls_series(frames))
    [(_, maps, _)] = review.ports
    pedestals, noise = reference(frames)
    np.testing.assert_array_equal(maps.pedestals, pedestals)
    np.testing.assert_allclose(maps.noise, noise, atol=1e-6)
    np.testing.assert_array_equal(maps.mask, np.pad(np.diag([0, 1, 2, 4, 9, 8]), [(0, 10), (0, 26)]))
    summary = review.summary()
    assert "5 bad pixels (2 in the wrong stage, 1 without noise, 1 noisy, 2 without frames)" in summary
    assert summary.endswith("The run is good.")


def test_the_real_frame():
    frame = np.fromfile(sample("jungfrau/mod5_raw0.bin"), "<u2").reshape(512, 1024)
    darks = Darks("0")
    darks.add(frame, Header())
    maps = make_maps(darks)
    np.testing.assert_array_equal(maps.pedestals, reference(frame)[0])
    assert np.count_nonzero(maps.mask) == 501 + 37


def test_frames_that_are_lost_damaged_or_repeated_leave_no_trace_in_the_pedestals():
    darks = dark_frames(110)
    darks[0, 20, 4:8] = 0xFFFF
    messages = sls_run(darks)
    messages[5] = sls_message(darks[0, 5] + 3000, 5, completeImage=0)
    messages[6][1] = messages[6][1][:-2]
    messages[10:10] = [messages[9], [b"noise"]]
    review = review_of(messages[3:])
    darks[0, [0, 1, 2, 5, 6]] = 0xFFFF
    np.testing.assert_array_equal(review.ports[0].maps.pedestals, reference(darks)[0])
    assert not review.ports[0].maps.mask.any()
    for text in (
        "lost frames: 3",
        "which are left out: 2",
        "whose pixels are left out: 1",
        "which count once: 1",
    ):
        assert text in review.summary()
    assert "unreadable messages of the test: 1" in review.summary()
    assert review.is_usable


def test_frames_that_the_sender_skips_are_not_lost():
    messages = [message for frames in dark_frames(200) for message in sls_series(frames)[::2]]
    assert review_of(messages, every=2).verdict == "The run is good."


def lit(darks, frames):
    darks[0, :frames] += 500 * np.random.default_rng(2).poisson(0.1, (frames, *SHAPE)).astype(np.uint16)
    return darks


def drifting(darks, adu):
    darks[0, 50:] += adu
    return darks


def stuck(darks, rows):
    darks[1, :, :rows] = 0x4000 | 13000
    return darks


@pytest.mark.parametrize(
    ("spoil", "text"),
    [
        (lambda darks: darks[:2], "ERROR: port 30001: G2 is missing"),
        (lambda darks: [darks[0], darks[1, :9], darks[2]], "ERROR: port 30001: G1 is short, with 9 frames"),
        (lambda darks: darks[:, :10], "Warning: port 30001: G1 is short, with 10 frames"),
        (lambda darks: lit(darks, 100), "ERROR: port 30001: light fell on the detector in 99 of 100 G0"),
        (lambda darks: lit(darks, 1), "Warning: port 30001: light fell on the detector in 1 of 100 G0"),
        (lambda darks: drifting(darks, 20), "Warning: port 30001: G0 drifted by +20 ADU"),
        (lambda darks: drifting(darks, 120), "ERROR: port 30001: G0 drifted by +120 ADU"),
        (lambda darks: stuck(darks, 2), "Warning: port 30001: 12.5% of the pixels are bad"),
        (lambda darks: stuck(darks, 6), "ERROR: port 30001: 37.5% of the pixels are bad"),
        (lambda darks: [], "ERROR: port 30001: no usable frame came"),
    ],
)
def test_a_bad_run_is_named(spoil, text):
    review = review_of(sls_run(spoil(dark_frames())))
    assert text in review.summary()
    assert review.is_usable == text.startswith("Warning")


def test_storage_cells_share_a_pedestal_and_are_not_taken_for_light():
    darks = dark_frames()
    darks[0, 1::2] += 300
    first = [sls_message(frame, n, detType=3, detSpec3=n % 2 << 8) for n, frame in enumerate(darks[0])]
    review = review_of(first + sls_series(darks[1], 2) + sls_series(darks[2], 3))
    [finding] = review.ports[0].findings
    assert "2 storage cells were seen, and they share one pedestal" in finding.text
    assert review.is_usable


def test_what_does_not_fit_the_headers():
    darks = dark_frames()
    assert "200 frames are in another gain stage" in review_of(sls_run(darks, detSpec3=0)).summary()
    mixed = review_of(sls_run(darks, row=0, column=0) + sls_run(darks, row=1, column=0))
    assert "ERROR: port 30001: it has frames of several modules" in mixed.summary()
    with pytest.raises(UserError, match="changed their shape"):
        review_of(sls_run([darks[0], darks[1, :, :8]]))
    with pytest.raises(UserError, match="uint32 frames"):
        review_of([sls_message(darks[0, 0], 0, bits=32)])


def test_a_port_that_the_synchronizer_announces_in_vain_is_dead():
    frames = np.array([dark_frames(10).reshape(-1, *SHAPE)] * 2)
    review = review_of(synchronizer_series(frames, lost=[(1, number) for number in range(30)]))
    assert "ERROR: port 50002: no usable frame" in review.summary()


def test_each_channel_gets_its_own_port_also_in_a_cluster(tmp_path):
    darks = [stuck(dark_frames(10, seed), seed) for seed in (0, 1)]
    file = write_pedestals(tmp_path / "pedestal.h5", review_of(*map(sls_run, darks)))
    assert ports_in(file) == ["30001", "30002"]
    for rows, channel in enumerate(ports_in(file)):
        for calibration in (
            calibration_of(file, channel),
            calibration_of(f"{file}::/ports/{channel}/gains", "0"),
        ):
            assert_pedestals(calibration, darks[rows])
            assert calibration.masked.sum(axis=1).tolist() == [32 * rows] + [0] * 15
    with pytest.raises(ConfigError, match="channel '7', only for ports 30001, 30002"):
        calibration_of(file, "7")
    assert _needed_part(file) == file.read_bytes()

    single = write_pedestals(file, review_of(sls_run(darks[0])))
    assert single.name == "pedestal-2.h5"
    np.save(tmp_path / "plain.npy", darks[0][:, 0])
    for other in (single, tmp_path / "plain.npy", tmp_path / "absent.h5", [file] * 3, {"0": file}, None):
        assert ports_in(other) == []
    with h5py.File(file, "r+") as content:
        content.attrs[VERSION_ATTRIBUTE] = 2
    with pytest.raises(ConfigError, match="version 2"):
        calibration_of(file)


@pytest.mark.parametrize("high_gain", [False, True])
def test_darks_serve_only_their_own_gain_mode(tmp_path, high_gain):
    darks = dark_frames(10)
    file = write_pedestals(tmp_path / "pedestal.h5", review_of(sls_run(darks, word=int(high_gain))))
    assert_pedestals(calibration_of(file, high_gain=high_gain), darks)
    with pytest.raises(ConfigError, match=f"high_gain to {str(high_gain).lower()}"):
        calibration_of(file, high_gain=not high_gain)


def test_darks_of_both_gain_modes_serve_both(tmp_path):
    darks, high = dark_frames(10), dark_frames(10, seed=1)[0]
    file = write_pedestals(tmp_path / "pedestal.h5", review_of(sls_run(darks) + sls_series(high, 4, word=1)))
    assert_pedestals(calibration_of(file), darks)
    assert_pedestals(calibration_of(file, high_gain=True), np.array([high, *darks[1:]]))
