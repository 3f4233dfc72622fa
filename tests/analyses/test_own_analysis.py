"""`type: kernel` and plug-ins, with the examples that the tutorial shows."""

import os
import re
import shutil
import socket
import tomllib
from pathlib import Path

import numpy as np
import pytest
import yaml

from ingestd import plugin
from ingestd.errors import ConfigError, UserError
from tests.commands import Command
from tests.harness import DEVICE, random_frames, valid_pixels
from tests.processing import Analyser

ROOT = Path(__file__).parents[2]
KERNEL_EXAMPLE, PLUGIN_EXAMPLE = ROOT / "examples/kernel", ROOT / "examples/plugin"

EVERY_KIND = """\
/* kernel void commented_out(BATCH) {} */
kernel void other(BATCH) {}

__kernel __attribute__((reqd_work_group_size(4, 1, 1))) void weigh(
    BATCH, long offset,  // µ, in a comment (with a comma)
    __global const float *restrict gains, global float *sums, constant unsigned char *table,
    global uchar *marks, global long *shifted)
{
    const Batch batch = OPEN_BATCH;
    const uint column = get_global_id(0), frame = get_global_id(1);
    for (uint index = column; index < batch.pixels; index += batch.columns)
        sums[frame * batch.columns + column] += gains[index] * read_pixel(&batch, frame, index).value;
    if (column < 3)
        marks[frame * 3 + column] += table[column];
    if (column == 0)
        shifted[frame] = offset + read_pixel(&batch, frame, 0).raw;
}
"""
EVERY_KIND_SETTINGS = {
    "type": "kernel",
    "file": "own.cl",
    "kernel": "weigh",
    "work_items": "columns",
    "group_size": 4,
    "outputs": {"shifted": None, "marks": {"shape": 3, "dtype": "uint8"}, "sums": {"shape": ["columns"]}},
    "parameters": {"table": [7, 8, 255], "gains": {"image": "gains.npy"}, "offset": 2**60 + 1},
}


def example_analyses(file):
    return yaml.safe_load(file.read_text())["analyses"]


def own_analyser(folder, source=EVERY_KIND, **changes):
    (folder / "own.cl").write_text(source)
    np.save(folder / "gains.npy", np.arange(60).reshape(5, 12))
    return Analyser(folder, analyses={"own": EVERY_KIND_SETTINGS | changes})


def configuration(folder, analyses, **sections):
    sockets = {"input": {"endpoints": "ipc://in"}, "output": {"publish": "ipc://out"}}
    file = folder / "own.yaml"
    file.write_text(yaml.safe_dump(sockets | {"device": DEVICE, "analyses": analyses} | sections))
    return file


def assert_photons(result, frames):
    lit = valid_pixels(frames) & (frames >= 3)
    bins = [np.minimum((frame[on].astype(int) - 3) // 2, 7) for frame, on in zip(frames, lit, strict=True)]
    np.testing.assert_array_equal(result["lit"], lit.sum(axis=(1, 2)))
    np.testing.assert_array_equal(result["histogram"], [np.bincount(one, minlength=8) for one in bins])
    assert result["lit"].dtype == np.uint32


@pytest.fixture
def photons(tmp_path):
    return copy_photons(tmp_path)


def copy_photons(folder):
    shutil.copy(KERNEL_EXAMPLE / "photons.cl", folder)
    return example_analyses(KERNEL_EXAMPLE / "photons.yaml")


@pytest.fixture
def plugin_path(tmp_path):
    return install_plugin(tmp_path)


def install_plugin(folder):
    """A folder that holds what pip would install from the example's pyproject.toml."""
    project = tomllib.loads((PLUGIN_EXAMPLE / "pyproject.toml").read_text())["project"]
    package, site = project["name"].replace("-", "_"), folder / "site"
    shutil.copytree(PLUGIN_EXAMPLE / package, site / package)
    info = site / f"{package}-{project['version']}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(
        f"Metadata-Version: 2.1\nName: {project['name']}\nVersion: {project['version']}\n"
    )
    with (info / "entry_points.txt").open("w") as file:
        for group, entries in project["entry-points"].items():
            print(f"[{group}]", *(f"{name} = {at}" for name, at in entries.items()), sep="\n", file=file)
    return site


def finding(site):
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))}


