"""ADZMQ, slsReceiver and slsFrameSynchronizer, as they really write their messages."""

import numpy as np
import pytest

from ingestd.formats.events import Codec, make_layout
from ingestd.formats.host_decode import decode_chunk
from tests.formats.senders import SLS_END, adzmq_message, sls_message, synchronizer_series
from tests.formats.support import read_all
from tests.harness import Daemon, assert_stats

RANDOM = np.random.default_rng(0)
ONES = np.ones((16, 32), np.uint16)


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    settings = {"idle_timeout": 0.5, "frame_fields": {"a": "ndattr.a", "z": "ndattr.z"}}
    with Daemon(tmp_path_factory.mktemp("senders"), input=settings) as running:
        yield running


def test_adzmqs_attributes(daemon):
    values = {
        b"1.5": 1.5,
        b"nan": np.nan,
        b"-nan": np.nan,
        b"inf": np.inf,
        b"-inf": -np.inf,
        b"\x01": 1,
        b"\x00": 0,
        b'"': 34,
        b",": 44,
        b"}": 125,
        b"\xfe": np.nan,
        rb'"C:\data\"': np.nan,
        b'"a "quoted", word"': np.nan,
        b'"two\nlines \xb5m"': np.nan,
    }
    outcome = daemon.run(
        adzmq_message(ONES, number, attributes=b'"a":%s,"z":%d' % (text, number))
        for number, text in enumerate(values)
    )
    stats = outcome.result("stats")
    assert outcome.counts("processed", "complete") == (len(values), True)
    np.testing.assert_array_equal(stats["a"], list(values.values()))
    assert stats["z"].tolist() == stats["frame"].tolist() == list(range(len(values)))


def test_adzmqs_padding(daemon):
    frames = RANDOM.poisson(0.05, (4, 70, 131)).astype(np.uint16)
    encodings = ["bslz4", "lz4"] * 2
    outcome = daemon.run(map(adzmq_message, frames, range(4), encodings))
    assert outcome.ledger["complete"]
    np.testing.assert_array_equal(outcome.result("image")["image"], frames)


@pytest.mark.parametrize("literals", [*range(3, 20), 268, 269, 270, 271, 524, 525, 526, 3000])
def test_a_padded_lz4_block_with_any_number_of_last_literals(literals):
    frame = np.zeros((1, 9000), np.uint8)
    frame[0, -literals:] = RANDOM.integers(1, 256, literals)
    _, payload = adzmq_message(frame, literals, "lz4")
    decoded = decode_chunk(memoryview(payload), make_layout(frame.shape, frame.dtype, Codec.LZ4_WHOLE))
    np.testing.assert_array_equal(decoded, frame)


@pytest.mark.parametrize("encoding", ["bslz4", "lz4"])
def test_noise_that_adzmq_has_cut_short_is_corrupt(daemon, encoding):
    noise = RANDOM.integers(0, 2**16, (64, 64), np.uint16)
    assert daemon.run([adzmq_message(noise, 0, encoding)]).counts("processed", "corrupt") == (0, 1)


@pytest.mark.parametrize("bits", [4, 8, 12, 16, 32])
def test_each_sls_depth_and_its_padding(daemon, bits):
    frames = RANDOM.integers(0, 2**bits - 1, (2, 12, 20))
    frames[1, 6:] = 2**bits - 1
    messages = [sls_message(frames[0], 0, bits), sls_message(frames[1], 1, bits, completeImage=0), SLS_END]
    outcome = daemon.run(messages)
    np.testing.assert_array_equal(outcome.result("image")["image"], frames)
    assert_stats(outcome.result("stats"), frames, frames != 2**bits - 1)
    assert outcome.counts("processed", "damaged", "damaged_count", "complete") == (2, [[1, 1]], 1, False)
    assert any("marked frames of channel" in warning for warning in outcome.ledger["warnings"])


def test_4095_is_a_count_in_a_16_bit_frame_beside_12_bit_ones(daemon):
    frame = np.full((4, 4), 4095)
    outcome = daemon.run([sls_message(frame, 0, 12), sls_message(frame, 1, 16), SLS_END])
    assert outcome.result("stats")["valid"].tolist() == [0, 16]


def test_an_sls_series_has_its_file_name_and_added_header(daemon):
    for name in ("/data/lyso", "/data/water"):
        outcome = daemon.run([sls_message(ONES, 0, fname=name, addJsonHeader={"sample": name}), SLS_END])
        metadata = outcome.start["metadata"]
        assert (metadata["fname"], metadata["addJsonHeader"]) == (name, {"sample": name})


@pytest.mark.parametrize(
    ("total", "sent", "missing"), [(3, range(3), []), (7, range(5), [[5, 6]]), (9, range(2, 9), [[0, 1]])]
)
def test_frames_lost_at_either_end_of_an_sls_series(daemon, total, sent, missing):
    messages = [
        sls_message(ONES, index, progress=float(f"{100 * (index + 1) / total:.6g}")) for index in sent
    ]
    assert daemon.run([*messages, SLS_END]).counts("missing", "complete") == (missing, not missing)


@pytest.mark.parametrize("total", [2, 3, 7, 1000, 99_999, 12_345_678])
def test_progress_never_proves_more_frames_than_there_were(total):
    for last in {1, total // 3 + 1, total - 1}:
        messages = [
            sls_message(ONES, index, progress=float(f"{100 * (index + 1) / total:.6g}"))
            for index in (last - 1, last)
        ]
        [end] = read_all([[*messages, SLS_END]])[None]
        assert end.least_frames <= total
        assert end.least_frames >= total * (1 - 1e-5) or last < total // 3


@pytest.mark.parametrize("bits", [12, 16])
def test_the_synchronizers_ports_are_channels(daemon, bits):
    frames = RANDOM.integers(0, 4000, (2, 3, 12, 20))
    outcome = daemon.run(synchronizer_series(frames, bits, addJsonHeader={"sample": "x"}))
    assert outcome.counts("series", "processed", "complete") == (7, 6, True)
    metadata = outcome.start["metadata"]
    assert (metadata["fileName"], metadata["addJsonHeader"]) == ("run", {"sample": "x"})
    for port, own in zip(("50001", "50002"), frames, strict=True):
        np.testing.assert_array_equal(outcome.result("image", port)["image"], own)
        assert outcome.result("stats", port)["time"].tolist() == [0, 0.001, 0.002]


def test_the_synchronizers_losses(daemon):
    frames = np.ones((3, 3, 4, 4), np.uint16)
    lost = [(1, 2), (2, 0), (2, 1), (2, 2)]
    ledger = daemon.run(synchronizer_series(frames, lost=lost, damaged=[(0, 1)])).ledger
    found = {port: (own["missing"], own["damaged"]) for port, own in ledger["channels"].items()}
    assert found == {"50001": ([], [[1, 1]]), "50002": ([[2, 2]], []), "50003": ([[0, 2]], [])}
    assert not ledger["complete"]


def test_the_synchronizer_over_several_connections(start_daemon):
    daemon = start_daemon(input={"connections": 3, "end_wait": 0.5})
    for count in (7, 5):
        outcome = daemon.run(synchronizer_series(np.ones((2, count, 4, 4), np.uint16), fileIndex=count))
        assert outcome.counts("processed", "complete") == (2 * count, True)
        assert outcome.start["metadata"]["fileIndex"] == count
