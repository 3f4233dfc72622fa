"""Captures of real detectors, and an independent simulator, sent by plain pyzmq."""

import hashlib
import struct

import cbor2
import h5py
import numpy as np
import pytest
import zmq

from tests.commands import sample
from tests.eiger import running_eiger
from tests.files.kept import master_of
from tests.harness import Daemon, free_address

EIGER_4M_HASHES = [
    "fa504f12f9042b142374ba82fe7579b96544c2fadb4c1a7ef16f6b332b4cb142",
    "685636ee73380e3a340175ec8bb341509efd9378e2bd2d39b5506be907f47bba",
    "6d03204b2b134ec40a6b5e0ad7a17c54edb59afe64e40431af22056afab7d11a",
]
EIGER_16M_HASH = "cf12323dbcdb88976a6e32f27a352d8a55b8561fc43409d87dab725dc98c0387"


@pytest.fixture(scope="module", params=["direct", "libzmq"])
def daemon(request, tmp_path_factory):
    sample(".")
    settings = {"input": {"transport": request.param, "end_wait": 0.2}, "ring": {"slot_size": "16 MiB"}}
    settings["output"] = {"files": {"folder": "kept"}}
    with Daemon(tmp_path_factory.mktemp("real"), **settings) as running:
        yield running


def hashes(outcome):
    return [hashlib.sha256(image).hexdigest() for image in outcome.result("image")["image"]]


def kept_hashes(daemon, outcome):
    with h5py.File(master_of(daemon.saved(outcome))) as file:
        rows = np.flatnonzero(file["entry/ingestd/present"])
        return [hashlib.sha256(file["entry/data/data"][row]).hexdigest() for row in rows]


def stats(outcome):
    result = outcome.result("stats")
    return list(zip(*(result[name].tolist() for name in ("sum", "max", "valid")), strict=True))


def test_eiger_4m_in_stream_v1(daemon):
    bitshuffle = pytest.importorskip("bitshuffle")
    parts = {n: sample(f"v1_eiger1_4m/streamfile_{n}") for n in range(1, 23)}
    parts = {n: path.read_bytes() for n, path in parts.items() if n not in (4, 6)}
    first = bitshuffle.decompress_lz4(
        np.frombuffer(parts[12], np.uint8, offset=12), (2167, 2070), np.dtype("u2")
    )
    parts[4], parts[6] = np.ones(first.shape, "<f4").tobytes(), (first == 65535).astype("<u4").tobytes()
    spans = [(1, 10), (10, 14), (14, 18), (18, 22), (22, 23)]
    outcome = daemon.run([[parts[n] for n in range(*span)] for span in spans])

    assert hashes(outcome) == kept_hashes(daemon, outcome) == EIGER_4M_HASHES
    assert stats(outcome) == [(4609824, 12322, 2167 * 2070 - 251297)] * 3
    assert outcome.counts("series", "expected", "processed", "missing", "started") == (
        6,
        10,
        3,
        [[3, 9]],
        True,
    )
    assert outcome.start["metadata"]["appendix"] == {"acqID": "test_1"}
    assert np.isnan(outcome.result("stats")["time"]).all(), "this firmware's clock has no stated unit"


def test_eiger2_16m_in_stream_v2(daemon):
    outcome = daemon.run(
        [[sample(f"v2_eiger2_16m/{name}.cbor").read_bytes()] for name in ("start", "image", "end")]
    )
    assert hashes(outcome) == kept_hashes(daemon, outcome) == [EIGER_16M_HASH]
    assert stats(outcome) == [(13712, 6504, 4362 * 4148 - 1253075)]
    assert outcome.counts("series", "expected", "complete") == (15614, 1, True)
    assert list(outcome.ledger["channels"]) == ["threshold_1"]
    assert outcome.start["metadata"]["arm_date"] == "2023-10-03T17:47:48.329000+02:00"


def test_a_real_series_with_every_binary_part_cut_short(daemon):
    with sample("v1_eiger2_maxiv/eiger-small.cbors").open("rb") as file:
        decoder = cbor2.CBORDecoder(file)
        outcome = daemon.run([decoder.decode() for _ in range(5)])
    assert outcome.counts("received", "corrupt", "failed", "started") == (3, 3, [[0, 2]], False)
    assert not outcome.results
    assert "mask, which is unreadable" in daemon.log


def test_the_ansto_simulator(daemon):
    with sample("captures/ansto_v2_u16.zmqcap").open("rb") as file:
        while count := file.read(4):
            daemon.send(
                [[file.read(*struct.unpack("<Q", file.read(8))) for _ in range(*struct.unpack("<I", count))]]
            )
    outcome = daemon.next_outcome()
    assert outcome.result("stats")["sum"].tolist() == [132945, 132950, 132955, 132949]
    assert outcome.result("image")["image"].shape == (4, 130, 203)
    assert outcome.ledger["complete"]


@pytest.fixture
def eiger(tmp_path):
    with running_eiger(tmp_path) as running:
        yield running


def test_the_tickit_eiger_simulator_in_both_formats(eiger, start_daemon):
    bitshuffle = pytest.importorskip("bitshuffle")
    put, addresses = eiger
    daemon = start_daemon(
        input={"endpoints": [addresses["stream_legacy_port"], addresses["stream_cbor_port"]]},
        output={"forward": (forward := free_address())},
    )
    writer = daemon.connect(zmq.PULL, forward)
    put("detector/config/trigger_mode", "ints")
    put("detector/config/nimages", 3)
    for format in ("legacy", "cbor"):
        put("stream/config/format", format)
        put("detector/command/arm")
        put("detector/command/trigger")
        outcome = daemon.next_outcome()
        assert outcome.counts("expected", "processed", "complete") == (3, 3, True), format
        if format == "legacy":
            while len(chunk := max(writer.recv_multipart(), key=len)) < 100_000:
                pass
            pixels = np.frombuffer(chunk, np.uint8, offset=12)
            expected = hashlib.sha256(
                bitshuffle.decompress_lz4(pixels, (4362, 4148), np.dtype("u2"))
            ).hexdigest()
        else:
            expected = EIGER_16M_HASH
        assert hashes(outcome) == [expected] * 3
