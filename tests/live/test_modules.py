"""`detector.modules` through the daemon, and the files that it writes of assembled frames."""

import json

import h5py
import numpy as np
import pytest
import yaml
import zmq
from extra_geom import JUNGFRAUGeometry

import ingestd
from ingestd.analyses.registry import SETTINGS_BY_TYPE
from ingestd.config.load import load_config
from ingestd.errors import UserError
from ingestd.simulator import jungfrau
from ingestd.simulator.frames import PHOTON_ENERGY_KEV
from ingestd.simulator.geometry import poni_text
from ingestd.simulator.modules import ModuleGrid
from tests.analyses.azimuthal_reference import assert_agrees
from tests.analyses.test_jungfrau import assert_converted, converted, real_module
from tests.files.kept import counts, master_of, read_master
from tests.formats.senders import synchronizer_series
from tests.harness import DEVICE, IMAGES_AND_STATS, Daemon, assert_stats, free_address

GRID = ModuleGrid(2, 2)
INVALID, OVERLOAD = -(2**31), 2**31 - 1


def by_extra_geom(modules, rows):
    """`modules` is (modules, 512, 1024), numbered down the columns. Places without a pixel are NaN."""
    offsets = [(1038 * (number // rows), 550 * (number % rows)) for number in range(len(modules))]
    geometry = JUNGFRAUGeometry.from_module_positions(offsets=offsets)
    return geometry.position_modules(modules.astype(np.float64))[0]


@pytest.fixture(scope="module")
def synchronized(tmp_path_factory):
    """Its ring is uploaded, as a GPU's is."""
    sections = {"ring": {"memory": "pinned", "slot_size": "8 MiB"}, "output": {"files": {"folder": "kept"}}}
    with Daemon(tmp_path_factory.mktemp("daemon"), detector={"modules": "auto"}, **sections) as daemon:
        yield daemon


@pytest.mark.parametrize("interfaces", [1, 2])
def test_the_image_is_extra_geoms(synchronized, interfaces):
    modules = np.random.default_rng(0).integers(0, 65535, (4, 512, 1024)).astype(np.uint16)
    modules[2] = real_module()[0]
    # The ports' order must not matter, nor a JUNGFRAU's `flipRows`.
    ports = ModuleGrid(2, 2, interfaces).ports[::-1]
    parts = np.stack([modules[port.module, port.raw_rows] for port in ports])
    headers = [{"row": port.row, "column": port.column, "detType": 3, "flipRows": 1} for port in ports]
    outcome = synchronized.run(synchronizer_series(parts[:, None], headers=headers))
    expected = np.nan_to_num(by_extra_geom(modules, 2), nan=65535)[None].astype(np.uint16)
    np.testing.assert_array_equal(outcome.result("image", "0")["image"], expected)
    assert_stats(outcome.result("stats"), expected, expected != 65535)
    assert outcome.counts("received", "complete", "warnings") == (1, True, [])
    np.testing.assert_array_equal(read_master(master_of(synchronized.saved(outcome))).data, expected)


def test_an_eiger_in_four_bits_is_flipped_and_a_lacking_port_is_invalid(synchronized):
    modules = np.random.default_rng(1).integers(0, 15, (3, 512, 1024)).astype(np.uint8)
    halves = modules[:, 255::-1], modules[:, 256:]
    parts = np.stack([half[..., left : left + 512] for half in halves for left in (0, 512)])
    headers = [{"row": n // 2, "column": n % 2, "detType": 1, "flipRows": int(n < 2)} for n in range(4)]
    outcome = synchronized.run(synchronizer_series(parts, 4, lost=[(3, 1)], headers=headers))
    expected = np.stack([np.nan_to_num(by_extra_geom(one[None], 1), nan=255) for one in modules]).astype("u1")
    expected[1, 257:, 515:] = 255
    np.testing.assert_array_equal(outcome.result("image")["image"], expected)
    assert_stats(stats := outcome.result("stats"), expected, expected != 255)
    assert not stats["saturated"].any()
    assert outcome.counts("processed", "damaged", "complete") == (3, [[1, 1]], False)
    np.testing.assert_array_equal(read_master(master_of(synchronized.saved(outcome))).data, expected)


def test_an_overload_in_four_bits_is_one_in_the_files_too(synchronized):
    parts = np.full((2, 1, 4, 8), 14, np.uint8)
    parts[0, 0, 0, :3] = 15
    outcome = synchronized.run(synchronizer_series(parts, 4))
    again = ingestd.process(master_of(synchronized.saved(outcome)), {"device": DEVICE})
    for stats in (outcome.result("stats"), again.result("stats")):
        assert (stats["valid"][0], stats["max"][0], stats["saturated"][0]) == (61, 14, 3)


def test_the_synchronizers_parts_of_one_exposure_may_differ_in_their_index(synchronized):
    start, *images, end = synchronizer_series(np.ones((2, 3, 4, 8), np.uint16))
    # The second port has lost the first exposure, and counts from the next.
    images = [images[0][:2], images[1][:2] + images[0][2:], images[2][:2] + images[1][2:]]
    for counter, image in enumerate(images, 1):
        image[::2] = [json.dumps(json.loads(one) | {"frameNumber": counter}).encode() for one in image[::2]]
    outcome = synchronized.run([start, *images, end])
    assert outcome.ledger["damaged"] == [[0, 2]]
    assert "Port 50002 gave frame 0 another frameNumber" in outcome.ledger["warnings"][0]


def test_many_small_frames_keep_their_ports_together(synchronized):
    parts = np.random.default_rng(2).integers(0, 9999, (3, 3000, 2, 4)).astype(np.uint16)
    outcome = synchronized.run(synchronizer_series(parts))
    images = outcome.result("image")["image"]
    np.testing.assert_array_equal([images[:, top : top + 2] for top in (0, 38, 76)], parts)
    assert outcome.ledger["complete"]
    np.testing.assert_array_equal(read_master(master_of(synchronized.saved(outcome))).data, images)


def test_stored_frames_are_calibrated_by_the_ports_that_they_came_from(synchronized, tmp_path):
    parts = np.full((2, 2, 4, 8), 100, np.uint16)
    headers = [{"row": 1, "column": 0}, {"row": 0, "column": 0}]
    master = master_of(synchronized.saved(synchronized.run(synchronizer_series(parts, headers=headers))))
    for port, level in ((50001, 10), (50002, 30)):
        np.save(tmp_path / str(port), np.full((4, 8), level))
    darks = {port: str(tmp_path / f"{port}.npy") for port in (50001, 50002)}
    settings = {"device": DEVICE, "analyses": {"image": {}}, "detector": {"modules": "auto"}}
    images = ingestd.process(master, settings | {"corrections": {"dark": darks}}).result("image")["image"]
    np.testing.assert_array_equal(images[0, [0, 4, 40], 0], [70, np.nan, 90])
    with pytest.raises(UserError, match="do not say where each port lies"):
        ingestd.process(read_master(master).data, settings | {"corrections": {"dark": darks}})


class FourModules:
    """A daemon behind slsReceiver's four PUB sockets, which keeps the hits as photons."""

    def __init__(self, folder):
        addresses = [free_address() for _ in range(GRID.count)]
        self.ports = [address.rpartition(":")[2] for address in addresses]
        for module, port in enumerate(self.ports):
            np.save(folder / port, jungfrau.module_pedestals(module))
        np.save(folder / "gain", jungfrau.assembled_gains(GRID))
        self.poni = folder / "geometry.poni"
        self.poni.write_text(poni_text(GRID.shape))
        conversion = {"pedestal": {port: f"{port}.npy" for port in self.ports}, "gain": "gain.npy"}
        self.sections = {
            "input": {"endpoints": addresses, "socket": "sub", "format": "sls", "end_wait": 0.2},
            "ring": {"slots": 8},
            "detector": {"modules": "auto", "wait": 1},
            "corrections": {"jungfrau": conversion | {"photon_energy": PHOTON_ENERGY_KEV}},
            "analyses": IMAGES_AND_STATS
            | {"azimuthal": {"poni": self.poni.name}, "peaks": {"poni": self.poni.name, "min_peaks": 40}},
            "output": {"files": {"folder": "kept", "frames": "peaks.hit", "pixels": "photons"}},
        }
        self.streams = jungfrau.crystal_series(GRID, 2, 1000, 0.001)
        self.daemon = Daemon(folder, **self.sections)
        self.sockets = [self.daemon.socket(zmq.XPUB) for _ in addresses]
        for socket, address in zip(self.sockets, addresses, strict=True):
            socket.bind(address)
        assert all(socket.recv() == b"\x01" for socket in self.sockets)

    def send(self, numbers, modules=range(GRID.count)):
        for number in numbers:
            for module in modules:
                self.sockets[module].send_multipart(self.streams[module].image(number))

    def end(self, count, modules=range(GRID.count)):
        for module in modules:
            self.sockets[module].send_multipart(self.streams[module].end())
        outcome = self.daemon.next_outcome()
        assert outcome.ledger["received"] == count
        return outcome

    def photons(self, number):
        raw = [
            np.frombuffer(stream.image(number)[1], np.uint16).reshape(512, 1024) for stream in self.streams
        ]
        calibration = jungfrau.module_pedestals, jungfrau.module_gains
        modules = [converted(one, *(make(n) for make in calibration)) for n, one in enumerate(raw)]
        return by_extra_geom(np.stack(modules), 2) / PHOTON_ENERGY_KEV

    def expect(self, count):
        """The headers' `progress` tells how many frames the series is to have."""
        for stream in self.streams:
            stream.count = count


@pytest.fixture(scope="module")
def four(tmp_path_factory):
    modules = FourModules(tmp_path_factory.mktemp("four"))
    with modules.daemon:
        yield modules


def test_four_modules_are_one_detector_and_their_hits_are_kept_as_photons(four):
    four.expect(2)
    four.send([0, 1])
    outcome, expected = four.end(2), np.stack([four.photons(0), four.photons(1)])
    assert outcome.counts("complete", "warnings") == (True, [])
    assert_converted(outcome.result("image", "0"), outcome.result("stats"), expected)
    assert_agrees(outcome.result("azimuthal"), four.poni, expected, ~np.isnan(expected), {})
    assert outcome.result("peaks")["hit"].tolist() == [True, False]

    saved = four.daemon.saved(outcome)
    assert counts(saved) == (1, 1, 0)
    kept, is_valid = read_master(master := master_of(saved)), ~np.isnan(expected[0])
    assert (kept.frame, kept.data.dtype) == ([0], np.int32)
    assert np.abs(kept.data[0] - expected[0])[is_valid].max() < 0.501
    assert set(np.unique(kept.data[0][~is_valid])) <= {INVALID, OVERLOAD}
    assert master_of(saved, "_data_000001.h5").stat().st_size < 2 * expected[0].size / 2
    with h5py.File(master) as file:
        np.testing.assert_array_equal(file["entry/instrument/detector/pixel_mask"][...] > 0, ~is_valid)
        assert file["entry/ingestd/peaks/nPeaks"][0] > 10
    [again] = ingestd.process(master, {"device": DEVICE}).result("stats")["sum"]
    assert again == kept.data[0][is_valid].sum()
    assert "double pixels" in four.daemon.log


def test_a_module_dies_and_comes_back(four):
    four.expect(5)
    before = four.daemon.status()["counters"]
    four.send([0])
    four.send([1, 2], [0, 1, 3])
    four.daemon.wait_for_counter("processed", before["processed"] + 3)
    four.send([2], [2])
    four.daemon.wait_for_counter("late", before["late"] + 1)
    # It is ahead of the others, and is waited for from then on.
    four.send([3], [2])
    four.daemon.wait_for_counter("messages", before["messages"] + 12)
    four.send([3], [0, 1, 3])
    four.send([4])
    outcome = four.end(5)
    assert outcome.counts("processed", "damaged", "missing", "complete") == (5, [[1, 2]], [], False)
    [warning] = outcome.ledger["warnings"]
    assert f"Port {four.ports[2]}" in warning
    images = outcome.result("image")["image"]
    images[[3, 4], :550, 1038:] = np.nan
    np.testing.assert_array_equal(images[[1, 2]], images[[3, 4]])
    np.testing.assert_array_equal(outcome.result("stats")["valid"] >> 19, [4, 3, 3, 4, 4])
    assert (read_master(master_of(four.daemon.saved(outcome))).data[1, :550, 1038:] == INVALID).all()


def test_a_port_whose_counter_is_ahead_is_named(four):
    four.expect(1)
    four.send([0], [0, 1, 2])
    header, pixels = four.streams[3].image(0)
    header = json.loads(header)
    header["frameNumber"] += 1
    four.sockets[3].send_multipart([json.dumps(header).encode(), pixels])
    outcome = four.end(1)
    [warning] = outcome.ledger["warnings"]
    assert f"Port {four.ports[3]} gave frame 0 another" in warning and outcome.ledger["damaged"] == [[0, 0]]
    four.daemon.saved(outcome)


def test_the_others_fill_the_ring_while_a_module_is_silent(four):
    # Each port's two slots hold six of its frames.
    four.expect(8)
    four.send(range(8), [0, 1, 2])
    outcome = four.end(8, [0, 1, 2])
    assert outcome.counts("processed", "damaged") == (8, [[0, 7]])
    assert four.daemon.saved(outcome)["unwritten"] == 0


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"cluster": {"workers": 2}}, "assembled on one device"),
        ({"detector": {"modules": [{"origin": [0, 0]}]}}, "1 entries for 2 endpoints"),
        ({"detector": {"modules": [{"origin": [0, 0], "rotate": 45}] * 2}}, "0, 90, 180 or 270"),
        ({"input": {"endpoints": "ipc://a", "format": "array"}}, "only the format sls"),
        ({"output": {"files": {"folder": "kept", "pixels": "photons"}}}, "photon_energy"),
    ],
)
def test_what_cannot_be_assembled_is_refused(tmp_path, changes, cause):
    sections = {
        "input": {"endpoints": ["ipc://a", "ipc://b"], "socket": "sub"},
        "detector": {"modules": "auto"},
    }
    (file := tmp_path / "a.yaml").write_text(
        yaml.safe_dump(sections | {"output": {"push": "ipc://c"}} | changes)
    )
    with pytest.raises(UserError, match=cause):
        load_config(file, SETTINGS_BY_TYPE)
