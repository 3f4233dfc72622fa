"""`ingestd.process` gives a daemon's results, to the bit, for every analysis."""

import uuid
from pathlib import Path

import numpy as np
import pytest
import zmq

import ingestd
from ingestd.analyses.registry import SETTINGS_BY_TYPE
from ingestd.simulator.streams import make_stream
from tests.analyses.azimuthal_reference import write_poni
from tests.analyses.test_corrections import calibration, save
from tests.analyses.test_own_analysis import copy_photons, finding, install_plugin
from tests.analyses.test_peaks import spotted
from tests.analyses.test_regions import SHAPES
from tests.commands import Command
from tests.files.test_process import write_stack
from tests.harness import TIMEOUT_S
from tests.processing import bits_of

SHAPE = (61, 83)
ANALYSES = {
    "stats": {},
    "image": {},
    "binned": {"type": "image", "bin": 4, "every": 3},
    "azimuthal": {"poni": "geometry.poni", "bins": 40},
    "peaks": {"poni": "geometry.poni"},
    "regions": {"regions": SHAPES, "center_of_mass": True, "scan": [6, 10]},
    "dpc": {"rotation": 30},
    "accumulate": {},
    "xpcs": {"labels": "labels.npy", "window": 32},
    "projection": {},
    "python": {"function": f"{Path(__file__).parents[2]}/examples/python/brightest.py:analyse", "bin": 4},
}


def without_times(data):
    return {key: bits for key, bits in bits_of(data).items() if key[2] != "time"}


@pytest.mark.parametrize("corrected", [False, True])
def test_an_array_and_a_compressed_file(tmp_path, start_daemon, monkeypatch, corrected):
    frames = spotted(SHAPE, 60, 6).astype(np.uint16)
    frames[::7, 30, 10:20] = 65535
    stack = write_stack(tmp_path / "frames.h5", frames, mask=np.eye(*SHAPE))
    write_poni(tmp_path / "geometry.poni", SHAPE)
    np.save(tmp_path / "labels.npy", np.indices(SHAPE)[0] // 20)
    monkeypatch.syspath_prepend(site := install_plugin(tmp_path))
    analyses, address = ANALYSES | copy_photons(tmp_path), f"ipc://@ingestd-test-{uuid.uuid4().hex}"
    assert {one.get("type", name) for name, one in analyses.items()} == set(SETTINGS_BY_TYPE)
    daemon = start_daemon(
        input={"endpoints": address, "end_wait": 0.1},
        ring={"batch_size": "72 KiB"},
        analyses=analyses,
        scan={"shape": [6, 10]},
        corrections=save(tmp_path, **calibration(SHAPE)) if corrected else {},
        env=finding(site),
        read_results=False,
    )
    with ingestd.Client(daemon.output["push"], "pull") as client:
        with Command("replay", stack, address) as replay:
            from_file = client.next_series(TIMEOUT_S)
            replay.finish()
        daemon.sender = daemon.socket(zmq.PUSH)
        daemon.sender.bind(address)
        daemon.send(make_stream("array", frames, dialect="stins").messages())
        from_array = client.next_series(TIMEOUT_S)
    assert without_times(from_file) != without_times(from_array), "only the file has a mask, and flags pixels"

    monkeypatch.chdir(tmp_path)
    in_one_batch = daemon.config | {"ring": {}}
    for given, live in ((stack, from_file), (frames, from_array)):
        assert live.ledger["complete"] and live.analyses == sorted(analyses)
        assert live.result("peaks")["count"].sum() > 60
        for config in (daemon.config_file, in_one_batch):
            data = ingestd.process(given, config, channel=live.channels[0])
            assert without_times(data) == without_times(live)
            for ours, theirs in zip(
                data.results + data.summaries, live.results + live.summaries, strict=True
            ):
                assert (ours.header, ours.units) == (theirs.header, theirs.units)
