"""What the tests of the wire tools share: commands as processes, and a stand-in for the daemon's output."""

import json
import os
import subprocess
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import zmq

from testbed.launch import launch

TIMEOUT_S = 30


def sample(relative):
    folder = os.environ.get("INGESTD_SAMPLES")
    if not folder:
        pytest.skip("INGESTD_SAMPLES does not name the folder of detector samples")
    return Path(folder) / relative


class Command:
    """`ingestd ARGUMENTS`, with the attributes of a `Popen`. It is killed if the test leaves it running."""

    def __init__(self, *arguments, **options):
        self._process = launch(
            [*map(str, arguments)], stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options
        )

    def __getattr__(self, name):
        return getattr(self._process, name)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()
        self.stdout.close()
        self.stderr.close()
        self.wait()

    def wait_for(self, text):
        """Give the next line of stderr that holds `text`."""
        seen = []
        for line in self.stderr:
            if text in line:
                return line
            seen.append(line)
        raise AssertionError(f"ended without saying {text!r}: {''.join(seen)}")

    def endpoints(self):
        return self.wait_for("tcp://").partition(" on ")[2].split()

    def finish(self, status=0):
        """Give the rest of stdout and stderr."""
        output, errors = self.stdout.read(), self.stderr.read()
        assert self.wait(TIMEOUT_S) == status, errors
        assert "Traceback" not in errors
        return output, errors


def refusal(*arguments):
    """Run a command that must fail with one line, and give the line."""
    with Command(*arguments) as command:
        _, errors = command.finish(1)
    assert len(errors.splitlines()) == 1, errors
    return errors


@contextmanager
def open_socket(kind, endpoint=None, **options):
    """Connected to `endpoint`, or else bound to a free port."""
    with zmq.Context() as context, context.socket(kind) as socket:
        socket.linger = 0
        socket.rcvtimeo = socket.sndtimeo = 1000 * TIMEOUT_S
        for name, value in options.items():
            setattr(socket, name, value)
        if kind == zmq.SUB:
            socket.subscribe(b"")
        if endpoint:
            socket.connect(endpoint)
        else:
            socket.bind("tcp://127.0.0.1:*")
        yield socket


def address(socket):
    return socket.last_endpoint.decode()


class Publisher:
    """Writes the daemon's result format with pyzmq alone."""

    def __init__(self, socket):
        self.socket = socket
        self.endpoint = address(socket)
        self.instance = "first"
        self.seq = Counter()

    def wait_for_reader(self, subscriptions=1):
        while subscriptions:
            subscriptions -= self.socket.recv().startswith(b"\x01")

    def restart(self):
        self.instance += " again"
        self.seq.clear()

    def send(self, topic, header, arrays=()):
        envelope = {"version": 1, "instance": self.instance, "sent": time.time(), "seq": self.seq[topic]}
        self.seq[topic] += 1
        self.socket.send_multipart([topic.encode(), json.dumps(envelope | header).encode(), *arrays])

    def start(self, series=1, expected=None, **header):
        fields = {"expected": expected, "metadata": {}, "settings": {}}
        self.send("start", _series_keys(series) | fields | header)

    def result(self, name, frames, arrays, series=1, **header):
        """`arrays` maps a name to a per-frame array, or to an array and what is different in its entry."""
        frames = np.array(frames, np.int64)
        arrays = {"frame": frames, "time": (frames / 100, {"unit": "s"}), **arrays}
        self._send_arrays(f"result/{name}/", arrays, True, _series_keys(series) | {"type": name} | header)

    def summary(self, name, arrays, series=1, **header):
        self._send_arrays(f"summary/{name}/", arrays, False, _series_keys(series) | {"type": name} | header)

    def end(self, processed, series=1, **ledger):
        counts = {"expected": processed, "received": processed, "processed": processed}
        counts |= {
            "dropped": 0,
            "corrupt": 0,
            "duplicate": 0,
            "missing": [],
            "missing_count": 0,
            "failed": [],
        }
        counts |= {"truncated": False, "started": True, "complete": True, "reason": "end", **ledger}
        self.send("end", _series_keys(series) | {"channels": {"0": counts}} | counts)

    def status(self, **counters):
        self.send("status", {"state": "idle", "connections": [{}], "counters": counters, "last_ledger": None})

    def _send_arrays(self, topic, arrays, per_frame, header):
        entries, parts = [], []
        for name, value in arrays.items():
            array, differences = value if isinstance(value, tuple) else (value, {})
            array = np.asarray(array)
            entry = {"name": name, "dtype": array.dtype.str, "shape": array.shape, "per_frame": per_frame}
            entries.append(entry | {"unit": None} | differences)
            parts.append(array.tobytes())
        self.send(topic, {"channel": "0", "arrays": entries} | header, parts)


def _series_keys(series):
    return {"series": series, "series_uid": f"uid-{series}", "config": "c0ffee"}
