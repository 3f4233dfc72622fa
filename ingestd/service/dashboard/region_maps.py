"""Lets the maps of unchanged regions go on filling when a reload has moved another region of their analysis.

Such a reload ends the analysis's summary and begins a new one, which lacks the positions so far.
"""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ingestd.config.scan import Scan
from ingestd.pipeline.processing_config import ProcessingConfig
from ingestd.results.encoding import Array

EarlierMaps = Mapping[tuple[Hashable, str], NDArray[np.float32]]
"""By a region's key and the array's name, with NaN where no frame was."""


class RegionMaps(NamedTuple):
    keys: list[Hashable]
    """For each region, all that its values depend on."""
    earlier: EarlierMaps

    @classmethod
    def of(cls, config: ProcessingConfig, name: str, scan: Scan | None, earlier: EarlierMaps) -> "RegionMaps":
        regions = config.analyses[name].settings.regions.values()
        keys: list[Hashable] = [(scan, config.hash_with(region)) for region in regions]
        return cls(keys, {key: image for key, image in earlier.items() if key[0] in keys})

    def whole(self, arrays: Mapping[str, Array], name: str, region: int) -> NDArray[np.float32]:
        """One region's map in the array `name` of a summary, with what earlier summaries had of it."""
        values, measured = arrays[name].values[region], arrays["measured"].values
        before = self.earlier.get((self.keys[region], name), np.float32(np.nan))
        with np.errstate(over="ignore"):
            now = values.astype(np.float32)
        return np.where(measured if values.ndim == 2 else measured[:, :, None], now, before)

    def for_later(self, arrays: Mapping[str, Array]) -> EarlierMaps:
        names = [name for name in ("sum", "center_of_mass") if name in arrays]
        return {
            (key, name): self.whole(arrays, name, region)
            for region, key in enumerate(self.keys)
            for name in names
        }
