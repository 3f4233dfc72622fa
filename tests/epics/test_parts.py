"""What needs no network: the section's messages, and rows as normative types."""

import sys

import numpy as np
import pytest
import yaml

from ingestd.analyses.registry import SETTINGS_BY_TYPE
from ingestd.cli.check import check
from ingestd.config.load import load_config
from ingestd.errors import ConfigError
from ingestd.pipeline.outcomes import Label, Rows
from ingestd.results.encoding import Array
from tests.epics.support import HAS_P4P

needs_p4p = pytest.mark.skipif(not HAS_P4P, reason="the `epics` extra is missing")


def config_file(folder, **sections):
    least = {"input": {"endpoints": "tcp://127.0.0.1:31001"}, "output": {"publish": "tcp://127.0.0.1:5560"}}
    (file := folder / "ingestd.yaml").write_text(yaml.safe_dump(least | sections))
    return file


def test_check_names_the_missing_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "p4p", None)
    with pytest.raises(ConfigError, match=r"`epics` needs p4p: run pip install '.\[epics\]'"):
        check(config_file(tmp_path, epics={"prefix": "A:"}))


@pytest.mark.parametrize("prefix", ["", "BL ING:", "$(P)"])
def test_a_prefix_that_no_pv_can_have(tmp_path, prefix):
    with pytest.raises(ConfigError, match=r"epics\.prefix"):
        load_config(config_file(tmp_path, epics={"prefix": prefix}), SETTINGS_BY_TYPE)


def test_a_warning_that_the_token_does_not_cover_puts(tmp_path):
    (tmp_path / "token").write_text("secret")
    control = {"address": 8561, "token_file": "token"}
    file = config_file(tmp_path, control=control, epics={"prefix": "XF:1{Det}", "writable": True})
    assert "does not cover epics.writable" in load_config(file, SETTINGS_BY_TYPE).warnings()[0]


def entries(value):
    """p4p gives None for an empty array."""
    return [] if value["value"] is None else np.ravel(value["value"]).tolist()


def served(array, *others):
    from ingestd.service.epics.latest import Table
    from ingestd.service.epics.reading import normative
    from ingestd.service.epics.results import last_row

    rows = Rows(Label("mine", "python", {}), [Array("frame", np.array([2**40, 2**40 + 1]))], [array, *others])
    return normative(last_row(Table(rows, "uid", 2**64 - 1, 1e9), "0", array))[1]


@needs_p4p
@pytest.mark.parametrize(
    "dtype", ["?", "i1", "u1", ">i2", "u2", "i4", "u4", "i8", "u8", "q", "f2", ">f4", "f8"]
)
@pytest.mark.parametrize("row_shape", [(), (3,), (2, 3), (2, 3, 4)])
def test_a_row_of_any_type_keeps_its_values(dtype, row_shape):
    rows = np.arange(2 * np.prod(row_shape, dtype=int)).reshape(2, *row_shape).astype(dtype)
    if rows.dtype.kind in "iu":
        rows.flat[-1] = np.iinfo(dtype).max
    value = served(Array("a", rows))
    assert entries(value) == rows[1].ravel().tolist()
    if len(row_shape) > 1:
        assert [one.size for one in value["dimension"]] == list(row_shape[::-1])
    else:
        assert (value["series"], value["frame"]) == (-1, 2**40 + 1)


@needs_p4p
@pytest.mark.parametrize(("counts", "expected"), [([1, 2], [6, 7]), ([3, 0], [])])
def test_a_list_of_peaks_is_the_last_frame_s(counts, expected):
    peaks = Array("row", np.array([5.0, 6, 7]), ragged=True)
    value = served(peaks, Array("count", np.array(counts)))
    assert value.changed("value")
    assert entries(value) == expected


@needs_p4p
@pytest.mark.parametrize(
    ("rows", "cause"),
    [(np.zeros((2, 4), complex), "no type for complex128"), (np.zeros((2, 4097, 4096), "u1"), "over 16 MiB")],
)
def test_a_row_that_cannot_be_served_is_empty_and_invalid(rows, cause):
    value = served(Array("a", rows))
    assert (entries(value), value["alarm.severity"]) == ([], 3)
    assert cause in value["alarm.message"]


@needs_p4p
def test_a_file_name_that_is_not_utf_8_is_escaped_as_in_warnings():
    from ingestd.service.epics.reading import Reading, normative

    name = b"caf\xe9.h5".decode(errors="surrogateescape")
    assert normative(Reading([name]))[1]["value"] == [r"caf\udce9.h5"]
