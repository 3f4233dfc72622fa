"""Scan maps as they fill, thinned to what a screen can show."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ingestd.analyses.scan_maps import raster_positions
from ingestd.config.scan import Scan
from ingestd.pipeline.processing_config import ProcessingConfig
from ingestd.results.encoding import Array

MAX_SIDE = 256
MAX_MAPS = 12


class MapImages(NamedTuple):
    header: dict[str, Any]
    images: NDArray[np.float32]


class ThinnedMaps:
    """The maps of one `regions` analysis. After a reload, those of unchanged regions go on filling."""

    def __init__(self) -> None:
        self._hash: str | None = None
        self._scan, self._step = Scan(shape=(1, 1)), 1
        self._maps: dict[tuple[Any, ...], NDArray[np.float32]] = {}
        self._shown: list[tuple[str, str | None, int, int | None]] = []
        self._measured = np.zeros((1, 1), bool)
        self._images: MapImages | None = None

    def add(
        self, config: ProcessingConfig, name: str, scan: Scan, frames: NDArray[np.int64], arrays: list[Array]
    ) -> None:
        if config.analysis_hashes[name] != self._hash:
            self._lay_out(config, name, scan, arrays)
        rows, columns = raster_positions(scan, frames)
        is_inside = (rows < scan.shape[0]) & (columns >= 0) & (columns < scan.shape[1])
        picked = np.flatnonzero(is_inside & (rows % self._step == 0) & (columns % self._step == 0))
        places = rows[picked] // self._step, columns[picked] // self._step
        self._measured[places] = True
        with np.errstate(over="ignore"):
            for image, (_, _, region, axis) in zip(self._maps.values(), self._shown, strict=True):
                image[places] = (
                    arrays[0].values[picked, region]
                    if axis is None
                    else arrays[1].values[picked, region, axis]
                )
        self._images = None

    def images(self) -> MapImages:
        """The maps as they are now, in a copy that later frames do not change."""
        if self._images is None:
            header = {
                "scan": self._scan.shape,
                "step": self._step,
                "measured": float(self._measured.mean()),
                "maps": [{"label": label, "unit": unit} for label, unit, _, _ in self._shown],
            }
            self._images = MapImages(header, np.stack(list(self._maps.values())))
        return self._images

    def _lay_out(self, config: ProcessingConfig, name: str, scan: Scan, arrays: list[Array]) -> None:
        self._hash, settings = config.analysis_hashes[name], config.analyses[name].settings
        if scan != self._scan:
            self._scan, self._step = scan, -(-max(scan.shape) // MAX_SIDE)
            self._measured = np.zeros([-(-side // self._step) for side in scan.shape], bool)
        regions = list(settings.regions)
        self._shown = [(region, arrays[0].unit, index, None) for index, region in enumerate(regions)]
        if settings.center_of_mass:
            self._shown += [
                (f"{region} CoM {'yx'[axis]}", "pixels", index, axis)
                for index, region in enumerate(regions)
                for axis in (0, 1)
            ]
        del self._shown[MAX_MAPS:]
        keys = [
            (label, self._scan, config.hash_with(settings.regions[regions[index]]))
            for label, _, index, _ in self._shown
        ]
        self._maps = {
            key: self._maps[key] if key in self._maps else np.full(self._measured.shape, np.nan, np.float32)
            for key in keys
        }
