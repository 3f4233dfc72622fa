"""A configuration as people type and save it gives the clean result, or its line and a remedy."""

import codecs

import pytest

from ingestd.analyses.registry import SETTINGS_BY_TYPE
from ingestd.config.load import load_config
from ingestd.errors import ConfigError

CLEAN = """\
input:
  endpoints: [tcp://127.0.0.1:31001]
  socket: pull
  bind: false
  connections: 10
  start_wait: 0.5 s
ring:
  slot_size: 64000000
device: cpu
corrections:
  invalid_values: [max, 65534]
analyses:
  frames: {type: image, every: 1000000, channels: ["1"]}
output:
  publish: tcp://0.0.0.0:5560  # 1 Å
"""


@pytest.mark.parametrize(
    "saved",
    [
        pytest.param(codecs.BOM_UTF8 + CLEAN.encode(), id="byte-order mark"),
        pytest.param(CLEAN.replace("\n", "\r\n"), id="CRLF"),
        pytest.param(CLEAN.replace("\n", "\r"), id="CR"),
        pytest.param(CLEAN.replace("\n", "\r\n").encode("utf-16"), id="UTF-16"),
        pytest.param(CLEAN.encode("utf-16-be"), id="UTF-16 BE with no mark"),
        pytest.param(CLEAN.encode("utf-16-le"), id="UTF-16 LE with no mark"),
        pytest.param(CLEAN.encode("utf-32"), id="UTF-32"),
        pytest.param(CLEAN.encode("cp1252"), id="Windows ANSI"),
        pytest.param(CLEAN.replace(" ", "\N{NO-BREAK SPACE}"), id="pasted from a web page"),
        pytest.param(CLEAN.replace("\n", " \t\n"), id="trailing white space"),
        pytest.param(f"---\n{CLEAN}---\n", id="document markers"),
    ],
)
def test_ways_to_save(load, saved):
    assert load(saved) == load(CLEAN)


@pytest.mark.parametrize(
    ("clean", "typed"),
    [
        ("[tcp://127.0.0.1:31001]", "tcp://localhost:31001"),
        ("[tcp://127.0.0.1:31001]", "['TCP://LocalHost:31001/']"),
        ("0.0.0.0", "*"),
        ("pull", "PULL"),
        ("pull", ""),
        ("false", "No"),
        ("false", "off"),
        ("false", '"False"'),
        ("connections: 10", "connections: '10'"),
        ("connections: 10", "connections: 010"),
        ("connections: 10", "connections: 10.0"),
        ("0.5 s", "500ms"),
        ("0.5 s", ".5"),
        ("0.5 s", "5e-1 Seconds"),
        ("64000000", "64MB"),
        ("64000000", "64 mb"),
        ("64000000", "6.4e7"),
        ("64000000", "64_000_000"),
        ("64000000", "62500 KiB"),
        ("cpu", "CPU"),
        ("[max, 65534]", "[Max, '0xFFFE']"),
        ("type: image", "type: Image"),
        ("1000000", "1e6"),
        ("1000000", '"1E6"'),
        ('["1"]', "[1]"),
        ('["1"]', "1"),
        ("{type: image,", "{<<: {type: image, every: 3},"),
        ("input:", "version: '1'\ninput:"),
    ],
)
def test_ways_to_write(load, clean, typed):
    assert clean in CLEAN
    assert load(CLEAN.replace(clean, typed)) == load(CLEAN)


def test_words_that_yaml_1_1_would_convert_stay_text(load):
    config = load(CLEAN.replace("frames:", "on:").replace('["1"]', "[no, 007, 1:30, 2026-01-01]"))
    assert config.analyses["on"].channels == ["no", "007", "1:30", "2026-01-01"]


@pytest.mark.parametrize("empty", ["", "{}", "null"])
def test_empty_sections_take_their_defaults(load, empty):
    least = "input: {endpoints: 'ipc://@in'}\noutput: {push: 'ipc://@out'}\n"
    assert load(f"{least}ring: {empty}\ncorrections: {empty}\nanalyses: {empty}\n") == load(least)


