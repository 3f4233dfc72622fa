"""`ingestd pedestal` as a process."""

import signal
import threading

import h5py
import numpy as np
import pytest
import tifffile
import yaml
import zmq

from ingestd.config.input import Input
from ingestd.errors import ConfigError, UserError
from ingestd.files.capture import CaptureWriter
from ingestd.pedestal.listening import listen
from ingestd.pedestal.maps import make_maps
from ingestd.pedestal.settings import load_input
from ingestd.pedestal.stored import read_files
from ingestd.simulator.frames import jungfrau_pedestals
from tests.analyses.test_jungfrau import GAINS, converted
from tests.commands import Command, address, open_socket, refusal
from tests.formats.senders import synchronizer_series
from tests.harness import free_address
from tests.pedestal.support import SHAPE, assert_as_the_reference, dark_frames, reference, sls_run, sls_series

TWO_PORTS = Input(endpoints=["tcp://127.0.0.1:30001", "tcp://127.0.0.1:30002"])


def pedestal(folder, section, *arguments):
    config = {
        "input": section,
        "corrections": {"jungfrau": {"pedestal": "pedestal.h5", "gain": "absent.npy"}},
    }
    (folder / "darks.yaml").write_text(yaml.safe_dump(config))
    return Command("pedestal", folder / "darks.yaml", *arguments, "--output", folder / "pedestal.h5")


def write_capture(path, messages):
    with CaptureWriter(path) as capture:
        for message in messages:
            capture.write(message)
    return str(path)


def assert_ports(run, **darks):
    assert list(run.ports) == list(darks)
    for name, frames in darks.items():
        np.testing.assert_array_equal(make_maps(run.ports[name]).pedestals, reference(frames)[0])


def test_simulated_darks_of_two_ports(tmp_path):
    options = "--format=sls", "--pattern=jungfrau", "--shape=16x32", "--channels=2", "--dark", "--count=400"
    with Command("simulate", "tcp://127.0.0.1:*", *options) as simulate:
        endpoints = simulate.endpoints()
        with pedestal(tmp_path, {"endpoints": endpoints, "socket": "sub"}) as command:
            summary, _ = command.finish()
        simulate.finish()
    assert summary.endswith("The run is good.\n")
    with h5py.File(tmp_path / "pedestal.h5") as file:
        assert list(file["ports"]) == [endpoint.rpartition(":")[2] for endpoint in endpoints]
        for port in file["ports"].values():
            np.testing.assert_allclose(port["gains"], jungfrau_pedestals(SHAPE), atol=2)
            np.testing.assert_allclose(port["gainsRMS"], 8, atol=1.5)
            assert not port["pixel_mask"][()].any()
    assert (tmp_path / "pedestal.png").read_bytes().startswith(b"\x89PNG")
    assert "exists" in refusal("pedestal", tmp_path / "darks.yaml", "--output", tmp_path / "pedestal.h5")


def test_a_signal_writes_what_has_come_and_a_daemon_converts_with_it(tmp_path, start_daemon):
    darks, endpoint = dark_frames(20), free_address()
    darks[0, :, 2, 3] = 2400
    with (
        pedestal(tmp_path, {"endpoints": endpoint, "bind": True}, "--series=5") as command,
        open_socket(zmq.PUSH, endpoint) as sender,
    ):
        for message in sls_run(darks):
            sender.send_multipart(message)
        command.wait_for("20 of G2")
        command.send_signal(signal.SIGINT)
        assert "usable, with warnings" in command.finish()[0]
    with h5py.File(tmp_path / "pedestal.h5") as file:
        assert_as_the_reference(file, darks)

    daemon = start_daemon(
        corrections={"jungfrau": {"pedestal": "pedestal.h5", "gain": GAINS}},
        output={"files": {"folder": "kept", "frames": "all"}},
    )
    frames = np.array([darks[:, 0], darks[:, 1]]) + np.uint16(300)
    for message in synchronizer_series(frames):
        daemon.sender.send_multipart(message)
    outcome = daemon.next_outcome()
    expected = converted(frames[0], reference(darks)[0], GAINS)
    expected[:, 2, 3] = np.nan
    np.testing.assert_allclose(outcome.result("image", "50001")["image"], expected, rtol=1e-5)

    # The files that the daemon kept can serve as darks, and name their own ports.
    daemon.saved(outcome)
    masters = sorted(map(str, (tmp_path / "kept").rglob("*master.h5")), reverse=True)
    run = read_files(masters, Input(endpoints=address(daemon.sender)), threading.Event())
    assert_ports(run, **{"50002": frames[1], "50001": frames[0]})


