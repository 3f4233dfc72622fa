"""Which pixels belong to which region, and their division into blocks."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ingestd.analyses.xpcs.settings import MAX_REGIONS, XpcsSettings
from ingestd.calibration.corrections import Shape, check_shape
from ingestd.calibration.geometry import Geometry
from ingestd.calibration.images import read_image
from ingestd.calibration.poni import quiet_pyfai
from ingestd.config.fields import suggest
from ingestd.errors import ConfigError, UserError
from ingestd.results.encoding import Array

BLOCK_PIXELS = 128
# Blocks are padded to a multiple of this, which is a CPU's vector and a GPU's memory sector.
ALIGNMENT_PIXELS = 8
_PADDING = 0xFFFFFFFF
# The errors come from the scatter among a region's blocks, so a small region gets smaller blocks.
_WANTED_BLOCKS = 32


class LabelledRegions:
    """Regions from an image of labels."""

    geometry = None

    def __init__(self, path: Path) -> None:
        image = read_image(path)
        labels = np.unique(image[image != 0])
        with np.errstate(invalid="ignore"):
            numbers = labels.astype(np.int64)
        if len(bad := labels[(numbers != labels) | (numbers < 0)]):
            raise ConfigError(f"{path} holds {bad[0]:g}; number the regions from 1, and use 0 for none")
        if not 0 < len(labels) <= MAX_REGIONS:
            raise ConfigError(f"{path} has {len(labels)} labels other than 0; it needs 1 to {MAX_REGIONS}")
        self._path = path
        self._region_of = np.where(image != 0, np.searchsorted(labels, image), -1).astype(np.int16)
        self.shape: Shape | None = (image.shape[0], image.shape[1])
        self.axes = [Array("label", numbers, per_frame=False)]

    def region_of(self, shape: Shape) -> NDArray[np.int16]:
        """Each pixel's region, counted from 0, or -1."""
        check_shape(f"labels ({self._path})", self._region_of.shape, shape)
        return self._region_of


class RingRegions:
    """Regions between radial edges. A pixel belongs to the ring that its centre is in."""

    def __init__(self, path: Path, settings: XpcsSettings) -> None:
        from pyFAI.units import RADIAL_UNITS

        if settings.unit not in RADIAL_UNITS:
            raise ConfigError(f"unit: {suggest(settings.unit, RADIAL_UNITS)}")
        self.geometry = Geometry(path)
        self.shape = self.geometry.shape
        self._unit = settings.unit
        self._edges = edges = np.array(settings.edges)
        self.axes = [
            Array("label", np.arange(1, len(edges)), per_frame=False),
            Array("radial", (edges[:-1] + edges[1:]) / 2, per_frame=False, unit=settings.unit),
        ]

    def region_of(self, shape: Shape) -> NDArray[np.int16]:
        """Each pixel's region, counted from 0, or -1."""
        geometry = self.geometry
        geometry.check_frames(f"the detector in {geometry.path}", shape)
        geometry.adopt(shape)
        try:
            with quiet_pyfai():
                radial = geometry.integrator.array_from_unit(shape, "center", self._unit, scale=True)
        except Exception as error:
            raise ConfigError(f"pyFAI cannot compute {self._unit} from {geometry.path}: {error}") from error
        finally:
            geometry.integrator.reset(collect_garbage=False)
        ring = (np.searchsorted(self._edges, radial, side="right") - 1).astype(np.int16)
        ring[ring == len(self._edges) - 1] = -1
        if (ring < 0).all():
            raise UserError(
                f"no pixel lies within edges; {geometry.path} covers "
                f"{np.nanmin(radial):.4g} to {np.nanmax(radial):.4g} in {self._unit}"
            )
        if geometry.gaps is not None:
            ring[geometry.gaps] = -1
        return np.asarray(ring)


@dataclass(frozen=True)
class Blocks:
    """The regions' pixels in row order, cut into blocks. Even an empty region has one."""

    pixels: NDArray[np.uint32]
    """Flat pixel indices, block after block, with padding."""
    starts: NDArray[np.uint32]
    """Where each block begins in `pixels`, and where the last one ends."""
    regions: NDArray[np.intp]
    """Each block's region, ascending."""


def make_blocks(region_of: NDArray[np.int16], region_count: int) -> Blocks:
    flat = region_of.ravel()
    by_region = np.argsort(flat, kind="stable")
    bounds = np.searchsorted(flat[by_region], np.arange(region_count + 1))
    pixels, sizes, regions = [], [], []
    for region, own in enumerate(np.split(by_region, bounds)[1:-1]):
        units = max(1, -(-len(own) // ALIGNMENT_PIXELS))
        count = max(-(-len(own) // BLOCK_PIXELS), min(units, _WANTED_BLOCKS))
        pixels += [own, np.full(units * ALIGNMENT_PIXELS - len(own), _PADDING)]
        sizes.append(np.diff(np.arange(count + 1) * units // count) * ALIGNMENT_PIXELS)
        regions += [region] * count
    starts = np.concatenate([[0], *sizes]).cumsum()
    return Blocks(np.concatenate(pixels).astype(np.uint32), starts.astype(np.uint32), np.array(regions))
