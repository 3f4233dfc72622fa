"""A JUNGFRAU 4M behind slsReceiver: eight ports, each with its own pixels, headers and calibration."""

import functools
import tempfile
from dataclasses import dataclass, replace

import numpy as np

from benchmarks.workloads import Workload, jungfrau_energies, poni_file
from ingestd.simulator.frames import bragg_spots
from ingestd.simulator.geometry import PHOTON_ENERGY_KEV
from ingestd.simulator.jungfrau import crystal_series, module_gains, module_pedestals
from ingestd.simulator.modules import RAW_MODULE, ModuleGrid

GRID = ModuleGrid(4, 2)
_DISTINCT = 4
_NO_PIXEL = -(2**31)


@functools.cache
def _streams():
    return crystal_series(GRID, _DISTINCT, _DISTINCT, 0.0005)


def _with_count(streams, count):
    return [replace(stream, count=count) for stream in streams]


@functools.cache
def _calibration_folder():
    folder = tempfile.TemporaryDirectory(prefix="ingestd-benchmark-")
    for module in range(GRID.count):
        np.save(f"{folder.name}/pedestal_{module}.npy", module_pedestals(module))
        np.save(f"{folder.name}/gain_{module}.npy", module_gains(module))
    return folder


@functools.cache
def _photons(module):
    """Of each distinct frame, with NaN for a saturated pixel."""
    words = np.frombuffer(b"".join(_streams()[module].frames.payloads), "<u2").reshape(-1, *RAW_MODULE)
    energies = jungfrau_energies(words, module_pedestals(module), module_gains(module))
    return (energies / PHOTON_ENERGY_KEV).astype(np.float32)


@functools.cache
def _sums(module):
    return np.nansum(_photons(module), axis=(1, 2), dtype=np.float64)


def _assembled(images, empty):
    whole = np.full(GRID.shape, empty, np.float64)
    for module, image in enumerate(images):
        GRID.place(image, module, whole)
    return whole


@functools.cache
def _planted_spots(which):
    """All of them, and those whose centre lies on a pixel that is not masked."""
    is_single = GRID.collect(np.ones(GRID.shape), 0) == 1
    spots = bragg_spots(GRID.shape, which)[:, :2]
    is_seen = _assembled([is_single] * GRID.count, 0)[tuple(np.rint(spots).astype(int).T)] == 1
    return spots, spots[is_seen]


@dataclass(frozen=True)
class Jungfrau4M(Workload):
    """With `peaks` the ports are assembled, and with `stats` each is a channel. Both convert to photons."""

    source: str = "jungfrau"
    analyses: tuple[str, ...] = ("stats",)
    connections: int = GRID.count
    format: str = "sls"
    track: int | None = None

    @property
    def parts_of_a_frame(self):
        return GRID.count if "peaks" in self.analyses else 1

    def series_maker(self):
        return functools.partial(_with_count, _streams())

    def sections(self, addresses):
        sections, folder = super().sections(addresses), _calibration_folder().name
        ports = [address.rpartition(":")[2] for address in addresses]
        sections["corrections"]["jungfrau"] = {
            name: {port: f"{folder}/{name}_{module}.npy" for module, port in enumerate(ports)}
            for name in ("pedestal", "gain")
        } | {"photon_energy": f"{PHOTON_ENERGY_KEV} keV", "track": self.track}
        if "peaks" in self.analyses:
            sections["detector"] = {"modules": "auto", "double_pixels": "mask"}
            sections["analyses"]["peaks"]["poni"] = poni_file(GRID.shape)
        return sections

    def cache_expected_results(self):
        for module in range(GRID.count):
            _sums(module)

    def check(self, name, arrays, port=0):
        which = arrays["frame"] % _DISTINCT
        if name == "stats":
            np.testing.assert_allclose(arrays["sum"], _sums(port)[which], rtol=1e-5)
            return
        np.testing.assert_array_equal(arrays["hit"], which % 2 == 0)
        lists = np.split(np.column_stack([arrays["row"], arrays["column"]]), np.cumsum(arrays["count"])[:-1])
        for frame in set(which.tolist()):
            first, *others = (lists[row] for row in np.flatnonzero(which == frame))
            # Tracking moves the pedestals, so a frame that comes again may differ a little.
            assert self.track or all(np.array_equal(other, first) for other in others)
            for found in [first, *others[-1:]]:
                _check_spots(found, *_planted_spots(frame))

    def kept_frames(self, count):
        return list(range(0, count, 2))

    def check_kept(self, frame, image):
        expected = _assembled(
            [_photons(module)[frame % _DISTINCT] for module in range(GRID.count)], _NO_PIXEL
        )
        is_compared = ~np.isnan(expected)
        assert np.abs(image - expected)[is_compared].max() <= 0.501


def _check_spots(found, planted, seen):
    def near(spots, others):
        return (np.linalg.norm(spots[:, None] - others, axis=2) < 3).any(axis=1)

    missed, false = (~near(seen, found)).sum(), (~near(found, planted)).sum()
    assert missed <= 0.05 * len(seen) and false <= 5, (missed, false, len(seen))
