"""tickit-devices' EIGER, an independent simulator of the detector's REST API and streams."""

import contextlib
import json
import os
import subprocess
import urllib.request
from pathlib import Path

import pytest
import yaml

from ingestd.simulator.compress import compress
from tests.harness import free_address, wait_until

# tickit connects each PUSH socket to its own address too, and at times sends every other message there.
_ONLY_BINDING = """
import runpy, sys, aiozmq
create = aiozmq.create_zmq_stream
aiozmq.create_zmq_stream = lambda kind, bind, connect: create(kind, bind=bind)
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""
_WITH_OWN_FRAMES = """
import itertools, pathlib
from tickit_devices.eiger import eiger
from tickit_devices.eiger.data import dummy_image
payloads = itertools.cycle([pathlib.Path(name).read_bytes() for name in {names!r}])
dummy_image.dummy_image_blob = payloads.__next__
whole = eiger.EigerSettings
eiger.EigerSettings = lambda: whole(y_pixels_in_detector={rows}, x_pixels_in_detector={columns})
"""


@contextlib.contextmanager
def running_eiger(folder, frames=None, **addresses):
    """Yields a function that PUTs to its REST API, and its addresses.

    It always sends the same 16M frame. With `frames` of uint16, its Stream V1 cycles through those instead.
    """
    if not (program := os.environ.get("INGESTD_TICKIT")):
        pytest.skip("INGESTD_TICKIT does not name the tickit program")
    addresses = {
        name: free_address() for name in ("port", "stream_legacy_port", "stream_cbor_port")
    } | addresses
    ports = {name: int(address.rpartition(":")[2]) for name, address in addresses.items()}
    device = {"type": "tickit_devices.eiger.Eiger", "name": "eiger", "inputs": {}, **ports}
    (folder / "eiger.yaml").write_text(
        yaml.safe_dump([device | {"host": "127.0.0.1", "stream_host": "127.0.0.1"}])
    )
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def put(path, value=None):
        module, _, rest = path.partition("/")
        url = f"http://127.0.0.1:{ports['port']}/{module}/api/1.8.0/{rest}"
        opener.open(
            urllib.request.Request(
                url, b"" if value is None else json.dumps({"value": value}).encode(), method="PUT"
            ),
            timeout=60,
        ).close()

    def initialize():
        try:
            put("detector/command/initialize")
        except OSError:
            return False
        return True

    script = _ONLY_BINDING
    if frames is not None:
        names = [str(folder / f"payload_{number}") for number in range(len(frames))]
        for name, frame in zip(names, frames, strict=True):
            Path(name).write_bytes(compress(frame, "bslz4"))
        script = _WITH_OWN_FRAMES.format(names=names, rows=frames.shape[1], columns=frames.shape[2]) + script
    tickit = [Path(program).resolve().with_name("python"), "-c", script, program]
    with subprocess.Popen([*tickit, "all", folder / "eiger.yaml"], stderr=subprocess.DEVNULL) as process:
        try:
            wait_until(initialize, "the simulator's REST API")
            yield put, addresses
        finally:
            process.kill()
