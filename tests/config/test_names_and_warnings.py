"""Frame fields that clash with result arrays, and what `check` warns of."""

import numpy as np
import pytest
import yaml

import ingestd
from ingestd.analyses.array_names import result_array_names
from ingestd.analyses.registry import SETTINGS_BY_TYPE, is_plug_in
from ingestd.config.load import load_base_config
from ingestd.config.source import ConfigSource
from ingestd.errors import ConfigError
from ingestd.service.channel_warnings import channel_warnings
from ingestd.simulator.geometry import poni_text
from tests.analyses.test_own_analysis import ROOT, example_analyses
from tests.commands import Command
from tests.harness import DEVICE


def text(input=(), **sections):
    given = {"input": {"endpoints": "tcp://a:30001", **dict(input)}, "output": {"publish": "ipc://@out"}}
    return yaml.safe_dump(given | sections, sort_keys=False)


def test_the_names_are_those_of_the_arrays_that_each_analysis_publishes(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT / "examples/kernel")
    (poni := tmp_path / "geometry.poni").write_text(poni_text((40, 48)))
    regions = {"type": "regions", "regions": {"all": {"rect": {"rows": [0, 8], "columns": [0, 8]}}}}
    analyses = example_analyses(ROOT / "examples/kernel/photons.yaml") | {
        "stats": {},
        "image": {},
        "accumulate": {},
        "azimuthal": {"poni": poni, "bins": 8},
        "cake": {"type": "azimuthal", "poni": poni, "bins": 8, "sectors": 2},
        "peaks": {"poni": poni},
        "xpcs": {"poni": poni, "edges": [0, 1000], "window": 32},
        "dpc": {},
        "sums": regions,
        "centres": regions | {"center_of_mass": True, "scan": [1, 2]},
    }
    config = {"device": DEVICE, "analyses": analyses}
    settings = load_base_config(config, SETTINGS_BY_TYPE).analyses
    # Only their code knows the arrays of a plug-in or of a Python function.
    known = {one for one in SETTINGS_BY_TYPE if not is_plug_in(one)} - {"python"}
    assert {one.type for one in settings.values()} == known
    published = {
        table.name: set(table) for table in ingestd.process(np.ones((2, 40, 48), "u2"), config).results
    }
    published["stats"].add("saturated")
    for name, own in settings.items():
        assert result_array_names(own) == published.get(name, set()) - {"frame", "time"}, name


def test_a_frame_field_may_not_be_named_like_a_result_array(refusal, load):
    fields = {"frame_fields": {"i0": "a", "sum": "b"}}
    assert refusal(text(fields, analyses={"totals": {"type": "stats"}})) == (
        "ingestd.yaml:5: input.frame_fields.sum: the results of analyses.totals have an array 'sum' too; "
        "choose another name, such as sum_field"
    )
    assert load(text(fields, analyses={"image": {}, "accumulate": {}})).input.frame_fields["sum"] == "b"
    assert load(text({"frame_fields": {"saturated": "a"}})).input.frame_fields == {"saturated": "a"}
    with pytest.raises(ConfigError, match="an array 'sum' too"):
        ingestd.process(np.ones((2, 2)), {"input": {"endpoints": "ipc://@in", **fields}})


def test_a_reload_is_held_to_the_frame_fields_that_stay_in_force(tmp_path):
    (file := tmp_path / "a.yaml").write_text(text({"frame_fields": {"sum": "a"}}, analyses={"image": {}}))
    source = ConfigSource(file, SETTINGS_BY_TYPE)
    source.load()
    file.write_text(text({"frame_fields": {"total": "a"}}, analyses={"stats": {}}))
    with pytest.raises(ConfigError, match=r"analyses\.stats: .* 'sum', like a frame field .*; restart"):
        source.load()


@pytest.mark.parametrize(
    ("input", "impossible"),
    [
        ({"format": "sls", "socket": "sub"}, ["0", "30002", "threshold_1"]),
        ({"format": "sls"}, ["0", "threshold_1"]),
        ({"format": "dectris-v1"}, ["30001", "30002", "threshold_1"]),
        ({"socket": "sub"}, ["30002"]),
        ({"format": "dectris-v2", "socket": "sub"}, []),
        ({}, []),
    ],
)
def test_channels_that_no_endpoint_can_give(load, input, impossible):
    warnings = channel_warnings(load(text(input)), ["", "0", "30001", "30002", "threshold_1"])
    assert [warning.split("'")[1] for warning in warnings] == impossible


def test_check_warns_and_still_passes(tmp_path):
    np.save(tmp_path / "mask.npy", np.zeros((4, 4), bool))
    given = text(
        {"endpoints": ["tcp://a:30001", "tcp://b:30001", "ipc://absent/in"], "format": "sls"},
        output={"publish": "ipc://out", "push": "ipc://nowhere/out"},
        analyses={"stats": {"channels": ["a:30001", 2, 3]}},
    )
    (tmp_path / "a.yaml").write_text(given + "corrections:\n  mask: {b:30001: mask.npy, 30001: mask.npy}\n")
    with Command("check", tmp_path / "a.yaml") as command:
        lines = command.finish()[1].splitlines()
    expected = [
        "set socket: sub",
        f"input.endpoints: the folder {tmp_path}/absent of",
        f"output.push: the folder {tmp_path}/nowhere of",
        "the channel '3', which",
    ]
    assert all(
        line.startswith("warning: ") and part in line for line, part in zip(lines, expected, strict=True)
    )
    assert lines[-1].endswith("choose from a:30001, b:30001, 2")
