"""Defaults, file names, and the rules between keys."""

import json
import re
from pathlib import Path

import pytest
import zmq

from ingestd.analyses.registry import SETTINGS_BY_TYPE, analysis_class
from ingestd.config.fields import file_for, for_channel
from ingestd.config.load import json_schema

SENDER, READER = "tcp://10.0.0.1:31001", "tcp://127.0.0.1:5560"
DOCUMENTATION = Path(__file__).parents[2] / "docs/reference/values.md"


def text(input=None, output=None, **others) -> str:
    sections = {
        "input": {"endpoints": SENDER} | (input or {}),
        "output": {"publish": READER} | (output or {}),
    }
    return json.dumps(sections | others, indent=1)


def curve_keys() -> dict[str, str]:
    public, secret = (key.decode() for key in zmq.curve_keypair())
    return {"server_key": public, "public_key": public, "secret_key": secret}


def test_defaults(load):
    config = load(text())
    assert config.input.model_dump(exclude={"endpoints"}) == {
        "socket": "pull",
        "bind": False,
        "connections": 1,
        "format": "auto",
        "transport": "direct",
        "when_full": "block",
        "max_message_size": 2**30,
        "start_wait": 2,
        "end_wait": 1,
        "idle_timeout": 5,
        "heartbeat_timeout": 10,
        "every": 1,
        "frame_fields": {},
        "streams": {},
        "copy_threads": "auto",
        "cpus": None,
        "curve": None,
    }
    assert (config.slot_count, config.ring.slot_size, config.ring.memory) == (8, 64 * 2**20, "auto")
    assert (config.device, config.shutdown_timeout, config.device_timeout) == ("auto", 4, 30)
    assert config.analyses == {"stats": analysis_class("stats").Settings(type="stats")}
    assert config.warnings() == []


def test_the_ring_grows_with_the_connections(load):
    config = load(text({"endpoints": [SENDER, "tcp://10.0.0.2:31001"], "connections": 3}))
    assert (config.connection_count, config.slot_count) == (6, 24)


@pytest.mark.parametrize(("connections", "slots"), [(1, 8), (2, 16), (4, 32), (6, 32), (10, 40)])
def test_the_ring_is_larger_with_files(load, connections, slots):
    given = text({"endpoints": [SENDER], "connections": connections}, output={"files": {"folder": "kept"}})
    assert load(given).slot_count == slots


def test_an_analysis_named_after_its_type_needs_no_type(load):
    assert load(text(analyses={"image": None})).analyses["image"].type == "image"


def test_a_dump_includes_each_analysis_s_own_settings(load):
    config = load(text(analyses={"frames": {"type": "image", "every": 7}}))
    assert json.loads(config.model_dump_json())["analyses"]["frames"]["every"] == 7


def test_files_are_found_from_the_configuration_s_folder_and_from_home(load, tmp_path, monkeypatch):
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name in ("mask.h5", "home/dark.edf"):
        (tmp_path / name).touch()
    config = load(text(corrections={"mask": "mask.h5::/entry/mask", "dark": {"1": "~/dark.edf"}}))
    assert file_for(config.corrections.mask, "any") == tmp_path / "mask.h5::/entry/mask"
    assert file_for(config.corrections.dark, "1") == tmp_path / "home/dark.edf"
    assert file_for(config.corrections.dark, "2") is None
    assert file_for(config.corrections.flat, "1") is None


def test_a_missing_file_is_reported_once_with_a_similar_one(refusal, tmp_path):
    (tmp_path / "Mask.npy").touch()
    message = refusal(text(corrections={"mask": {"a": "mask.npy"}}))
    assert message == "ingestd.yaml:10: corrections.mask.a: mask.npy does not exist; did you mean 'Mask.npy'?"


def test_jungfrau_forms(load, tmp_path):
    names = ["g0.bin", "g1.bin", "g2.bin"]
    for name in names:
        (tmp_path / name).touch()
    given = {
        "pedestal": {"0": names, "1": names[0]},
        "gain": [41, "-1.44", -0.115],
        "photon_energy": "12400 eV",
    }
    jungfrau = load(text(corrections={"jungfrau": given})).corrections.jungfrau
    assert for_channel(jungfrau.pedestal, "0") == [tmp_path / name for name in names]
    assert for_channel(jungfrau.pedestal, "1") == tmp_path / names[0]
    assert for_channel(jungfrau.gain, "1") == [41, -1.44, -0.115]
    assert jungfrau.photon_energy == 12.4


