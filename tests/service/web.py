"""Plain HTTP requests to a daemon of the test's own."""

import http.client
import json
import math
import os
import shutil
from contextlib import closing

import numpy as np

from tests.harness import TIMEOUT_S, free_address

CHROMIUM = os.environ.get("INGESTD_CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")


def free_http_address():
    return free_address().removeprefix("tcp://")


def get(address, path, method="GET", headers=None, body=None):
    with closing(http.client.HTTPConnection(address, timeout=TIMEOUT_S)) as connection:
        connection.request(method, path, body, headers or {})
        response = connection.getresponse()
        response.body = response.read()
        return response


def read_panels(body):
    """The records of `/page/live`, each as a header and arrays by name."""
    records, at = [], 0
    while at < len(body):
        length = int.from_bytes(body[at : at + 4], "little")
        header, arrays = json.loads(body[at + 4 : at + 4 + length]), {}
        at += 4 + length
        for name, shape in header["shapes"]:
            arrays[name] = np.frombuffer(body, "<f4", math.prod(shape), at).reshape(shape)
            at += arrays[name].nbytes
        records.append((header, arrays))
    return records


def get_status(address):
    return json.loads(get(address, "/status").body)
