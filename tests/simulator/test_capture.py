import signal
import struct

import pytest
import zmq

from ingestd.errors import UserError
from ingestd.files.capture import CaptureReader
from tests.commands import Command, address, open_socket, refusal, sample

ANY_PORT = "tcp://127.0.0.1:*"
HEADER = b"ingestd-capture\n\x01\x00\x00\x00"
MESSAGES = [[b"start"], [b"{}", b"", bytes(range(256)) * 1000], [b""]]


def packed(messages):
    return b"".join(
        struct.pack("<I", len(parts)) + b"".join(struct.pack("<Q", len(part)) + part for part in parts)
        for parts in messages
    )


def test_record_writes_the_documented_bytes(tmp_path):
    with (
        open_socket(zmq.PUSH) as detector,
        Command("record", address(detector), tmp_path / "capture", "--count=3") as record,
    ):
        for parts in MESSAGES:
            detector.send_multipart(parts)
        assert "Recorded 3 messages" in record.finish()[1]
    assert (tmp_path / "capture").read_bytes() == HEADER + packed(MESSAGES)


def test_record_keeps_what_arrived_before_a_signal(tmp_path):
    with Command("record", ANY_PORT, tmp_path / "capture", "--bind", "--socket=sub") as record:
        with open_socket(zmq.XPUB, *record.endpoints()) as detector:
            detector.recv()
            for parts in MESSAGES:
                detector.send_multipart(parts)
            detector.linger = -1
        record.send_signal(signal.SIGTERM)
        record.finish()
    assert (tmp_path / "capture").read_bytes() == HEADER + packed(MESSAGES)


def test_record_neither_overwrites_nor_leaves_a_file_for_nothing(tmp_path):
    (tmp_path / "precious").write_text("data")
    assert "exists" in refusal("record", ANY_PORT, tmp_path / "precious", "--bind")
    assert "tcp://HOST:PORT" in refusal("record", "no-scheme", tmp_path / "new")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"precious": "data"}


@pytest.mark.parametrize(("header", "socket", "kind"), [(HEADER, "push", zmq.PULL), (b"", "pub", zmq.SUB)])
def test_replay_sends_both_forms(tmp_path, header, socket, kind):
    (tmp_path / "capture").write_bytes(header + packed(MESSAGES))
    with Command("replay", tmp_path / "capture", ANY_PORT, "--socket", socket) as replay:
        with open_socket(kind, *replay.endpoints()) as receiver:
            assert [receiver.recv_multipart() for _ in MESSAGES] == MESSAGES
        replay.finish()


def test_replay_sends_what_is_whole_of_a_truncated_file(tmp_path):
    (tmp_path / "capture").write_bytes(HEADER + packed(MESSAGES)[:-3])
    with Command("replay", tmp_path / "capture", ANY_PORT) as replay:
        with open_socket(zmq.PULL, *replay.endpoints()) as receiver:
            assert [receiver.recv_multipart() for _ in range(2)] == MESSAGES[:2]
        assert "cut short or damaged after 2 whole messages" in replay.finish(1)[1]


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"", "no messages"),
        (HEADER, "no messages"),
        (HEADER[:-2], "cut short"),
        (HEADER[:-4] + struct.pack("<I", 2), "version 2"),
        (b"input: {endpoints: []}", "neither HDF5 nor a capture"),
        (bytes(100), "neither HDF5 nor a capture"),
        (HEADER + struct.pack("<IQ", 1, 2**63), "after 0 whole messages"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, content, complaint):
    (tmp_path / "capture").write_bytes(content)
    with CaptureReader(tmp_path / "capture") as capture, pytest.raises(UserError, match=complaint):
        list(capture)


def test_a_capture_by_another_program_is_read():
    with CaptureReader(sample("captures/sls_jungfrau.zmqcap")) as capture:
        assert [len(parts) for parts in capture] == [2, 2, 2, 1]