def test_pixel_values_stay_exact(load):
    given = {"valid_range": ["-1", "None"], "invalid_values": [2**32 - 1, -0.5, "MIN"]}
    corrections = load(text(corrections=given)).corrections
    assert corrections.valid_range == (-1, None)
    assert [repr(value) for value in corrections.invalid_values] == ["4294967295", "-0.5", "'min'"]
    assert load(text(corrections={"invalid_values": "Auto"})).corrections.invalid_values == "auto"
    assert load(text(corrections={"invalid_values": []})).corrections.invalid_values == []


def test_the_secret_key_is_kept_out_of_logs(load):
    keys = curve_keys()
    config = load(text({"transport": "libzmq", "curve": keys}))
    assert config.input.curve.secret_key == keys["secret_key"]
    assert keys["secret_key"] not in repr(config)


@pytest.mark.parametrize(
    ("content", "key", "words"),
    [
        (text(output={"publish": None}), "output", "at least one of publish, push and forward"),
        (text({"endpoints": []}), "input.endpoints", "at least one address"),
        (text({"connections": 2, "socket": "sub"}), "input.connections", "would get every frame"),
        (text({"connections": 2, "bind": True}), "input.connections", "senders make the connections"),
        (text({"endpoints": "tcp://*:1"}), "input.endpoints", "cannot connect to *"),
        (text({"endpoints": [SENDER, SENDER]}), "input.endpoints[1]", "set input.connections"),
        (text({"endpoints": READER}), "output.publish", "already in input.endpoints"),
        (text(output={"push": "tcp://localhost:5560"}), "output.push", "already in output.publish"),
        (text(output={"push": "tcp://*:5560"}), "output.push", "already in output.publish"),
        (text({"connections": 3}, ring={"slots": 5}), "ring.slots", "set 6 or more"),
        (text(output={"forward": ["ipc://@a", "ipc://@b"]}), "output.forward", "one for each connection"),
        (text({"frame_fields": {"time": "a"}}), "input.frame_fields.time", "choose another name"),
        (text({"frame_fields": {"i0": "a..b"}}), "input.frame_fields.i0", "not a path"),
        (text({"curve": dict.fromkeys(curve_keys(), "0" * 40)}), "input.curve", "add transport: libzmq"),
        (text({"curve": dict.fromkeys(curve_keys(), "0")}), "input.curve.server_key", "40 Z85 characters"),
        (text(analyses={"a/b": {"type": "stats"}}), "analyses.a/b", "topics and HDF5"),
        (text(analyses=["stats"]), "analyses", "a name for each"),
        (text(analyses={"stats": {"channels": []}}), "analyses.stats.channels", "is empty"),
        (text(corrections={"valid_range": [9, 1]}), "corrections.valid_range", "write [1, 9]"),
        (text(corrections={"mask": "."}), "corrections.mask", "is a folder"),
        (
            text(corrections={"jungfrau": {"pedestal": "ingestd.yaml", "gain": [1, 2]}}),
            "corrections.jungfrau.gain",
            "three numbers",
        ),
    ],
    ids=lambda value: "" if "\n" in value else value,
)
def test_refused_combinations(refusal, content, key, words):
    assert re.match(rf"ingestd\.yaml:\d+: {re.escape(key)}: .*{re.escape(words)}", refusal(content))


def test_forwarding_may_use_a_remote_sender_s_port(load):
    assert load(text(output={"publish": None, "forward": "tcp://*:31001"})).output.forward[0].port == 31001


def test_connections_that_share_a_forward_address_get_a_warning(load):
    (warning,) = load(text({"connections": 2}, {"forward": "ipc://@a"})).warnings()
    assert "2 input connections share one" in warning
    assert load(text({"connections": 2}, {"forward": ["ipc://@a", "ipc://@b"]})).warnings() == []


def test_json_schema_describes_every_analysis_and_has_no_loose_reference():
    described = json_schema(SETTINGS_BY_TYPE)
    analyses = described["properties"]["analyses"]["additionalProperties"]
    assert analyses["properties"]["type"]["enum"] == list(SETTINGS_BY_TYPE)
    assert set(re.findall(r'"#/\$defs/([^"]+)"', json.dumps(described))) <= set(described["$defs"])


def test_the_documentation_s_first_example_loads(load):
    example = re.search(r"```yaml\n(.*?)```", DOCUMENTATION.read_text(), re.DOTALL)[1]
    assert str(load(example).output.publish) == READER
