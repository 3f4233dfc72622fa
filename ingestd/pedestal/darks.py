"""One port's dark frames, sorted by gain stage and summed as they come."""

import enum
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ingestd.errors import UserError

_ADC = 0x3FFF
_NO_VALUE = 0xFFFF  # slsReceiver fills lost packets with it
_SAMPLED_PIXELS = 4096
# About 5 keV, which is far above the noise. High gain has twice as many ADU for it.
_PHOTON_ADU = 200


class Stage(enum.IntEnum):
    """The values are the planes of a pedestal file."""

    G0 = 0
    G1 = 1
    G2 = 2
    HG0 = 3


class Header(NamedTuple):
    """What a frame's sls header says of it. Frames from other sources have None in each field."""

    high_gain: bool | None = None
    gain_code: int | None = None
    storage_cell: int | None = None
    place: tuple[int, int] | None = None


class Sums:
    """Each pixel's readings in one gain stage. The sums are whole numbers, so their order does not matter."""

    def __init__(self, pixels: int) -> None:
        self.frames = 0
        self.values = np.zeros(pixels, np.uint64)
        self.squares = np.zeros(pixels, np.uint64)
        self.extra_readings = np.zeros(pixels, np.int32)
        """How many readings each pixel has beyond `frames`. Negative for one that was in other stages."""


@dataclass
class History:
    """How a sample of the pixels behaved in each frame of one stage."""

    levels_adu: list[float] = field(default_factory=list)
    """Their mean distance from the first frame."""
    lit_shares: list[float] = field(default_factory=list)
    """The share of them that differed by a photon from the frame before."""


class Darks:
    """All that is known of one port's dark run. Memory hardly grows with the run's length."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.shape: tuple[int, ...] | None = None
        self.sums: dict[Stage, Sums] = {}
        self.histories: dict[Stage, History] = {}
        self.wrong_stage = np.zeros(0, np.bool_)
        self.lost = self.damaged = self.repeated = self.unsorted = self.against_header = 0
        self.storage_cells: set[int] = set()
        self.places: set[tuple[int, int]] = set()
        self.knows_gain_mode = True
        self._frames_by_holes: Counter[int] = Counter()
        # Storage cells differ in their pedestals, so a frame is compared only with those of its own cell.
        self._samples: dict[tuple[Stage, int | None], tuple[NDArray[Any], NDArray[Any]]] = {}

    def frames_in(self, stage: Stage) -> int:
        return self.sums[stage].frames if stage in self.sums else 0

    @property
    def stages(self) -> list[Stage]:
        """The planes of the result: HG0 takes the place of G0, or comes last if the run had both."""
        if not self.frames_in(Stage.HG0):
            return [Stage.G0, Stage.G1, Stage.G2]
        return list(Stage) if self.frames_in(Stage.G0) else [Stage.HG0, Stage.G1, Stage.G2]

    @property
    def missing_stages(self) -> list[Stage]:
        return [stage for stage in self.stages if not self.frames_in(stage)]

    @property
    def frames_with_holes(self) -> int:
        """Frames not marked as damaged that lack a row's worth of pixels which other frames have."""
        if self.shape is None:
            return 0
        least = min(self._frames_by_holes, default=0) + self.shape[1]
        return sum(frames for holes, frames in self._frames_by_holes.items() if holes >= least)

    def add(self, frame: NDArray[Any], header: Header) -> None:
        """Add each pixel to the stage that its gain bits name. A frame's stage is that of most pixels."""
        self._check(frame)
        words = frame.ravel()
        # An odd step goes through all columns, since a row has an even number of them.
        sample = words[:: words.size // _SAMPLED_PIXELS | 1]
        votes = np.bincount(sample[sample != _NO_VALUE] >> 14, minlength=4)
        code = int(votes.argmax())
        stages = {0: Stage.HG0 if header.high_gain else Stage.G0, 1: Stage.G1, 3: Stage.G2}
        if not votes.any():
            self.damaged += 1
        elif code not in stages or 2 * votes[code] <= votes.sum():
            self.unsorted += 1
        else:
            self._note(header, code)
            self._sum(words, code, stages)
            self._follow(sample, code, stages[code], header.storage_cell)

    def _check(self, frame: NDArray[Any]) -> None:
        if frame.dtype != np.uint16:
            raise UserError(
                f"port {self.name} has {frame.dtype.name} frames: pedestals need raw uint16 words"
            )
        if self.shape is None:
            self.shape, self.wrong_stage = frame.shape, np.zeros(frame.size, np.bool_)
        elif frame.shape != self.shape:
            raise UserError(
                f"the frames of port {self.name} changed their shape from {self.shape} to {frame.shape}: "
                "take all darks with the same settings"
            )

    def _note(self, header: Header, code: int) -> None:
        self.against_header += header.gain_code not in (None, code)
        if code == 0 and header.high_gain is None:
            self.knows_gain_mode = False
        if header.storage_cell is not None:
            self.storage_cells.add(header.storage_cell)
        if header.place is not None:
            self.places.add(header.place)

    def _sums_of(self, stage: Stage) -> Sums:
        if stage not in self.sums:
            self.sums[stage] = Sums(self.wrong_stage.size)
        return self.sums[stage]

    def _sum(self, words: NDArray[np.uint16], code: int, stages: dict[int, Stage]) -> None:
        # Nearly all pixels are in the frame's stage, so whole arrays are added, and the others one by one.
        adc = words ^ np.uint16(code << 14)
        others = np.flatnonzero(adc > (_ADC - 1 if code == _NO_VALUE >> 14 else _ADC))
        adc[others] = 0
        sums = self._sums_of(stages[code])
        sums.frames += 1
        sums.values += adc
        sums.squares += np.square(adc, dtype=np.uint32)
        sums.extra_readings[others] -= 1

        strays = others[words[others] != _NO_VALUE]
        self._frames_by_holes[len(others) - len(strays)] += 1
        self.wrong_stage[strays] = True
        for other_code, stage in stages.items():
            if len(pixels := strays[words[strays] >> 14 == other_code]):
                values, sums = (words[pixels] & _ADC).astype(np.uint64), self._sums_of(stage)
                sums.values[pixels] += values
                sums.squares[pixels] += values * values
                sums.extra_readings[pixels] += 1

    def _follow(self, sample: NDArray[np.uint16], code: int, stage: Stage, cell: int | None) -> None:
        adc = np.where((sample >> 14 == code) & (sample != _NO_VALUE), sample & _ADC, np.nan)
        first, previous = self._samples.get((stage, cell), (adc, adc))
        self._samples[stage, cell] = np.where(np.isnan(first), adc, first), adc
        history = self.histories.setdefault(stage, History())
        history.levels_adu.append(float(np.nanmean(adc - self._samples[stage, cell][0])))
        if code == 0:  # in the other stages a photon is less than the noise
            photon_adu = 2 * _PHOTON_ADU if stage is Stage.HG0 else _PHOTON_ADU
            history.lit_shares.append(float(np.mean(np.abs(adc - previous) > photon_adu)))
