"""`type: python` on stored frames, and under `check`. tests/live/test_python.py has the daemon."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import ingestd
from ingestd.analyses.python import runner
from ingestd.analyses.python.child import MistakeError, _checked
from ingestd.cli.check import check
from ingestd.errors import ConfigError
from tests.harness import DEVICE

EXAMPLE = Path(__file__).parents[2] / "examples" / "python"
FRAMES = np.random.default_rng(0).poisson(30, (40, 64, 96)).astype(np.uint16)


def process(folder, text, fields=None, **keys):
    (folder / "mine.py").write_text(text)
    mine = {"type": "python", "function": f"{folder}/mine.py:analyse"} | keys
    config = {"device": DEVICE, "analyses": {"mine": mine, "stats": {}}, "ring": {"batch_size": "64 KiB"}}
    return ingestd.process(FRAMES, config, fields=fields)


def test_a_slow_function_gets_every_frame_with_its_fields(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "QUEUE_BYTES", 1)
    text = """
import os, time
def analyse(batch):
    time.sleep(0.06 * len(batch.frame))
    return {"n": batch.pixels.sum(axis=(1, 2)) / batch.fields["i0"], "pid": [os.getpid()] * len(batch.frame)}
"""
    data = process(tmp_path, text, {"i0": np.arange(1, 41)}, every=2, timeout=1)
    assert (data.ledger["complete"], data.warnings) == (True, [])
    result = data.result("mine")
    assert list(result) == ["frame", "time", "i0", "n", "pid"]
    np.testing.assert_array_equal(result["n"], (FRAMES.sum(axis=(1, 2)) / np.arange(1, 41))[::2])
    assert result["pid"][0] != os.getpid() and not Path(f"/proc/{result['pid'][0]}").exists()


def test_a_hang_ends_and_says_where(tmp_path):
    data = process(tmp_path, "import time\ndef analyse(batch): time.sleep(999)", timeout=1)
    assert data.ledger["failed_analyses"] == ["mine"] and len(data.result("stats")["sum"]) == 40
    assert "did not return within 1 s (at mine.py:2 in analyse)" in data.warnings[0]


def test_any_text_in_an_exception_reaches_the_warnings(tmp_path):
    data = process(tmp_path, r"def analyse(batch): raise OSError('caf\udce9\0\n  lacks')")
    assert r"OSError: caf\udce9\x00 lacks (at" in data.warnings[0] and len(data.result("stats")["sum"]) == 40


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (None, "return a dict"),
        ({}, "return a dict"),
        ({"a": 1.0}, r"shape \(\) for 2 frames"),
        ({"a": [1, 2, 3]}, r"shape \(3,\) for 2 frames"),
        ({"a": [[1], [1, 2]]}, "differ in length"),
        ({"a": ["x", "y"]}, "return numbers"),
        ({"a": [None, 1]}, "return numbers"),
        ({"a/b": [1, 2]}, "cannot name an array"),
        ({"frame": [1, 2]}, "already have the field"),
        ({"a": np.ma.masked_equal([1, 2], 1)}, "lose its mask"),
    ],
)
def test_what_no_result_could_carry(returned, message):
    with pytest.raises(MistakeError, match=message):
        _checked(returned, 2, {"frame"})


def test_check_runs_the_example_and_names_each_mistake(tmp_path, capsys):
    folder = shutil.copytree(EXAMPLE, tmp_path / "example")
    config, code = folder / "brightest.yaml", folder / "brightest.py"
    assert code.read_text() in (EXAMPLE.parents[1] / "docs/how-to/own-analysis.md").read_text()
    check(config)
    assert "4,544 MiB  analyses.brightest: its process and its queue" in capsys.readouterr().out

    written = config.read_text()
    for text, message in {
        written + "  files: {folder: ., frames: brightest.median}": "frames cannot wait for it",
        written.replace(".py:analyse", ".py"): 'as in "mine.py:analyse"',
        written.replace("brightest.py:", "brigtest.py:"): "did you mean 'brightest.py'",
        written.replace(":analyse", ":analyze"): "has no function 'analyze'",
    }.items():
        config.write_text(text)
        with pytest.raises(ConfigError, match=message):
            check(config)

    config.write_text(written.replace("bin: 4", "bin: 4\n    frame_shape: [8, 12]"))
    code.write_bytes(
        "def analyse(b):\r\n    raise ValueError(b.pixels.shape, b.pixels.dtype)".encode("utf-16")
    )
    with pytest.raises(ConfigError, match=r"\(2, 2, 3\), dtype\('float32'\)\) \(at brightest.py:2 in"):
        check(config)