@pytest.mark.parametrize(
    ("clean", "typed", "line", "words"),
    [
        ("  bind: false", "  socket: sub", 4, "'socket' is already set on line 3"),
        ("device: cpu", "input: {}", 9, "'input' is already set on line 1"),
        ("  bind", "\tbind", 4, "tab here; replace it with spaces"),
        ("bind: false", "bind:\tfalse", 4, "tab here"),
        ("socket:", "sokcet:", 3, "input.sokcet: unknown key; did you mean 'socket'?"),
        ("socket:", "Socket:", 3, "did you mean 'socket'?"),
        ("every:", "evry:", 13, "analyses.frames.evry: unknown key; did you mean 'every'?"),
        ("  slot_size", "slot_size", 8, "it belongs under 'ring'"),
        ("device", "  device", 9, "it belongs at the top level"),
        ("  bind", "   bind", 4, "check its indentation"),
        ("bind: false", "bind:false", 4, "a space after the colon"),
        ("slot_size: ", "slot_size:", 7, "a space after each colon"),
        ("31001]", "31001", 2, "closing bracket"),
        ("127.0.0.1", "[::1]", 2, "IPv6 address in a list needs quotes"),
        ("cpu", "'cpu", 9, "never closed"),
        ("cpu", "\N{LEFT DOUBLE QUOTATION MARK}cpu\N{RIGHT DOUBLE QUOTATION MARK}", 9, "typographic quotes"),
        ("cpu", "c\x07pu", 9, "control character"),
        ("cpu", "!!python/name:os.getcwd", 9, "has no meaning here"),
        ("cpu", "&loop [*loop]", 9, "alias refer to itself"),
        ("device", "---\ndevice", 10, "second YAML document"),
        ("pull", "pul", 3, "did you mean 'pull'?"),
        ("false", "maybe", 4, "expected true or false"),
        ("connections: 10", "connections: true", 5, "expected a whole number"),
        ("connections: 10", "connections: 0", 5, "greater than or equal to 1"),
        ("0.5 s", "0,5 s", 6, "without commas"),
        ("0.5 s", "1:30", 6, "expected a duration"),
        ("0.5 s", "-1", 6, "cannot be negative"),
        ("64000000", "64", 8, "at least 64 KiB, not 64 B"),
        ("64000000", "2 GiB", 8, "at most 1 GiB"),
        ("64000000", "64 Mbit", 8, "unknown unit"),
        ("type: image", "type: imgae", 13, "did you mean 'image'?"),
        ("type: image, ", "", 13, "analyses.frames.type: is missing; choose from"),
        ("  endpoints: [tcp://127.0.0.1:31001]\n", "", 1, "input.endpoints: is missing"),
        ("input:", "version: 2\nfuture: {}\ninput:", 1, "reads version 1 of the configuration, not 2"),
    ],
)
def test_mistakes(refusal, clean, typed, line, words):
    assert clean in CLEAN
    message = refusal(CLEAN.replace(clean, typed))
    assert message.startswith(f"ingestd.yaml:{line}: ")
    assert words in message
    assert "\n" not in message


def test_mistakes_in_several_sections_are_reported_together(refusal):
    message = refusal(CLEAN.replace("pull", "x").replace("64000000", "x").replace("1000000", "x"))
    assert [line.split(":")[1] for line in message.splitlines()] == ["3", "8", "13"]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "holds no settings"),
        ("- a list\n", "holds no settings"),
        (b"\x89HDF\r\n\x1a\n\0\0\0", "not a text file"),
        ("a: " + "[" * 3000, "nested"),
    ],
    ids=["empty", "list", "binary", "deep"],
)
def test_files_that_are_no_configuration(refusal, content, words):
    assert words in refusal(content)


def test_missing_configuration(tmp_path):
    with pytest.raises(ConfigError, match=r"absent\.yaml: No such file"):
        load_config(tmp_path / "absent.yaml", SETTINGS_BY_TYPE)
