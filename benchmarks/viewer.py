"""Makes the requests of an open dashboard. A browser would draw on the cores that are being measured."""

import json
import math
import threading
import time
from urllib.parse import urlencode
from urllib.request import urlopen

_POLL_S = 0.25
_SCREEN_PIXELS = 1000


def _headers(body):
    """Of the records in an answer: see ingestd/service/dashboard/panel.py."""
    while body:
        end = 4 + int.from_bytes(body[:4], "little")
        yield (header := json.loads(body[4:end]))
        body = body[end + 4 * sum(math.prod(shape) for _, shape in header["shapes"]) :]


class Viewer:
    def __init__(self):
        self._frames_seen = 0
        self._has_seen_one = threading.Event()

    def open(self, address):
        self._address = address
        threading.Thread(target=self._keep_looking, daemon=True).start()

    def take_frames_seen(self):
        """How many frames it has fetched since the last call. It waits for the first."""
        self._has_seen_one.wait(10)
        self._has_seen_one.clear()
        count, self._frames_seen = self._frames_seen, 0
        return count

    def _get(self, route, query):
        with urlopen(f"http://{self._address}/page/{route}?{urlencode(query, doseq=True)}") as response:
            return response.read()

    def _keep_looking(self):
        query = {}
        while True:
            began = time.monotonic()
            overview, *changed = _headers(self._get("live", query))
            query = {"show": overview["offers"], "have": overview["revisions"]}
            for panel in changed:
                if panel["kind"] == "frame":
                    self._fetch(panel)
            time.sleep(max(0, began + _POLL_S - time.monotonic()))

    def _fetch(self, panel):
        side = math.ceil(max(panel["shape"]) / _SCREEN_PIXELS)
        rows, columns = (math.ceil(size / side) for size in panel["shape"])
        window = {"top": 0, "left": 0, "rows": rows, "columns": columns, "bin": side}
        if self._get("image", {"stack": panel["stack"], "index": 0} | window):
            self._frames_seen += 1
            self._has_seen_one.set()
