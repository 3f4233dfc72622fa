"""Saved files, judged by other people's programs: HyperSpy, silx and nexusformat."""

import dataclasses
import re
import shutil
import subprocess
import sys

import h5py
import hyperspy.api as hs
import numpy as np
import pint
import pytest
from nexusformat.nexus import NXlink, nxload
from pyFAI.units import RADIAL_UNITS
from silx.io import nxdata

import ingestd
from ingestd.files.nexus.units import write_unit
from tests.files.test_open import RAGGED, both_ways
from tests.results.recording import recording

PONI = "Distance: 0.1\n"
CURVES = np.arange(15, dtype=np.float32).reshape(3, 5)


def curves(unit="q_A^-1"):
    radial = (np.linspace(1, 3, 5), {"per_frame": False, "unit": unit})
    return {"intensity": CURVES, "sigma": CURVES / 10, "radial": radial}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """A file with every kind of group, with empty lists wherever one can be, and with two of each text."""
    daemon, messages = recording()
    frames, image = [0, 1, 2], np.ones((3, 4, 6), np.uint16)
    settings = {"analyses": {"stats": {"type": "stats"}}}
    versions = {"ingestd": "1.2", "pyFAI": "3.4"}
    daemon.start(
        settings=settings, poni={"a.poni": PONI}, versions=versions, metadata={"source_file": "a.h5"}
    )
    daemon.result("stats", frames, {"sum": frames})
    daemon.result("iq", frames, curves(), type="azimuthal")
    daemon.result("image", frames, {"image": image})
    daemon.result("image", frames[:1], {"image": image[:1]}, channel="10.0.0.1:50001")
    regions = {"sum": np.ones((3, 2)), "center_of_mass": np.ones((3, 2, 2))}
    daemon.result("regions", frames, regions, regions=["a", "b"], target="/nowhere")
    daemon.result("peaks", frames, {"count": [0, 0, 0], "row": (np.empty(0), RAGGED)})
    daemon.summary("regions", {"sum": image[:2], "measured": image[0] > 0, "beyond": 0}, regions=["a", "b"])
    daemon.summary("accumulate", {"mean": image[0] / 2, "max": image[0]})
    reloads = [{"config": "new", "settings": {}, "poni": {}}]
    daemon.end(5, expected=None, warnings=["One.", "Two."], failed_analyses=[], reloads=reloads)
    path = tmp_path_factory.mktemp("plain") / "run.nxs"
    assert both_ways(path, messages) == ingestd.open(path)
    return path


@pytest.fixture(scope="module")
def hyphenated(tmp_path_factory):
    """A file with names that NeXus does not allow, some of which differ only in what it does not allow."""
    daemon, messages = recording()
    daemon.start(settings={"analyses": {"2d": {"type": "stats"}}})
    daemon.result("i-q", [0, 1, 2], curves() | {"i-0": [1, 2, 3], "i_0": [4, 5, 6]}, type="azimuthal")
    for frame in (3, 4):
        daemon.result("i-q", [frame], {"sum": np.ones((1, frame))})
        messages[-1] = dataclasses.replace(messages[-1], lost=1)
    daemon.result("i.q", [0], {"sum": [7]}, channel="a-b")
    daemon.result("i_q", [0], {"sum": [8]})
    daemon.end(5, channels={name: {"processed": 5, "missing": [], "failed": []} for name in ("0", "a-b")})
    path = tmp_path_factory.mktemp("hyphenated") / "run.nxs"
    assert both_ways(path, messages) == ingestd.open(path)
    return path


def nxcheck_errors(path):
    path = shutil.copy(path, path.with_stem("copy"))  # nxcheck locks a file, and HyperSpy never closes one
    command = [sys.executable, "-m", "nexusformat.scripts.nxcheck", "--error", path]
    text = re.sub(r"\x1b\[[\d;]*m", "", subprocess.check_output(command, text=True))
    body, _, count = text.partition("Total number of errors:")  # its exit status is always 0
    lines = [line.strip() for line in body.splitlines()]
    return int(count), [line for line in lines if line and not re.match(r"\w+: /|Definitions: |Total", line)]


def test_hyperspy_loads_a_whole_file(plain, hyphenated):
    with h5py.File(plain) as file:
        empty = [
            "ledger/missing",
            "ledger/channels/channel_0/damaged",
            "saving/missed/stats/channel_0/frames",
        ]
        assert [file["entry"][name].shape for name in empty] == [(0, 2)] * 3
    for path, lazy in ((plain, False), (hyphenated, False), (plain, True)):
        by_title = {signal.metadata.General.title: signal for signal in hs.load(path, lazy=lazy)}
        np.testing.assert_array_equal(by_title["data"].data, CURVES)


