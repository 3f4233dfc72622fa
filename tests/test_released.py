"""What a release made public keeps working.

Each folder in released/ was written by that release, and is never edited. `surface.txt` lists its public
names, one a line after their kind. `stream.zmqcap` is its recording of FRAMES, sent as one series, and
`series_000001.nxs.gz` what its `save` made of their results.
"""

import gzip
import io
import pkgutil
import re
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np
import pytest
import typer
import zmq

from ingestd.analyses.registry import SETTINGS_BY_TYPE
from ingestd.cli.main import app
from ingestd.config.load import json_schema
from tests.commands import Command
from tests.harness import Daemon, free_address
from tests.service.web import free_http_address, get, get_status

RELEASES = sorted(file.parent for file in Path(__file__).parent.glob("released/*/surface.txt"))
KINDS = {"name", "flag", "key", "header", "array", "status", "metric"}
FRAMES = (np.arange(4 * 48 * 64).reshape(4, 48, 64) % 7 + np.arange(4)[:, None, None]).astype(np.uint16)
# The fields and attributes of a saved file whose values differ from run to run, or with the software.
OF_THE_RUN = (
    *("creator_version", "file_time", "start_time", "end_time", "entry_identifier"),
    *("config", "configuration/hash", "configuration/data"),
)
# The topics in surface.txt are named after these.
ANALYSES = {
    "s": {"type": "stats"},
    "i": {"type": "image"},
    "a": {"type": "accumulate"},
    "p": {"type": "peaks", "center": [24, 32]},
    "r": {
        "type": "regions",
        "regions": {"top": {"rect": {"rows": [0, 8], "columns": [0, 64]}}},
        "center_of_mass": True,
        "scan": [2, 2],
    },
}


@pytest.fixture(scope="module", params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def replayed(release, tmp_path_factory):
    """What a daemon publishes and serves when the release's capture is replayed into it."""
    endpoint, address = free_address(), free_http_address()
    sections = {"input": {"endpoints": [endpoint]}, "output": {"forward": [free_address()]}, "http": address}
    with (
        Daemon(tmp_path_factory.mktemp("released"), analyses=ANALYSES, **sections) as daemon,
        Command("replay", release / "stream.zmqcap", endpoint) as replay,
    ):
        daemon.connect(zmq.PULL, daemon.output["forward"][0])
        outcome = daemon.next_outcome()
        replay.finish()
        metrics = get(address, "/metrics").body.decode()
        return SimpleNamespace(outcome=outcome, status=get_status(address), metrics=metrics)


def promised(release, kind):
    lines = [line.partition(" ") for line in (release / "surface.txt").read_text().splitlines()]
    assert {first for first, _, _ in lines} == KINDS
    return {rest for first, _, rest in lines if first == kind}


def messages(outcome):
    """The topic and the header of each message."""
    yield from [("start", outcome.start), ("end", outcome.ledger)]
    for kind, by_name in (("result", outcome.results), ("summary", outcome.summaries)):
        for name, published in by_name.items():
            yield from ((f"{kind}/{name}/", header) for header, _ in published)


def keys_in(node, definitions, prefix=""):
    """The dotted paths that a JSON Schema describes, with * for a name that the user chooses."""
    if "$ref" in node:
        node = definitions[node["$ref"].rpartition("/")[2]]
    for name, child in node.get("properties", {}).items():
        yield prefix + name
        yield from keys_in(child, definitions, f"{prefix}{name}.")
    if isinstance(child := node.get("additionalProperties"), dict):
        yield from keys_in(child, definitions, f"{prefix}*.")
    for variant in (*node.get("anyOf", []), *node.get("allOf", [])):
        yield from keys_in(variant.get("then", variant), definitions, prefix)


def test_the_first_release_is_among_those_tested():
    assert "2eb846e" in [folder.name for folder in RELEASES]


def test_python_names(release):
    for name in promised(release, "name"):
        assert pkgutil.resolve_name(f"ingestd.{name}") is not None


def test_flags(release):
    flags = {
        f"{name} {flag}"
        for name, command in typer.main.get_command(app).commands.items()
        for parameter in command.get_params(typer.Context(command))
        for flag in (*parameter.opts, *parameter.secondary_opts)
    }
    assert promised(release, "flag") - flags == set()


def test_configuration_keys(release):
    schema = json_schema(SETTINGS_BY_TYPE)
    assert promised(release, "key") - set(keys_in(schema, schema["$defs"])) == set()


def test_header_keys(release, replayed):
    keys = {f"{topic} {key}" for topic, header in messages(replayed.outcome) for key in header}
    assert promised(release, "header") - keys == set()


def test_arrays_with_their_type_and_rank(release, replayed):
    arrays = {
        f"{topic} {entry['name']} {entry['dtype']} {len(entry['shape'])}d"
        for topic, header in messages(replayed.outcome)
        for entry in header.get("arrays", [])
    }
    assert promised(release, "array") - arrays == set()


def test_status_keys(release, replayed):
    keys = {*replayed.status, *(f"counters.{name}" for name in replayed.status["counters"])}
    assert promised(release, "status") - keys == set()


def test_metrics_with_their_type(release, replayed):
    served = set(re.findall(r"^# TYPE (.*)", replayed.metrics, re.MULTILINE))
    assert promised(release, "metric") - served == set()


def test_the_capture_replays_with_the_right_values(replayed):
    outcome, frames = replayed.outcome, FRAMES.astype(np.int64)
    assert outcome.counts("processed", "complete", "reason") == (4, True, "end")
    np.testing.assert_array_equal(outcome.result("i")["image"], FRAMES, strict=True)
    np.testing.assert_array_equal(outcome.result("s")["sum"], frames.sum(axis=(1, 2)))
    np.testing.assert_array_equal(outcome.result("s")["max"], frames.max(axis=(1, 2)))
    np.testing.assert_array_equal(outcome.result("r")["sum"][:, 0], frames[:, :8].sum(axis=(1, 2)))
    np.testing.assert_array_equal(outcome.result("p")["count"], [0, 0, 0, 0])
    np.testing.assert_array_equal(outcome.summary("a")["sum"], frames.sum(axis=0))


def test_a_saved_file_has_all_that_the_releases_had(release, start_daemon, tmp_path):
    endpoint = free_address()
    daemon = start_daemon(analyses=ANALYSES, input={"endpoints": [endpoint]}, read_results=False)
    with (
        Command("save", daemon.output["push"], tmp_path, "--socket=pull", "--series=1") as save,
        Command("replay", release / "stream.zmqcap", endpoint),
    ):
        save.finish()
    content = io.BytesIO(gzip.decompress((release / "series_000001.nxs.gz").read_bytes()))
    with h5py.File(content) as old, h5py.File(tmp_path / "series_000001.nxs") as new:
        paths = ["/"]
        old.visit_links(lambda path: paths.append(f"/{path}"))
        for path in paths:
            for key, value in old[path].attrs.items():
                # HyperSpy cannot load a file in which a ledger is an NXcollection.
                is_ledgers_class = key == "NX_class" and "missing" in old[path]
                assert key in new[path].attrs, path
                if key not in OF_THE_RUN and not is_ledgers_class:
                    np.testing.assert_array_equal(new[path].attrs[key], value, err_msg=f"{path}@{key}")
            if isinstance(old[path], h5py.Dataset):
                assert (new[path].shape, new[path].dtype) == (old[path].shape, old[path].dtype), path
                if not path.endswith(OF_THE_RUN):
                    np.testing.assert_array_equal(new[path][()], old[path][()], err_msg=path)
