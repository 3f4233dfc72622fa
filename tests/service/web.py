"""Plain HTTP requests to a daemon of the test's own."""

import http.client
import json
import os
import shutil
from contextlib import closing

from tests.harness import TIMEOUT_S, free_address

CHROMIUM = os.environ.get("INGESTD_CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")


def free_http_address():
    return free_address().removeprefix("tcp://")


def get(address, path, method="GET"):
    with closing(http.client.HTTPConnection(address, timeout=TIMEOUT_S)) as connection:
        connection.request(method, path)
        response = connection.getresponse()
        response.body = response.read()
        return response


def get_status(address):
    return json.loads(get(address, "/status").body)
