"""The coordinator and its roster, with the workers played by the test."""

import asyncio
import contextlib
import resource
import socket
from collections import Counter

import pytest
import uvloop

from ingestd.analyses.registry import SETTINGS_BY_TYPE
from ingestd.cluster import protocol
from ingestd.cluster.bundle import PackedConfig
from ingestd.cluster.coordinator import Coordinator
from ingestd.cluster.link import Link
from ingestd.cluster.roster import Roster
from ingestd.config.load import load_config
from ingestd.live.load import Load
from ingestd.output.publisher import Publisher
from ingestd.util.supervisor import Supervisor
from tests.harness import TIMEOUT_S, wait_until

STATUS = {
    "device": "played",
    "connections": [],
    "readers": {},
    "ring": {"memory": "pinned", "slots": 2, "slots_in_use": 0, "slots_for_files": 0, "holding_back": False},
    "busy_s": {},
    "counters": Counter(),
}


def join(roster, index):
    link = Link.dial(roster.address, roster.token)
    link.send([protocol.Hello(index, "here", 0)])
    [ask] = link.receive()
    link.send([protocol.Answer(ask.number, protocol.Heartbeat(STATUS, Load(), 0), None)])
    return link


@contextlib.contextmanager
def no_free_file_descriptors():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


@pytest.fixture
def config(tmp_path):
    (tmp_path / "ingestd.yaml").write_text(
        "input: {endpoints: 'tcp://127.0.0.1:9'}\noutput: {forward: ['ipc://a', 'ipc://b']}\n"
        "analyses: {stats: }\ncluster: {workers: 2}"
    )
    return load_config(tmp_path / "ingestd.yaml", SETTINGS_BY_TYPE)


@pytest.mark.parametrize(
    "new_loop", [asyncio.new_event_loop, uvloop.new_event_loop], ids=["asyncio", "uvloop"]
)
def test_workers_can_join_after_an_error_in_accept(config, caplog, new_loop):
    async def run():
        supervisor = Supervisor()
        roster = Roster("127.0.0.1", PackedConfig(config), supervisor)
        with socket.create_connection(roster.address), no_free_file_descriptors():
            serving = supervisor.watch(roster.serve())
            while "Too many open files" not in caplog.text and not serving.done():
                await asyncio.sleep(0.005)
        assert not serving.done(), serving.exception()

        link = await asyncio.to_thread(join, roster, 0)
        await roster.wait_for(1)
        link.close()
        await asyncio.to_thread(wait_until, lambda: not roster.ready, "the worker to leave")
        await supervisor.cancel_all(TIMEOUT_S)
        assert supervisor.failure is None

    with asyncio.Runner(loop_factory=new_loop) as runner:
        runner.run(asyncio.wait_for(run(), TIMEOUT_S))
    assert caplog.text.count("cluster: cannot accept a peer") == 1


def test_a_worker_that_dies_as_the_daemon_becomes_ready_keeps_its_place(config):
    async def run():
        supervisor, recipe = Supervisor(), PackedConfig(config)
        roster = Roster("127.0.0.1", recipe, supervisor)
        supervisor.watch(roster.serve())
        links = [await asyncio.to_thread(join, roster, index) for index in (0, 1)]
        await roster.wait_for(2)
        links[0].close()
        await asyncio.to_thread(wait_until, lambda: 0 not in roster.ready, "the loss")

        results = Publisher(config.output, may_discard=False, on_new_reader=None)
        coordinator = Coordinator(config, roster, results, supervisor)
        roster.set_membership_listener(coordinator)

        def states():
            return [(worker["state"], worker["restarts"]) for worker in coordinator.status()["workers"]]

        assert states() == [("down", 0), ("running", 0)]
        links[0] = await asyncio.to_thread(join, roster, 0)
        await roster.wait_for(2)
        assert states() == [("running", 1), ("running", 0)]
        for link in links:
            link.close()
        await supervisor.cancel_all(TIMEOUT_S)
        assert supervisor.failure is None

    asyncio.run(asyncio.wait_for(run(), TIMEOUT_S))