def test_an_unusable_run_leaves_a_picture_and_no_pedestals(tmp_path):
    capture = write_capture(tmp_path / "darks", sls_run(dark_frames(10)[:2]))
    with pedestal(tmp_path, None, capture) as command:
        summary, errors = command.finish(1)
    assert "ERROR: port 0: G2 is missing" in summary
    assert "was not written" in errors
    assert sorted(path.name for path in tmp_path.iterdir()) == ["darks", "darks.yaml", "pedestal.png"]


def listen_to(messages, series=None, others=(), idle_timeout=600):
    """The messages must fit the sockets' queues, since they are sent before any is read."""
    with open_socket(zmq.PUSH) as sender:

        def send(line):
            if line.startswith("Waiting"):
                for message in messages:
                    sender.send_multipart(message)

        settings = Input(endpoints=[address(sender), *others], idle_timeout=idle_timeout)
        return listen(settings, series, threading.Event(), send)


def test_a_dead_port_is_not_waited_for():
    with open_socket(zmq.PUSH) as silent:
        run = listen_to(sls_run(dark_frames(10)), others=[address(silent)], idle_timeout=0.2)
    assert [len(port.missing_stages) for port in run.ports.values()] == [0, 3]


def test_the_synchronizers_ports_with_all_stages_in_one_series():
    frames = np.array([dark_frames(10, seed).reshape(-1, *SHAPE) for seed in (0, 1)])
    assert_ports(listen_to(synchronizer_series(frames)), **{"50001": frames[0], "50002": frames[1]})


def test_a_lost_end_message_lets_no_frame_of_the_next_series_in():
    darks = dark_frames(10)
    run = listen_to(sls_series(darks[0])[:-1] + sls_series(darks[0] + 500, 2), series=1)
    assert_ports(run, **dict.fromkeys(run.ports, darks[0]))
    assert len(run.ports) == 1


def test_files_of_all_kinds_make_one_port(tmp_path):
    darks = dark_frames(10)
    capture = write_capture(tmp_path / "g1", sls_series(darks[1]))
    with h5py.File(tmp_path / "g2.h5", "w") as file:
        file["data"] = darks[2]
    images = [tmp_path / f"{index}.tif" for index in range(10)]
    for path, frame in zip(images, darks[0], strict=True):
        tifffile.imwrite(path, frame)
    run = read_files([capture, *map(str, [tmp_path / "g2.h5", *images])], None, threading.Event())
    assert_ports(run, **{"0": darks})
    assert not run.ports["0"].knows_gain_mode


def test_which_port_a_file_belongs_to(tmp_path):
    one, two, stop = dark_frames(10), dark_frames(10, seed=1), threading.Event()
    first, second = write_capture(tmp_path / "a", sls_run(one)), write_capture(tmp_path / "b", sls_run(two))
    assert_ports(read_files([first, second], TWO_PORTS, stop), **{"30001": one, "30002": two})
    named = read_files([f"30002={first}", f"30001={second}"], TWO_PORTS, stop)
    assert_ports(named, **{"30002": one, "30001": two})
    assert make_maps(read_files([first], TWO_PORTS, stop).ports["30002"]) is None
    with pytest.raises(UserError, match="PORT=FILE"):
        read_files([first, second, first], TWO_PORTS, stop)


def test_a_mistake_in_the_input_is_named(tmp_path):
    (tmp_path / "darks.yaml").write_text("input: {endpoints: tcp://127.0.0.1:30001, socket: pub}")
    with pytest.raises(ConfigError, match=r"darks\.yaml:1: input\.socket"):
        load_input(tmp_path / "darks.yaml")