@pytest.mark.kernels
def test_the_example_kernel_starts_from_zero_in_every_batch(tmp_path, photons):
    frames = random_frames((17, 31), "uint16", 9)
    result = Analyser(tmp_path, analyses=photons).process(frames, batch=2, lost=[4]).result("photons")
    assert_photons(result, np.delete(frames, 4, axis=0))


def test_parameters_are_matched_by_name(tmp_path):
    frames = np.random.default_rng(0).integers(0, 100, (7, 5, 12), np.uint16)
    result = own_analyser(tmp_path).process(frames, batch=3).result("own")
    np.testing.assert_array_equal(result["sums"], (frames * np.arange(60).reshape(5, 12)).sum(axis=1))
    assert result["marks"].tolist() == [[7, 8, 255]] * 7
    assert result["shifted"].tolist() == [2**60 + 1 + first for first in frames[:, 0, 0].tolist()]


def changed(section, **entries):
    merged = EVERY_KIND_SETTINGS[section] | entries
    return {section: {name: value for name, value in merged.items() if value is not ...}}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"kernel": None}, "has the kernels other, weigh; choose one"),
        ({"kernel": "weight"}, "has no kernel 'weight'; did you mean 'weigh'"),
        ({"outputs": {}}, "outputs: is empty"),
        ({"work_items": "frames"}, "work_items: expected rows, columns, pixels or a number"),
        (changed("outputs", sum={}), r"outputs.sum is not a parameter of weigh at .*own.cl:4; .* 'sums'"),
        (changed("outputs", marks=...), "own.cl:7: weigh takes `marks`; add it under `outputs`"),
        (changed("outputs", frame={}), "outputs.frame: every result has an array of this name"),
        (changed("outputs", offset={}), "parameters.offset: is the name of an output too"),
        (changed("outputs", sums={"dtype": "int32"}), "own.cl:6: `sums` is float, .*dtype is int32"),
        (changed("outputs", sums={"shape": [0]}), r"sums.shape\[0\]: expected rows"),
        (changed("parameters", offset=...), "own.cl:5: weigh takes `offset`; add it under `parameters`"),
        (changed("parameters", offset=1.5), "`offset` is long, which cannot hold 1.5"),
        (changed("parameters", offset=2**70), "`offset` is long, which cannot hold"),
        (changed("parameters", offset="many"), "parameters.offset: expected a number, .* not 'many'"),
        (changed("parameters", offset=None), "parameters.offset: expected a number"),
        (changed("parameters", offset=[1]), r"is an array, so declare it `global const long \*offset`"),
        (changed("parameters", table=[1, 256]), "`table` is uchar, which cannot hold 256"),
        (changed("parameters", table=3), "`table` is a pointer, but parameters.table is one number"),
        (changed("outputs", table={}) | changed("parameters", table=...), "`table` is an output, so declare"),
        ({"frame_shape": [12, 5]}, "frame_shape is 12 x 5, parameters.gains is 5 x 12"),
    ],
)
def test_settings_that_do_not_match_the_kernel(tmp_path, changes, message):
    with pytest.raises(ConfigError, match=message):
        own_analyser(tmp_path, **changes)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("kernel", "", "has no kernel; write one as"),
        ("BATCH, long", "long", "own.cl:4: the first parameter of weigh must be BATCH"),
        ("long offset", "double offset", "own.cl:5: cannot pass `double offset`"),
        ("global uchar", "local uchar", r"own.cl:7: cannot pass `local uchar \*marks`"),
        ("global uchar", "uchar", r"own.cl:7: cannot pass `uchar \*marks`"),
    ],
)
def test_signatures_that_cannot_be_filled(tmp_path, old, new, message):
    with pytest.raises(ConfigError, match=message):
        own_analyser(tmp_path, EVERY_KIND.replace(old, new))


