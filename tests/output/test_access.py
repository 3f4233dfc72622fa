"""`output.curve`, the readers' keys, and the token of `http`."""

import asyncio
import base64
import contextlib
import json
import os
import re
import shutil
import socket
import time

import pytest
import zmq
import zmq.auth

import ingestd
from ingestd.analyses.registry import SETTINGS_BY_TYPE
from ingestd.cli.keys import keys
from ingestd.cli.memory_bound import memory_bound
from ingestd.cli.status import status
from ingestd.config.access import OutputCurve
from ingestd.config.certificates import read_allow_list, read_secret_key
from ingestd.config.endpoint import Endpoint
from ingestd.config.load import load_config
from ingestd.errors import ConfigError, UserError
from ingestd.files.capture import CaptureReader
from ingestd.output.pub_outlet import PubOutlet
from ingestd.output.push_outlet import PushOutlet
from ingestd.receive import zmtp
from ingestd.simulator.streams import make_stream
from ingestd.util.limits import CURVE_HELD_BYTES
from tests.commands import Command, refusal
from tests.harness import TIMEOUT_S, Daemon, assert_came_through, free_address, random_frames, wait_until
from tests.output.test_outlet import message, put, serving
from tests.peers import InBackground
from tests.service.web import free_http_address, get

FRAMES = random_frames((64, 80), "uint16", 7)
TOKEN = "s3cret:of-this-test"
BEARER = {"Authorization": f"Bearer {TOKEN}"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Alice is listed, and Bob is not. pyzmq made his certificates."""
    folder = tmp_path_factory.mktemp("access")
    keys(folder / "daemon")
    keys(folder / "alice")
    zmq.auth.create_certificates(folder, "bob")
    (folder / "readers").mkdir()
    shutil.copy(folder / "alice.key", folder / "readers")
    (folder / "token").write_text(f"{TOKEN}\r\n")
    return folder


def files_of(folder, reader="alice", server="daemon"):
    return {"key": folder / f"{reader}.key_secret", "server_key": folder / f"{server}.key"}


def options_of(folder, reader="alice", server="daemon"):
    public, secret = zmq.auth.load_certificate(folder / f"{reader}.key_secret")
    daemons, _ = zmq.auth.load_certificate(folder / f"{server}.key")
    return {"curve_publickey": public, "curve_secretkey": secret, "curve_serverkey": daemons}


class KeyedDaemon(Daemon):
    def connect(self, kind, address, **options):
        return super().connect(kind, address, **options_of(self.folder), **options)


@pytest.fixture(scope="module")
def daemon(folder):
    output = {name: free_address() for name in ("publish", "push", "forward")}
    output["curve"] = {"key": "daemon.key_secret", "readers": "readers/"}
    http = {"address": free_http_address(), "token_file": "token"}
    with KeyedDaemon(folder, output=output, http=http, control=free_http_address()) as running:
        yield running


def series(number, count=20):
    return list(make_stream("dectris-v2", FRAMES, "none", count=count, series=number).messages())


def test_only_a_listed_reader_gets_anything(daemon, folder):
    strangers = [
        Daemon.connect(daemon, kind, daemon.output[name], **options, reconnect_ivl=-1)
        for name, kind in (("publish", zmq.SUB), ("push", zmq.PULL), ("forward", zmq.PULL))
        for options in ({}, options_of(folder, "bob"), options_of(folder, server="bob"))
    ]
    for subscriber in strangers[:3]:
        subscriber.subscribe(b"")
    for name in ("publish", "push", "forward"):
        for cause in ("it has no key", "its key is not in", "its server key is not"):
            said = rf"output.{name}: refused a reader: .*{cause}.* \(127.0.0.1:\d+\)"
            wait_until(lambda said=said: re.search(said, daemon.log), said)

    outcome = daemon.run(messages := series(1))
    assert_came_through(outcome, FRAMES, count=20)
    state = daemon.status()
    assert state["readers"] == {"publish": 1, "push": 1, "forward": 0}
    assert state["counters"]["forwarded"] == 0
    with daemon.connect(zmq.PULL, daemon.output["forward"]) as writer:
        assert [writer.recv_multipart() for _ in messages] == messages
    assert not any(stranger.poll(0) for stranger in strangers)

    assert re.search(r"output.push: a reader has connected: 127.0.0.1:\d+ \(alice\)", daemon.log)
    told = json.dumps([outcome.start, state], ensure_ascii=False) + daemon.log
    assert zmq.auth.load_certificate(folder / "daemon.key_secret")[1].decode() not in told
    assert TOKEN not in told


def test_a_refused_client_is_told_why(daemon, folder, publisher):
    async def first_of(client):
        async with asyncio.timeout(TIMEOUT_S):
            return await anext(client)

    for endpoint, files, cause in (
        (daemon.output["publish"], {}, "admits only readers with keys"),
        (daemon.output["publish"], files_of(folder, "bob"), "does not admit the key in .*bob.key_secret"),
        (daemon.output["publish"], files_of(folder, server="bob"), "check that the server key"),
        (daemon.output["push"], files_of(folder), "sub for output.publish"),
        (publisher.endpoint, files_of(folder), "does not use CURVE"),
    ):
        with ingestd.Client(endpoint, **files) as client:
            with pytest.raises(UserError, match=cause):
                asyncio.run(first_of(client))
            with pytest.raises(UserError, match=cause):
                client.receive()
    with pytest.raises(UserError, match="give both keys"):
        ingestd.Client(daemon.output["publish"], key=folder / "alice.key_secret")


def test_the_allow_list_is_read_for_each_connection(daemon, folder):
    def read_as_bob():
        with ingestd.Client(daemon.output["publish"], **files_of(folder, "bob")) as client:
            return client.receive(TIMEOUT_S).topic

    shutil.copy(folder / "bob.key", folder / "readers")
    assert read_as_bob() == "status"
    (folder / "readers/bob.key").unlink()
    with pytest.raises(UserError, match="does not admit"):
        read_as_bob()
    (folder / "readers").rename(folder / "away")
    with (
        pytest.raises(UserError, match="does not admit"),
        ingestd.Client(daemon.output["publish"], **files_of(folder)) as alice,
    ):
        alice.receive(TIMEOUT_S)
    (folder / "away").rename(folder / "readers")
    assert re.search("cannot read the folder .*, so nobody is admitted", daemon.log)


def test_a_reader_without_keys_gets_the_whole_greeting_that_names_curve(daemon):
    host, port = daemon.output["publish"].removeprefix("tcp://").split(":")
    with socket.create_connection((host, port), TIMEOUT_S) as reader, reader.makefile("rb") as answer:
        reader.sendall(zmtp.GREETING)
        greeting = answer.read()
    assert (len(greeting), greeting[12:32].rstrip(b"\0")) == (64, b"CURVE")


def test_the_tools_take_keys(daemon, folder, tmp_path):
    publish, forward = daemon.output["publish"], daemon.output["forward"]
    flags = "--key", folder / "alice.key_secret", "--server-key", folder / "daemon.key"
    environment = os.environ | {"INGESTD_KEY": str(flags[1]), "INGESTD_SERVER_KEY": str(flags[3])}
    messages, capture = series(2), tmp_path / "run.zmqcap"
    assert "give --key and --server-key" in refusal("watch", publish)
    with Command("record", forward, capture) as record:
        assert "admits only readers with keys" in record.finish(1)[1]
    daemon.status(lambda state: state["readers"] == {"publish": 1, "push": 1, "forward": 0})
    with (
        Command("watch", publish, "--topic", "end", "--count", 1, "--json", env=environment) as watch,
        Command("save", publish, tmp_path, "--series", 1, *flags) as save,
        Command("record", forward, capture, "--count", len(messages), *flags) as record,
    ):
        daemon.status(lambda state: state["readers"]["publish"] == 3)
        daemon.run(messages)
        assert "end" in watch.finish()[0]
        save.finish()
        record.finish()
    with CaptureReader(capture) as recorded:
        assert list(recorded) == messages
    [saved] = tmp_path.glob("*.nxs")
    assert ingestd.open(saved).ledger["processed"] == 20


def test_http_needs_the_token(daemon, folder, capsys):
    def basic(password):
        return {"Authorization": "Basic " + base64.b64encode(f"anyone:{password}".encode()).decode()}

    address = daemon.config["http"]["address"]
    wrong = [{}, {"Authorization": "Bearer"}, {"Authorization": "Basic é"}, basic(TOKEN[:-1])]
    for path in ("/", "/status", "/metrics", "/page/live", "/page/main.js"):
        for headers in wrong:
            response = get(address, path, headers=headers)
            assert (response.status, response.headers["WWW-Authenticate"]) == (401, 'Basic realm="ingestd"')
        assert [get(address, path, headers=one).status for one in (BEARER, basic(TOKEN))] == [200, 200]
    assert get(address, "/healthz").body == b"ok\n"
    assert daemon.log.count("http: refused a wrong token from 127.0.0.1") == 3

    with pytest.raises(UserError, match="needs its token; give --token-file"):
        status(address)
    status(address, token_file=folder / "token")
    assert "running" in capsys.readouterr().out


@pytest.mark.parametrize("secret", ["daemon.key_secret", "token"])
def test_control_cannot_have_a_secret_quoted(daemon, secret):
    with pytest.raises(ingestd.ControlError, match="holds a secret"):
        ingestd.Control(daemon.config["control"]).prepare(
            settings={"analyses": {"iq": {"type": "azimuthal", "poni": secret}}}
        )


@pytest.fixture
def outlet_of(folder):
    """Gives an outlet by itself, and a function that connects a reader which holds little."""
    address, curve = free_address(), OutputCurve(key=folder / "daemon.key_secret", readers=folder / "readers")
    with zmq.Context() as context, contextlib.ExitStack() as cleanup:

        def connect(kind):
            reader = cleanup.enter_context(context.socket(kind))
            small = {"rcvhwm": 2, "rcvbuf": 1 << 16, "linger": 0, "rcvtimeo": 1000 * TIMEOUT_S}
            for name, value in (options_of(folder) | small).items():
                setattr(reader, name, value)
            reader.connect(address)
            return reader

        yield lambda kind, *more: (kind(Endpoint.parse(address), "output", *more, curve), connect)


def test_push_keeps_what_a_stalled_reader_was_not_sent(outlet_of):
    push, connect = outlet_of(PushOutlet)
    messages = [message(number, 200_000) for number in range(100)]
    with serving(push):
        entries, first = [put(push, one) for one in messages], connect(zmq.PULL)
        assert first.recv_multipart() == messages[0]
        wait_until(lambda: push._readers[0].bytes_under_way() >= CURVE_HELD_BYTES, "the tunnel to fill")
        first.close()
        wait_until(lambda: push.queued_bytes == sum(one.size + 1024 for one in push.queued), "the departure")
        gone = sum(entry.is_sent for entry in entries)
        assert gone * 200_000 < CURVE_HELD_BYTES + (2 << 20)
        second = connect(zmq.PULL)
        assert [second.recv_multipart() for _ in messages[gone:]] == messages[gone:]


def test_a_drain_waits_for_what_libzmq_holds(outlet_of):
    push, connect = outlet_of(PushOutlet)
    messages = [[*message(number, size), b""] for number in range(20) for size in (0, 222, 223, 100_000)]
    with serving(push):
        reader = connect(zmq.PULL)
        for one in messages:
            put(push, one)
        wait_until(lambda: not push.queued_bytes, "the tunnel to take it all")
        began = time.monotonic()
        asyncio.run(push.drain(began + 0.1))
        assert time.monotonic() >= began + 0.1
        reading = InBackground(lambda: [reader.recv_multipart() for _ in messages]).__enter__()
        asyncio.run(push.drain(began + TIMEOUT_S))
        assert time.monotonic() < began + TIMEOUT_S
    reading.__exit__(None, None, None)
    assert reading.result == messages


def test_a_stalled_subscriber_costs_nobody_else(outlet_of, caplog):
    subscriptions = []
    publish, connect = outlet_of(PubOutlet, 1 << 20, subscriptions.append)
    with serving(publish):
        stalled, quick = connect(zmq.SUB), connect(zmq.SUB)
        assert not publish.has_subscriber(b"1")
        for prefix in (b"1", b"1", b"progress/"):
            quick.subscribe(prefix)
        stalled.subscribe(b"1")
        wait_until(lambda: len(subscriptions) == 4, "each subscription, repeated ones too")
        assert publish.has_subscriber(b"progress/iq/")
        quick.unsubscribe(b"progress/")
        wait_until(lambda: not publish.has_subscriber(b"progress/iq/"), "the cancellation")
        for number in range(100, 200):
            put(publish, message(number, 200_000))
            assert quick.recv_multipart() == message(number, 200_000)
            assert publish.queued_bytes < 1_300_000
        assert caplog.text.count("(alice) is too slow") == 1


def test_keys_are_private_and_overwrite_nothing(tmp_path):
    keys(tmp_path / "carol")
    assert (tmp_path / "carol.key_secret").stat().st_mode & 0o777 == 0o600
    public = (tmp_path / "carol.key").read_text()
    assert "secret" not in public
    (tmp_path / "carol.key_secret").unlink()
    with pytest.raises(UserError, match=r"carol\.key exists already"):
        keys(tmp_path / "carol")
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"carol.key": public}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_certificate_from_windows_or_a_mail_is_read(folder, tmp_path, encoding):
    text = re.sub('"(.*)"', r"“\1” ", (folder / "alice.key_secret").read_text())
    (tmp_path / "copy").write_text(text, encoding, newline="\r\n")
    assert read_secret_key(tmp_path / "copy") == read_secret_key(folder / "alice.key_secret")


def test_each_bad_file_of_an_allow_list_is_named(folder, tmp_path):
    assert "has no certificate, so nobody is admitted" in read_allow_list(tmp_path).problems[0]
    alice = (folder / "alice.key").read_text()
    files = {
        "a.key": (alice[:-5], "not 40 characters"),
        "b.key": (f'public-key = "{"#" * 40}"', "not 40 characters"),
        "c.key.txt": (alice, "named NAME.key"),
        "d.key": ("", "no public-key line"),
        "e.key": (alice * 2, "has 2 public keys"),
        "f.key": ((folder / "bob.key_secret").read_text(), "holds a secret key"),
    }
    for name, (text, _) in files.items():
        (tmp_path / name).write_text(text)
    names, problems = read_allow_list(tmp_path)
    assert list(names.values()) == ["f"]
    for problem, (name, (_, cause)) in zip(problems, files.items(), strict=True):
        assert name in problem
        assert cause in problem


def test_mistakes_in_the_configuration(folder):
    def load(key="daemon.key_secret", **more):
        output = {"push": "tcp://127.0.0.1:5561", "curve": {"key": key, "readers": "absent"}}
        sections = {"input": {"endpoints": "tcp://127.0.0.1:31001"}, "output": output, **more}
        (folder / "other.yaml").write_text(json.dumps(sections))
        return load_config(folder / "other.yaml", SETTINGS_BY_TYPE)

    config = load(http="0.0.0.0:8560")
    assert config.model_dump(mode="json")["http"] == "0.0.0.0:8560"
    assert memory_bound(config, 1)["output.curve, one reader an output"] == 100 << 20
    nobody, open_http = config.warnings()
    assert "nobody is admitted" in nobody
    assert "does not cover http" in open_http
    with pytest.raises(ConfigError, match=r"output.curve.key: .* only a public key; give daemon.key_secret"):
        load("daemon.key")
    with pytest.raises(ConfigError, match="belongs under 'input' or 'output'"):
        load(curve={})
    with pytest.raises(ConfigError, match="not a key itself") as refused:
        load(secret := zmq.curve_keypair()[1].decode())
    assert secret not in str(refused.value)
