"""A whole JUNGFRAU behind slsReceiver: a crystal seen by many modules, and dark runs."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from ingestd.simulator.frames import (
    READ_NOISE_ADU,
    STAGE_CODES,
    STAGE_SWITCHES_KEV,
    diffraction_expectations,
    jungfrau_gains,
    jungfrau_pedestals,
)
from ingestd.simulator.geometry import PHOTON_ENERGY_KEV, Shape
from ingestd.simulator.modules import RAW_MODULE, ModuleGrid, Port
from ingestd.simulator.streams.base import EncodedFrames
from ingestd.simulator.streams.sls import SlsStream

# `detSpec3` in the gain modes dynamic, forceswitchg1 and forceswitchg2.
_MODE_WORDS = (0x0000, 0x1000, 0x3000)
_FIRST_MODULE_ID = 1234
_WORD = np.dtype("<u2")
_NOISE_OFFSETS = 1 << 20

# Seeds for random streams that must be independent of each other.
_POOL, _OFFSET, _PHOTONS = range(10, 13)
_LIT = len(_MODE_WORDS)


def module_pedestals(module: int) -> NDArray[np.float32]:
    return jungfrau_pedestals(RAW_MODULE, module)


def module_gains(module: int) -> NDArray[np.float32]:
    return jungfrau_gains(RAW_MODULE, module)


def assembled_gains(grid: ModuleGrid) -> NDArray[np.float32]:
    """The gains of all modules as (3, rows, columns), with 1 where there is no pixel."""
    gains = np.ones((len(STAGE_CODES), *grid.shape), np.float32)
    for module in range(grid.count):
        grid.place(module_gains(module), module, gains)
    return gains


def crystal_series(grid: ModuleGrid, distinct: int, count: int, frame_time: float) -> list[SlsStream]:
    """A stream for each port. Together they show the `crystal` pattern of the assembled shape."""
    noise = _ReadNoise(RAW_MODULE)
    pedestals, gains = (list(map(make, range(grid.count))) for make in (module_pedestals, module_gains))

    def expose(module: int, index: int, light: NDArray[Any]) -> NDArray[np.uint16]:
        photons = np.random.default_rng([_PHOTONS, module, index]).poisson(grid.collect(light, module))
        return _lit_words(photons, pedestals[module] + noise.of(module, _LIT, index), gains[module])

    ports = grid.ports
    payloads: list[list[bytes]] = [[] for _ in ports]
    with ThreadPoolExecutor() as pool:
        for index, light in enumerate(diffraction_expectations(grid.shape, distinct, 0, with_spots=True)):
            modules = [pool.submit(expose, module, index, light) for module in range(grid.count)]
            for port, own in zip(ports, payloads, strict=True):
                own.append(modules[port.module].result()[port.raw_rows].tobytes())
    shape = RAW_MODULE[0] // grid.interfaces, RAW_MODULE[1]
    return [
        SlsStream(EncodedFrames(shape, _WORD, "none", own), count, 1, frame_time, metadata=header)
        for own, header in zip(payloads, _headers(ports), strict=True)
    ]


def dark_series(grid: ModuleGrid, distinct: int, count: int, frame_time: float) -> list[list[SlsStream]]:
    """The three dark series of `crystal_series`' detector, each as a stream for each port."""
    modules = list(map(module_pedestals, range(grid.count)))
    pedestals = [modules[port.module][:, port.raw_rows] for port in grid.ports]
    return _dark_series(grid.ports, pedestals, distinct, count, frame_time)


def plain_dark_series(
    shape: Shape, channels: int, distinct: int, count: int, frame_time: float
) -> list[list[SlsStream]]:
    """The same for the `jungfrau` pattern of `make_frames`, whose ports all have the same pedestals."""
    ports = [Port(row, slice(None), row, 0) for row in range(channels)]
    return _dark_series(ports, [jungfrau_pedestals(shape)] * channels, distinct, count, frame_time)


def _dark_series(
    ports: list[Port], pedestals: list[NDArray[np.float32]], distinct: int, count: int, frame_time: float
) -> list[list[SlsStream]]:
    _, rows, columns = pedestals[0].shape
    noise = _ReadNoise((rows, columns))

    def stream(stage: int, port: int, header: dict[str, Any]) -> SlsStream:
        payloads = _DarkPayloads(pedestals[port][stage], noise, port, stage, distinct, count)
        frames = EncodedFrames((rows, columns), _WORD, "none", payloads)
        return SlsStream(frames, count, 1, frame_time, metadata=header | {"detSpec3": _MODE_WORDS[stage]})

    return [
        [stream(stage, port, header) for port, header in enumerate(_headers(ports))]
        for stage in range(len(_MODE_WORDS))
    ]


def _headers(ports: list[Port]) -> list[dict[str, Any]]:
    detshape = [ports[-1].column + 1, ports[-1].row + 1]
    return [
        {"row": one.row, "column": one.column, "detshape": detshape, "modId": _FIRST_MODULE_ID + one.module}
        for one in ports
    ]


def _lit_words(
    photons: NDArray[Any], baselines: NDArray[np.float32], gains: NDArray[np.float32]
) -> NDArray[np.uint16]:
    energy_kev = photons.astype(np.float32) * PHOTON_ENERGY_KEV
    words = _words(baselines[0] + energy_kev * gains[0], 0)
    # Few pixels switch their gain, so only those are computed again.
    rows, columns = np.nonzero(energy_kev >= STAGE_SWITCHES_KEV[0])
    bright = energy_kev[rows, columns]
    stages = np.digitize(bright, STAGE_SWITCHES_KEV)
    adc = baselines[stages, rows, columns] + bright * gains[stages, rows, columns]
    words[rows, columns] = _words(adc, stages)
    return words


def _words(adc: NDArray[Any], stage: int | NDArray[Any]) -> NDArray[np.uint16]:
    words: NDArray[np.uint16] = np.clip(np.rint(adc), 0, 0x3FFE).astype(_WORD) | STAGE_CODES[stage]
    return words


class _ReadNoise:
    """Frames of noise, as windows into one pool. Drawing each anew would take ten times as long."""

    def __init__(self, shape: Shape) -> None:
        self._shape, self._pixels = shape, shape[0] * shape[1]
        random = np.random.default_rng(_POOL)
        self._pool = random.standard_normal(self._pixels + _NOISE_OFFSETS, np.float32) * READ_NOISE_ADU

    def of(self, *seeds: int) -> NDArray[np.float32]:
        offset = np.random.default_rng([_OFFSET, *seeds]).integers(_NOISE_OFFSETS)
        return self._pool[offset : offset + self._pixels].reshape(self._shape)


class _DarkPayloads(Sequence[bytes]):
    """Dark frames that are made as they are sent, so that all can differ at no cost in memory or start-up."""

    def __init__(
        self,
        pedestal: NDArray[np.float32],
        noise: _ReadNoise,
        port: int,
        stage: int,
        distinct: int,
        count: int,
    ) -> None:
        self._pedestal, self._noise, self._port, self._stage = pedestal, noise, port, stage
        self._distinct, self._numbers = distinct, range(count)

    def __len__(self) -> int:
        return len(self._numbers)

    @overload
    def __getitem__(self, index: int) -> bytes: ...

    @overload
    def __getitem__(self, index: slice) -> list[bytes]: ...

    def __getitem__(self, index: int | slice) -> bytes | list[bytes]:
        if isinstance(index, slice):
            return [self[number] for number in self._numbers[index]]
        noise = self._noise.of(self._port, self._stage, self._numbers[index] % self._distinct)
        return _words(self._pedestal + noise, self._stage).tobytes()