def test_hyperspy_takes_the_default_plot_for_calibrated_spectra(plain):
    signal = hs.load(plain, dataset_path="/entry/data")
    assert isinstance(signal, hs.signals.Signal1D)
    (axis,) = signal.axes_manager.signal_axes
    np.testing.assert_allclose(axis.axis, np.linspace(1, 3, 5))
    axis.convert_to_units("1/nm")
    np.testing.assert_allclose(axis.axis, np.linspace(10, 30, 5))
    images = hs.load(plain, dataset_path="/entry/results/image/channel_0")
    assert (type(images), images.axes_manager.navigation_shape) == (hs.signals.Signal2D, (3,))


def test_nxcheck_finds_no_error(plain):
    assert nxcheck_errors(plain) == (0, [])


def test_a_name_that_nexus_forbids_is_only_a_link(hyphenated):
    with h5py.File(hyphenated) as file:
        stored = []
        file.visit(stored.append)  # this follows no soft link
        assert [path for path in stored if not re.fullmatch(r"([A-Za-z_]\w*/?)+", path)] == []
        results = file["entry/results"]
        assert {name: list(group) for name, group in results.items()} == {
            "i-q": ["channel_0", "channel_0-2", "channel_0-3"],
            "i.q": ["a-b"],
            "i_q": ["channel_0"],
        }
        assert [results[path][0] for path in ("i.q/a-b/sum", "i_q/channel_0/sum")] == [7, 8]
        assert [results["i-q/channel_0"][name][0] for name in ("i-0", "i_0")] == [1, 4]
        assert results["i-q/channel_0-3/sum"].shape == (1, 4)
        assert file["entry/saving/lost_messages/i-q"][()] == 2
    _, errors = nxcheck_errors(hyphenated)
    assert [error for error in errors if not error.endswith("is an invalid name")] == []


@pytest.mark.parametrize("name", ["plain", "hyphenated"])
def test_each_link_has_a_target_and_each_plot_is_valid(name, request):
    path = request.getfixturevalue(name)
    with h5py.File(path) as file:
        paths = []
        file.visit_links(lambda path: paths.append(f"/{path}"))
        for one in paths:
            item, is_soft = file[one], isinstance(file.get(one, getlink=True), h5py.SoftLink)
            if is_soft or h5py.h5o.get_info(item.id).rc > 1:
                target = item.attrs["target"]
                assert (file[target], type(file.get(target, getlink=True))) == (item, h5py.HardLink)
            if item.attrs.get("NX_class") == "NXdata":
                assert nxdata.is_valid_nxdata(item), one
        assert nxdata.get_default(file).axes_names == ["frame", "q (1/angstrom)"]
    root = nxload(path)
    np.testing.assert_array_equal(root.plottable_data.nxsignal.nxvalue, CURVES)
    assert isinstance(root[root["entry/data"].nxlink.nxpath]["intensity_errors"], NXlink)


def test_a_nexus_user_finds_what_made_the_results(plain):
    entry = nxload(plain)["entry"]
    (process,) = entry.NXprocess
    assert (process["program"], process["version"], process["versions/pyFAI"]) == ("ingestd", "1.2", "3.4")
    assert entry["program_name"].attrs["version"] == "1.2"
    assert process["source/file_name"] == "a.h5"
    assert entry["configuration/poni_1/file_name"] == "a.poni"
    assert entry["configuration/poni_1/data"].nxvalue == PONI.strip()
    assert [process[f"configuration_{number}"]["hash"] for number in (1, 2)] == ["c0ffee", "new"]


def test_each_of_pyfais_units_becomes_one_that_pint_can_convert(tmp_path):
    si = {"r": "m", "d": "m", "2th": "rad", "q": "1/m", "d*2": "1/m^2"}
    with h5py.File(tmp_path / "units.h5", "w") as file:
        for name, unit in RADIAL_UNITS.items():
            write_unit(field := file.create_dataset(name, data=0), name)
            assert field.attrs["ingestd_unit"] == name
            quantity = pint.Quantity(1, field.attrs["units"])
            if name.endswith("_None"):
                assert quantity.unitless
                continue
            kind = "2th" if "angle" in name else "q" if name.startswith("q") else name.partition("_")[0]
            # pyFAI's scales are from metres, radians, 1/nm and 1/nm^2.
            own = {"q": 1e9, "d*2": 1e18}.get(kind, 1) / unit.scale
            assert quantity.to(si[kind]).magnitude == pytest.approx(own, rel=1e-9, abs=0), name
        for name in ("counts", "pixels", "s", "keV", "counts_per_s"):
            write_unit(field := file.create_dataset(name, data=0), name)
            assert dict(field.attrs) == {"units": name}
