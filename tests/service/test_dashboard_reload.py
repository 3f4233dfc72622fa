"""What the dashboard goes on showing through a reload."""

from urllib.parse import urlencode

import numpy as np

from ingestd.simulator.streams import make_stream
from tests.harness import wait_until
from tests.service.test_reload import applied, reload, scan_analyses, send_and_wait
from tests.service.web import free_http_address, get, read_panels


def final_maps(daemon, name):
    address = daemon.config["http"]

    def final_panel():
        panels = read_panels(get(address, f"/page/live?show=maps:{name}").body)[1:]
        return next((header for header, _ in panels if header["is_final"]), None)

    panel = wait_until(final_panel, "the maps")
    window = {"stack": panel["stack"], "top": 0, "left": 0, "rows": 3, "columns": 4, "bin": 1}
    bodies = (
        get(address, f"/page/image?{urlencode(window | {'index': index})}").body
        for index in range(len(panel["images"]))
    )
    return panel["measured"], [np.frombuffer(body, "<f4") for body in bodies]


def test_moving_one_region_clears_only_its_own_map(start_daemon):
    daemon = start_daemon(http=free_http_address(), analyses=scan_analyses(10))
    stream = make_stream("dectris-v2", np.ones((1, 33, 47), np.uint16), count=12)
    daemon.send([stream.start()])
    for frames, row in ((range(3), 15), (range(3, 5), 20)):
        send_and_wait(daemon, stream, frames)
        applied(reload(daemon, analyses=scan_analyses(row)))
    daemon.run([*map(stream.image, range(5, 12)), stream.end()])
    wait_until(lambda: final_maps(daemon, "edited")[0] == 1, "the last frame")
    np.testing.assert_array_equal(final_maps(daemon, "steady")[1], [[470] * 12])
    np.testing.assert_array_equal(final_maps(daemon, "edited")[1], [[470] * 12, [np.nan] * 5 + [235] * 7])
