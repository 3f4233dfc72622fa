"""/metrics, /status, /healthz and `ingestd status`, and what clients can and cannot cost."""

import asyncio
import contextlib
import json
import re
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
import yaml
from aiohttp import web
from prometheus_client.parser import text_string_to_metric_families

from ingestd.analyses.registry import SETTINGS_BY_TYPE
from ingestd.config.http_address import HostAndPort
from ingestd.config.load import load_config
from ingestd.errors import UserError
from ingestd.pipeline.processing_config import ProcessingConfig
from ingestd.service.throttled_server import Allowance, ThrottledServer
from ingestd.simulator.streams import make_stream
from tests.commands import Command, refusal
from tests.harness import TIMEOUT_S, Daemon, assert_came_through, random_frames, wait_until
from tests.service.web import free_http_address, get, get_status

ROOT = Path(__file__).parents[2]
FRAMES = random_frames((40, 50), "uint16", 10)


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    with Daemon(
        tmp_path_factory.mktemp("http"),
        http=free_http_address(),
        input={"end_wait": 0.1},
        output={"files": {"folder": "kept"}},
    ) as running:
        running.address = running.config["http"]
        yield running


def metrics(address):
    """Values by sample name, followed by the label values in brackets."""
    families = text_string_to_metric_families(get(address, "/metrics").body.decode())
    return {
        sample.name + "".join(f"[{value}]" for value in sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


def metrics_after(daemon):
    """Not from the cache of before the daemon's last series."""
    closed = daemon.status()["counters"]["series"]

    def fresh():
        now = metrics(daemon.address)
        return (
            now["ingestd_series_total[complete]"] + now["ingestd_series_total[incomplete]"] == closed and now
        )

    return wait_until(fresh, "fresh metrics")


def connect(address):
    host, port = address.split(":")
    return socket.create_connection((host, int(port)), timeout=TIMEOUT_S)


def test_metrics_count_what_was_sent(daemon, series_numbers):
    before = metrics_after(daemon)
    stream = make_stream("dectris-v2", FRAMES, series=next(series_numbers))
    messages = [stream.start(), *map(stream.image, [0, 1, 2, 3, 6, 7, 8, 9]), stream.end()]
    daemon.run(messages)
    after = metrics_after(daemon)
    rise = {name: after[name] - before[name] for name in after}

    assert rise["ingestd_received_frames_total"] == rise["ingestd_frames_total[processed]"] == 8
    assert rise["ingestd_frames_total[dropped]"] == rise["ingestd_series_total[complete]"] == 0
    assert (rise["ingestd_missing_frames_total"], rise["ingestd_series_total[incomplete]"]) == (2, 1)
    [size] = (value for name, value in rise.items() if name.startswith("ingestd_input_bytes_total"))
    payload = sum(len(part) for message in messages for part in message)
    assert payload < size < payload + 1000, "only ZMTP's framing and heartbeats come on top"
    assert rise["ingestd_batch_frames_sum"] == 8
    assert rise["ingestd_batch_frames_bucket[8.0]"] == rise["ingestd_batch_latency_seconds_count"] >= 1
    assert 0 < rise["ingestd_batch_latency_seconds_sum"] < 8 * TIMEOUT_S
    assert rise["ingestd_busy_seconds_total[compute]"] > 0
    assert after["ingestd_healthy"] == after["ingestd_output_readers[push]"] == 1


def test_the_docs_and_the_alert_rules_name_the_metrics_that_exist(daemon):
    served = set(re.findall(r"^# TYPE (ingestd_\w+)", get(daemon.address, "/metrics").body.decode(), re.M))
    assert set(re.findall(r"^\| `(ingestd_\w+)", (ROOT / "docs/monitoring.md").read_text(), re.M)) == served
    [group] = yaml.safe_load((ROOT / "config/alerts.yml").read_text())["groups"]
    used = {name for rule in group["rules"] for name in re.findall(r"ingestd_\w+", rule["expr"])}
    assert used
    assert used <= served


def test_status_is_that_of_the_topic_and_the_command_prints_it(daemon, series_numbers):
    number = next(series_numbers)
    daemon.run(make_stream("dectris-v2", FRAMES, series=number).messages())
    published = daemon.status()
    wait_until(lambda: get_status(daemon.address)["sent"] > published["sent"], "a fresh status")
    served = get_status(daemon.address)
    assert set(served) == set(published) - {"seq"} | {"healthy", "frames_per_s", "limit"}
    assert all(served[key] == published[key] for key in ("version", "instance", "config", "last_ledger"))
    assert (get(daemon.address, "/healthz").status, served["healthy"]) == (200, True)

    with Command("status", daemon.address) as text, Command("status", daemon.address, "--json") as raw:
        output, _ = text.finish()
        assert json.loads(raw.finish()[0])["instance"] == served["instance"]
    assert f"{served['counters']['processed']} processed, 0 dropped" in output
    assert re.search(rf"Last series +{number}, complete", output)
    assert served["software"] == version("ingestd")
    assert re.search(rf"Version +{served['software']}\n", output)
    assert f"ingestd {served['software']} is ready on" in daemon.log


def test_a_late_viewer_finds_the_open_series_with_its_metadata(daemon, series_numbers):
    number, metadata = next(series_numbers), {"user_data": "sample-x17", "table": "x" * 300_000}
    stream = make_stream("dectris-v2", FRAMES, series=number, metadata=metadata)
    began = time.monotonic()
    daemon.send([stream.start(), *map(stream.image, [0, 1, 4])])
    status = daemon.status(lambda status: any(one["processed"] == 3 for one in status["series"]))
    [entry] = status["series"]
    assert [entry[key] for key in ("series", "expected", "received", "missing_count")] == [number, 10, 3, 2]
    assert (entry["metadata"]["user_data"], entry["metadata_truncated"]) == ("sample-x17", True)
    assert len(json.dumps(status)) < 10_000

    wait_until(lambda: get_status(daemon.address)["sent"] > status["sent"], "a fresh status")
    with Command("status", daemon.address) as command:
        row = rf"Open series +{number}: 10 expected, 3 received, 3 processed, 2 missing, no frame for"
        assert re.search(row, command.finish()[0])
    [later] = get_status(daemon.address)["series"]
    assert entry["since_frame_s"] < later["since_frame_s"] < time.monotonic() - began

    outcome = daemon.run([stream.end()])
    assert outcome.start["series_uid"] == entry["series_uid"]
    assert entry["metadata"] | {"table": metadata["table"]} == outcome.start["metadata"]
    assert daemon.status()["series"] == []
    wait_until(lambda: "7 missing (frames 2-3, 5-9)\n" in daemon.log, "the closed series' line")


def test_status_of_no_daemon():
    assert "connection refused" in refusal("status", free_http_address())
    assert "HOST:PORT" in refusal("status", "no address")


def test_it_is_read_only_and_serves_only_its_own_files(daemon):
    assert [get(daemon.address, "/status", method).status for method in ("POST", "PUT", "DELETE")] == [
        405
    ] * 3
    assert [get(daemon.address, path).status for path in ("/page/../http.py", "/page/", "/x")] == [404] * 3
    assert get(daemon.address, "/healthz", "HEAD").status == 200
    assert "default-src 'none'" in get(daemon.address, "/").headers["Content-Security-Policy"]
    with connect(daemon.address) as client:
        client.sendall(b"\x16\x03\x01 as from a browser that was given https://\r\n\r\n")
        assert b" 400 " in client.recv(100)
    assert "Traceback" not in daemon.log


@pytest.mark.parametrize(
    ("method", "path", "status", "content_type"),
    [
        ("GET", "/", 200, "text/html"),
        ("GET", "/page/main.js", 200, "text/javascript"),
        ("GET", "/page/live?have=", 200, "application/octet-stream"),
        ("GET", "/metrics", 200, "text/plain"),
        ("HEAD", "/status", 200, "application/json"),
        ("GET", "/healthz", 200, "text/plain"),
        ("GET", "/page/index.html", 404, "text/plain"),
        ("POST", "/status", 405, "text/plain"),
        ("POST", "/nowhere", 405, "text/plain"),
        ("OPTIONS", "*", 405, "text/plain"),
    ],
)
def test_every_answer_has_our_headers_and_ends_the_connection(daemon, method, path, status, content_type):
    response = get(daemon.address, path, method)
    headers = response.headers
    assert (response.status, headers.get_content_type()) == (status, content_type)
    assert (headers["Server"], headers["Cache-Control"]) == ("ingestd", "no-store")
    assert (headers["Connection"], headers["X-Content-Type-Options"]) == ("close", "nosniff")
    assert headers["Allow"] == ("GET, HEAD" if status == 405 else None)


def test_a_viewer_changes_no_result(daemon, series_numbers, tmp_path):
    get(daemon.address, "/page/live")
    outcome = daemon.run(make_stream("dectris-v2", FRAMES, series=next(series_numbers)).messages())
    assert_came_through(outcome, FRAMES)
    assert set(outcome.results) == set(outcome.start["settings"]["analyses"]) == {"stats", "image"}
    without_http = tmp_path / "plain.yaml"
    without_http.write_text(yaml.safe_dump(daemon.config | {"http": None}, sort_keys=False))
    assert outcome.start["config"] == ProcessingConfig(load_config(without_http, SETTINGS_BY_TYPE)).name


def test_idle_clients_do_not_lock_a_health_check_out(daemon):
    with contextlib.ExitStack() as stack:
        idle = [stack.enter_context(connect(daemon.address)) for _ in range(Allowance().connections + 5)]
        assert get(daemon.address, "/healthz").status == 200
        assert [client.recv(1) for client in idle[:6]] == [b""] * 6


def test_an_address_in_use_is_the_users_to_mend(daemon):
    with pytest.raises(UserError, match=r"http: cannot bind .* already in use"):
        ThrottledServer(HostAndPort.parse(daemon.address), "http", web.Application(), Allowance())


@contextlib.contextmanager
def serving(handler, **allowance):
    address, done = free_http_address(), threading.Event()
    app = web.Application()
    app.router.add_get("/", handler)
    server = ThrottledServer(HostAndPort.parse(address), "http", app, Allowance(**allowance))

    async def serve():
        task = asyncio.create_task(server.serve())
        await asyncio.to_thread(done.wait)
        task.cancel()

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(asyncio.run, serve())
        try:
            yield address
        finally:
            done.set()
            running.result()
    wait_until(lambda: all(thread.name != "http" for thread in threading.enumerate()), "the server to end")


def test_busy_clients_get_a_bounded_share_of_the_cpu():
    readings = []

    async def costly(request):
        readings.append((time.monotonic(), time.thread_time()))
        while time.thread_time() < readings[-1][1] + 0.002:
            pass
        return web.Response()

    with serving(costly) as address, ThreadPoolExecutor(4) as clients:
        assert set(clients.map(lambda _: get(address, "/").status, range(80))) == {200}
    elapsed_s, used_s = np.subtract(readings[-1], readings[0])
    assert used_s > 3 * Allowance().burst_s
    # The last round of the loop is paid for only afterwards.
    assert used_s < Allowance().cpu_share * elapsed_s + Allowance().burst_s + 0.03


def test_a_slow_client_is_cut_off_and_a_fault_costs_one_answer():
    async def faulty(request):
        raise ValueError

    with (
        serving(faulty, lifetime_s=0.2) as address,
        connect(address) as client,
        contextlib.suppress(ConnectionResetError),
    ):
        client.sendall(b"GET / HT")
        assert client.recv(1) == b""
    with serving(faulty) as address:
        assert [get(address, "/").status for _ in range(2)] == [500, 500]
        assert get(address, "/nowhere").status == 404
