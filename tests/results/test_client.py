import asyncio
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import uvloop

import ingestd
from ingestd.errors import UserError
from tests.commands import TIMEOUT_S

GUIDE = Path(__file__).parents[2] / "docs/how-to/python.md"
EXAMPLES = [
    code
    for code in re.findall(r"```python\n(.*?)```", GUIDE.read_text(), re.DOTALL)
    if "ingestd.Client" in code
]


@pytest.fixture
def client(publisher):
    with ingestd.Client(publisher.endpoint) as client:
        publisher.wait_for_reader()
        yield client


def test_messages_are_typed(publisher, client):
    image = np.arange(24, dtype=">u2").reshape(2, 3, 4)
    publisher.start(7, expected=2)
    publisher.result("frames", [0, 1], {"image": image, "none": np.empty((2, 0))}, series=7)
    publisher.summary("frames", {"total": np.float64(2.5)}, series=7)
    publisher.end(2, series=7)
    publisher.status()
    publisher.send("future", {})
    start, result, summary, end, status, future = (next(client) for _ in range(6))

    assert (type(start), start.series, start.series_uid) == (ingestd.Start, 7, "uid-7")
    assert (type(result), result.name, result.channel) == (ingestd.Result, "frames", "0")
    np.testing.assert_array_equal(result.arrays["image"], image, strict=True)
    assert result.arrays["none"].shape == (2, 0)
    assert all(array.flags.aligned for array in result.arrays.values())
    assert (type(summary), summary.arrays["total"]) == (ingestd.Summary, 2.5)
    assert (type(end), end.ledger["processed"], "seq" in end.ledger) == (ingestd.End, 2, False)
    assert (type(status), status.header["state"]) == (ingestd.Status, "idle")
    assert type(future) is ingestd.Message


def test_gaps_are_told_from_a_late_join_and_a_restart(publisher, client):
    publisher.seq["status"] = 100
    publisher.status()
    publisher.seq["status"] += 3
    publisher.status()
    publisher.start()
    publisher.restart()
    publisher.status()
    publisher.seq["start"] = 2
    publisher.start()

    seen = [(message.lost, message.restarted) for message in (client.receive(TIMEOUT_S) for _ in range(5))]
    assert seen == [(0, False), (3, False), (0, False), (0, True), (2, False)]
    assert client.lost == 5


@pytest.mark.parametrize("socket", ["sub", "pull"])
def test_topics_select_by_prefix(publisher, pusher, socket):
    daemon = publisher if socket == "sub" else pusher
    with ingestd.Client(daemon.endpoint, socket, ["result/iq/", "end"]) as client:
        if socket == "sub":
            daemon.wait_for_reader(2)
        daemon.start()
        daemon.result("iq2", [0], {})
        daemon.result("iq", [0], {})
        daemon.end(1)
        assert [client.receive(TIMEOUT_S).topic for _ in range(2)] == ["result/iq/", "end"]


@pytest.mark.parametrize("socket", ["sub", "pull"])
def test_an_analysis_is_chosen_by_its_name(publisher, pusher, socket, caplog):
    daemon = publisher if socket == "sub" else pusher
    with ingestd.Client(daemon.endpoint, socket, "iq") as client:
        if socket == "sub":
            daemon.wait_for_reader(4)
        daemon.start(settings={"analyses": {"iq": {}, "iq2": {}}})
        for name in ("iq2", "iq"):
            daemon.result(name, [0], {})
            daemon.summary(name, {})
        assert [client.receive(TIMEOUT_S).topic for _ in range(2)] == ["result/iq/", "summary/iq/"]
    assert not caplog.messages


def test_a_name_that_also_begins_a_topic_gives_its_results(pusher, caplog):
    with ingestd.Client(pusher.endpoint, "pull", "sum") as client:
        pusher.start(settings={"analyses": {"iq": {}, "sum": {}}})
        for name in ("iq", "sum"):
            pusher.result(name, [0], {})
        pusher.summary("iq", {})
        assert [client.receive(TIMEOUT_S).topic for _ in range(2)] == ["result/sum/", "summary/iq/"]
    assert not caplog.messages


def test_a_topic_that_matches_nothing_is_named_once(pusher, caplog):
    with ingestd.Client(
        pusher.endpoint, "pull", ["qi", "results/iq/", "stats/", "summary/x", "en"]
    ) as client:
        for series in (1, 2):
            pusher.start(series, settings={"analyses": {"iq": {}, "stats": {}}})
        pusher.result("stats", [0], {})
        assert client.receive(TIMEOUT_S).topic == "result/stats/"
    misspelt_kind, misspelt_name = caplog.messages
    assert "no topic of this ingestd begins with 'results/iq/'" in misspelt_kind
    assert misspelt_name == "the daemon has no topic or analysis 'qi', only iq, stats"


def test_silence_times_out(client):
    with pytest.raises(TimeoutError):
        client.receive(0.01)


@pytest.mark.parametrize(
    ("parts", "complaint"),
    [
        ([b"\xd9\xd9\xf7"], "not an ingestd result"),
        ([b'{"htype": "array-1.0"}', b"12"], "not an ingestd result"),
        ([b"end", b'{"version": 1, "seq": 0, "instance": "a"}', b"undeclared"], "not an ingestd result"),
        ([b"end", b'{"version": 2}'], "version 2"),
    ],
)
def test_a_foreign_message_raises_and_the_client_lives_on(publisher, client, parts, complaint):
    publisher.socket.send_multipart(parts)
    publisher.status()
    with pytest.raises(ingestd.MessageError, match=complaint):
        client.receive(TIMEOUT_S)
    assert client.receive(TIMEOUT_S).topic == "status"


def test_mistakes_name_their_remedy(publisher):
    with pytest.raises(UserError, match="tcp://HOST:PORT"):
        ingestd.Client("no-scheme")
    with pytest.raises(UserError, match="use sub"):
        ingestd.Client(publisher.endpoint, socket="req")


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def test_async_iteration_yields_to_the_loop_and_ends_on_close(publisher, client, run):
    async def main():
        received = []

        async def read():
            async for message in client:
                received.append(message.header["seq"])

        with pytest.raises(TimeoutError):
            await asyncio.wait_for(read(), 0.01)
        reader = asyncio.create_task(read())
        for _ in range(50):
            publisher.status()
        lengths_seen = set()
        while len(received) < 50:
            lengths_seen.add(len(received))
            await asyncio.sleep(0)
        await asyncio.sleep(0)
        client.close()
        await reader
        assert received == list(range(50))
        assert lengths_seen == set(range(50))

    run(main())


def test_importing_needs_neither_opencl_nor_pydantic():
    code = "import sys, ingestd; ingestd.Client; print(ingestd.__version__[0].isdigit(), *sys.modules)"
    words = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert words[0] == "True"
    assert {"pyopencl", "pydantic", "h5py"}.isdisjoint(words)


@pytest.mark.parametrize("example", EXAMPLES, ids=range(len(EXAMPLES)))
def test_the_documented_examples_run(publisher, example):
    code = example.replace("tcp://127.0.0.1:5560", publisher.endpoint)
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True) as reader:
        try:
            publisher.wait_for_reader()
            publisher.start()
            publisher.result("stats", [0], {"sum": [5]})
            publisher.end(1)
            assert reader.communicate(timeout=TIMEOUT_S)[0].endswith("complete: True\n")
        finally:
            reader.kill()
