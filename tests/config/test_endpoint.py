import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import zmq

from ingestd.config.endpoint import Endpoint, channel_names


@pytest.mark.parametrize(
    ("written", "normal"),
    [
        ("tcp://localhost:1", "tcp://127.0.0.1:1"),
        ("tcp://*:65535", "tcp://0.0.0.0:65535"),
        (" TCP://eiger-1.lab:9999/ ", "tcp://eiger-1.lab:9999"),
        ("tcp://[0:0::1]:5560", "tcp://[::1]:5560"),
        ("ipc://@name", "ipc://@name"),
        ("ipc:///run/a", "ipc:///run/a"),
        ("ipc://sockets/a", "ipc:///etc/ingestd/sockets/a"),
    ],
)
def test_normal_form(written, normal):
    endpoint = Endpoint.parse(written, Path("/etc/ingestd"))
    assert str(endpoint) == normal
    assert Endpoint.parse(normal) == endpoint


@pytest.mark.parametrize(
    ("written", "words"),
    [
        ("5560", "tcp://127.0.0.1:5560"),
        ("eiger:9999", "tcp://eiger:9999"),
        ("http://eiger:80", "use tcp://"),
        ("tcp://eiger", "no port"),
        ("tcp://[::1]", "no port"),
        ("tcp://eiger:0", "1 to 65535"),
        ("tcp://eiger:65536", "1 to 65535"),
        ("tcp://:5560", "no valid host"),
        ("tcp://::1:5560", "in brackets"),
        ("tcp://10.0.0.256:1", "not a valid IP address"),
        ("ipc://", "needs a path"),
        ("ipc:///" + "a" * 107, "107 bytes"),
    ],
)
def test_refused(written, words):
    with pytest.raises(ValueError, match=words):
        Endpoint.parse(written)


def test_libzmq_and_plain_sockets_agree_on_an_abstract_address():
    endpoint = Endpoint.parse(f"ipc://@ingestd-endpoint-test-{os.getpid()}")
    with zmq.Context() as context, context.socket(zmq.PUSH) as push, socket.socket(socket.AF_UNIX) as plain:
        push.bind(str(endpoint))
        plain.connect(endpoint.unix_address)
        assert plain.recv(1) == b"\xff"  # the start of a ZMTP greeting


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [
        ("ingestd.config.endpoint", {"pydantic", "pyopencl"}),
        ("ingestd.config.schema", {"ingestd.analyses", "pyopencl"}),
        ("ingestd.calibration.jungfrau", {"fabio", "h5py"}),
        ("ingestd.device.loader", {"pyopencl"}),
    ],
)
def test_light_imports(module, unwanted):
    program = f"import sys, {module}; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert unwanted.isdisjoint(imported)


@pytest.mark.parametrize(
    ("addresses", "names"),
    [
        ("tcp://a:30001 tcp://a:30002 ipc://@x", "30001 30002 2"),
        ("tcp://a:30001 tcp://b:30001 tcp://b:30002", "a:30001 b:30001 30002"),
        ("tcp://[::1]:30001 tcp://localhost:30001", "[::1]:30001 127.0.0.1:30001"),
        ("tcp://a:1 ipc://@x ipc://@y", "a:1 1 2"),
    ],
)
def test_each_endpoint_has_a_channel_name_of_its_own(addresses, names):
    assert channel_names([Endpoint.parse(one) for one in addresses.split()]) == names.split()
