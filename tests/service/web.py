"""Plain HTTP requests to a daemon of the test's own."""

import http.client
import json
from contextlib import closing

from tests.harness import TIMEOUT_S, free_address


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