@pytest.mark.parametrize(
    ("changes", "shape", "message"),
    [
        ({}, (12, 5), "parameters.gains .* is 5 x 12 but the frames are 12 x 5"),
        ({"frame_shape": [5, 12]}, (6, 12), "frame_shape is 5 x 12 but the frames are 6 x 12"),
        ({"work_items": "rows"}, (5, 12), "group_size 4 does not divide the 5 work-items"),
        ({"group_size": 2**20}, (5, 12), "group_size is 1048576, and the device allows"),
        (changed("outputs", sums={"shape": [2**30, "rows"]}), (5, 12), "outputs.sums, .* takes over 1 GiB"),
        (changed("parameters", gains={"image": {"9": "gains.npy"}}), (5, 12), "no image for this channel"),
    ],
)
def test_frames_that_do_not_suit_the_kernel(tmp_path, changes, shape, message):
    with pytest.raises(UserError, match=message):
        own_analyser(tmp_path, **changes).process(np.zeros((1, *shape), np.uint16))


def test_check_compiles_and_leaves_the_addresses_alone(tmp_path, photons):
    with socket.create_server(("127.0.0.1", 0)) as detector, socket.create_server(("127.0.0.1", 0)) as taken:
        source, sink = (f"tcp://127.0.0.1:{server.getsockname()[1]}" for server in (detector, taken))
        file = configuration(tmp_path, photons, input={"endpoints": source}, output={"publish": sink})
        with Command("check", file) as check:
            assert "The kernels compile on" in check.finish()[0]
        detector.setblocking(False)
        with pytest.raises(BlockingIOError):
            detector.accept()


def test_check_needs_a_device_only_for_code_of_your_own(tmp_path, photons):
    with Command("check", configuration(tmp_path, {"accumulate": None}, device="no such device")) as check:
        assert "is valid" in check.finish()[0]
    with Command("check", configuration(tmp_path, photons, device="no such device")) as check:
        assert "no working OpenCL device" in check.finish(1)[1]


@pytest.mark.kernels
def test_the_example_plugin(tmp_path, plugin_path, monkeypatch):
    monkeypatch.syspath_prepend(plugin_path)
    analyser = Analyser(
        tmp_path, analyses={onto: {"type": "projection", "onto": onto} for onto in ("rows", "columns")}
    )
    frames = random_frames((9, 13), "uint16", 4)
    data = analyser.process(frames, batch=2, lost=[1])
    values = np.delete(np.where(valid_pixels(frames), frames, 0), 1, axis=0)
    for onto, axis in (("rows", 2), ("columns", 1)):
        np.testing.assert_array_equal(data.result(onto)["profile"], values.sum(axis))
        np.testing.assert_allclose(data.summary(onto)["mean_profile"], values.sum(axis).mean(axis=0))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("batch.rows", "batch.height", r"projection\.cl:7:.*height"),
        ("void project", "void sum_lines", r"projection\.cl has no kernel 'project'"),
    ],
)
def test_check_compiles_a_plugin(tmp_path, plugin_path, old, new, message):
    source = plugin_path / "ingestd_projection/projection.cl"
    source.write_text(source.read_text().replace(old, new))
    file = configuration(tmp_path, example_analyses(PLUGIN_EXAMPLE / "projection.yaml"))
    with Command("check", file, env=os.environ | finding(plugin_path)) as check:
        assert re.search(message, check.finish(78)[1])


def test_the_docs_show_the_example_and_the_whole_public_surface():
    assert (KERNEL_EXAMPLE / "photons.cl").read_text() in (ROOT / "docs/how-to/own-analysis.md").read_text()
    reference = (ROOT / "docs/reference/plugin.md").read_text()
    assert [name for name in plugin.__all__ if not re.search(rf"`{name}\b", reference)] == []
