"""The values that senders use as flags, and the limits and masks that they announce."""

import numpy as np
import pytest

from ingestd.simulator.streams import make_stream
from tests.formats.senders import SLS_END, sls_message
from tests.harness import Daemon

STATS = {"stats": {"type": "stats"}}
V1_CUTOFF = "countrate_correction_count_cutoff"


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("flags"), analyses=STATS) as running:
        yield running


@pytest.fixture
def measure(series_numbers):
    def measure(daemon, format, dtype, values, metadata, **options):
        """The sum and the overloads of a frame of zeros, with these values in its first row."""
        frames = np.zeros((1, 3, 40), dtype)
        frames[0, 0, : len(values)] = values
        unset = {"saturation_value": 0, V1_CUTOFF: 0}
        options |= {"dialect": "stins"} if format == "array" else {}
        stream = make_stream(
            format, frames, series=next(series_numbers), metadata=unset | metadata, **options
        )
        stats = daemon.run(stream.messages()).result("stats")
        return stats["sum"].item(), stats["saturated"].item()

    return measure


@pytest.mark.parametrize(
    ("format", "dtype", "values", "metadata", "total", "saturated"),
    [
        ("dectris-v2", "u2", [100, 101, 65534, 65535], {"saturation_value": 100}, 100, 3),
        ("dectris-v1", "u2", [100, 101, 65534, 65535], {V1_CUTOFF: 100}, 100, 3),
        ("dectris-v2", "u2", [65534, 65535], {}, 65534, 1),
        ("dectris-v2", "u2", [65534, 65535], {"saturation_value": 975376}, 65534, 1),
        ("dectris-v2", "u2", [65534, 65535], {"saturation_value": "high"}, 65534, 1),
        ("dectris-v2", "u1", [254, 255], {"saturation_value": 1e300}, 254, 1),
        ("dectris-v2", "u2", [5, 65534], {"error_value": 65534}, 5, 0),
        ("dectris-v2", "u2", [5, 7, 900, 901], {"error_value": 900, "saturation_value": 6}, 5, 2),
        ("dectris-v2", "u2", [5, 7], {"error_value": 7}, 5, 0),
        ("dectris-v2", "u2", [5, 65535], {"error_value": -1}, 5, 1),
        ("dectris-v2", "i2", [5, -3, -7, -32768, 32767], {"error_value": -7}, 2, 1),
        ("dectris-v2", "f4", [5, -1.5, 8, 8.001], {"error_value": -1.5, "saturation_value": 8}, 13, 1),
        ("dectris-v1", "u4", [2**32 - 3, 2**32 - 2, 2**32 - 1], {}, 2**32 - 3, 1),
        ("dectris-v2", "u4", [2**32 - 3, 2**32 - 2, 2**32 - 1], {}, 2**32 - 3, 1),
        ("sls", "u4", [2**32 - 2, 2**32 - 1], {}, 2**32 - 2, 1),
        ("array", "u2", [101, 65535], {"saturation_value": 100}, 65636, 1),
    ],
)
def test_what_is_left_out_and_counted(daemon, measure, format, dtype, values, metadata, total, saturated):
    assert measure(daemon, format, dtype, values, metadata) == (total, saturated)


def test_a_masked_pixel_is_no_overload(daemon, measure):
    mask = np.arange(120).reshape(3, 40) < 2
    assert measure(daemon, "dectris-v2", "u2", [65535] * 5, {}, mask=mask) == (0, 3)


def test_a_whole_tile_of_overloads(daemon, series_numbers):
    frames = np.stack([np.full((300, 300), value, np.uint16) for value in (65535, 1)])
    stream = make_stream("dectris-v2", frames, series=next(series_numbers))
    stats = daemon.run(stream.messages()).result("stats")
    assert (stats["saturated"].tolist(), stats["valid"].tolist()) == ([90_000, 0], [0, 90_000])


def test_explicit_settings_turn_the_senders_rules_off(tmp_path, start_daemon, measure):
    np.save(tmp_path / "mask.npy", np.arange(120).reshape(3, 40) == 0)
    corrections = {"invalid_values": ["max"], "stream_mask": False, "mask": "mask.npy"}
    daemon = start_daemon(analyses=STATS, corrections=corrections)
    announced = {"saturation_value": 100, "error_value": 7}
    values = [1000, 7, 101, 65535]
    assert measure(daemon, "dectris-v2", "u2", values, announced, mask=np.ones((3, 40))) == (108, 2)


@pytest.mark.parametrize("stream_mask", [True, False])
def test_an_unreadable_mask_matters_only_if_it_would_be_applied(start_daemon, stream_mask):
    daemon = start_daemon(analyses=STATS, corrections={"stream_mask": stream_mask})
    stream = make_stream("dectris-v1", np.ones((1, 4, 4), np.uint16), mask=np.eye(4))
    start, *others = stream.messages()
    start[5] = b"cut"
    outcome = daemon.run([start, *others])
    assert outcome.result("stats")["sum"].tolist() == [16]
    assert outcome.counts("started", "complete") == (not stream_mask, not stream_mask)
    assert ["stream_mask to false" in text for text in outcome.ledger["warnings"]] == [True] * stream_mask


def test_a_frame_field_called_saturated_keeps_its_name(start_daemon):
    daemon = start_daemon(analyses=STATS, input={"frame_fields": {"saturated": "flag"}})
    stream = make_stream("dectris-v2", np.ones((1, 4, 4), np.uint16), appendix={"flag": 7})
    [(header, arrays)] = daemon.run(stream.messages()).results["stats"]
    assert [entry["name"] for entry in header["arrays"]].count("saturated") == 1
    assert arrays["saturated"].tolist() == [7]


@pytest.mark.parametrize("high_gain", [False, True])
def test_a_jungfrau_in_the_other_gain_mode_has_its_frames_dropped(tmp_path, start_daemon, high_gain):
    np.save(tmp_path / "pedestal.npy", np.full((3, 4, 4), 1000.0))
    jungfrau = {"pedestal": "pedestal.npy", "gain": [100, -1, -1], "high_gain": high_gain}
    daemon = start_daemon(analyses=STATS, corrections={"jungfrau": jungfrau})
    frame, other = np.full((4, 4), 2000), int(not high_gain)
    words = [{"detSpec3": 0x100 | high_gain}, {"detSpec3": other}, {"debug": other}, {}]
    messages = [sls_message(frame, index, detType=3, **word) for index, word in enumerate(words)]
    outcome = daemon.run([*messages, sls_message(frame, 4, detType=5, detSpec3=other), SLS_END])
    stats = outcome.result("stats")
    assert (stats["frame"].tolist(), stats["sum"].tolist()) == ([0, 3, 4], [160] * 3)
    assert outcome.counts("dropped", "failed") == (2, [[1, 2]])
    [warning] = outcome.ledger["warnings"]
    assert f"set corrections.jungfrau.high_gain to {str(not high_gain).lower()}" in warning
