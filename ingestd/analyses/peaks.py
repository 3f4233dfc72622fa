"""`peaks`: Bragg spots above a sigma-clipped radial background."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from ingestd.analyses.base import Analysis, Output, Plan
from ingestd.analyses.rings import MIN_RING_PIXELS, Rings, distance_from, in_pixels, make_rings
from ingestd.calibration.corrections import Shape
from ingestd.calibration.geometry import Geometry
from ingestd.config.fields import (
    AnalysisSettings,
    Count,
    PerChannel,
    PerChannelFile,
    SettingError,
    for_channel,
)
from ingestd.errors import ConfigError, UserError
from ingestd.results.encoding import Array

if TYPE_CHECKING:
    import pyopencl as cl

    from ingestd.device.feed import Batch, Feed

_RING_GROUP = 32
_OCTETS_PER_ITEM = 4

Coordinate = Annotated[float, Field(ge=-1e6, le=1e6)]
Positive = Annotated[float, Field(gt=0, le=1e9)]


class PeaksSettings(AnalysisSettings):
    poni: PerChannelFile | None = None
    """pyFAI's geometry file. Rings then follow the scattering angle, also on a tilted detector."""
    center: PerChannel[tuple[Coordinate, Coordinate]] | None = None
    """The beam's `[row, column]`, for circular rings. It may lie off the frame."""
    radial_range: tuple[float, float] | None = None
    """Search only in `[lowest, highest]`: q in nm^-1 with `poni`, and pixels with `center`."""
    snr: Positive = 6.0
    """The least signal-to-noise ratio of a spot, over its 3 x 3 central pixels."""
    pixel_snr: Positive = 3.0
    """A pixel is strong when it is more than this many times the noise above its background."""
    min_pixels: Annotated[Count, Field(ge=1)] = 2
    """The least number of strong pixels in a spot's window. 2 turns away most lone hot pixels. Use 1 if spots
    fall on a single pixel.
    """
    radius: Annotated[Count, Field(ge=1, le=16)] = 2
    """A spot's window reaches this many pixels to each side of its maximum."""
    noise_floor: Annotated[float, Field(ge=1e-9, le=1e9)] = 1.0
    """This is added in quadrature to each ring's deviation. Set it to what one photon is worth."""
    min_peaks: Annotated[Count, Field(ge=1, lt=2**31)] = 10
    """A frame with this many spots is a hit."""
    max_peaks: Annotated[Count, Field(ge=1, le=16384)] = 2048
    """The longest list. A frame with more spots keeps the strongest, and is flagged."""
    ring_width: Annotated[float, Field(ge=0.25, le=1e6)] = 1.0
    """A ring's width in pixels. With `poni`, a pixel is the median angle between neighbours."""
    ring_sample: Annotated[Count, Field(ge=MIN_RING_PIXELS, le=4096)] = 512
    """At most this many pixels of a ring measure its background."""
    clip: Annotated[float, Field(ge=2, le=1e9)] = 3.0
    """Pixels more than this many times the noise from their ring's mean leave the background."""
    clip_cycles: Annotated[Count, Field(ge=0, le=100)] = 5
    """How often that clipping is applied, at most."""

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.poni is None and self.center is None:
            raise ValueError("peaks needs the beam's position: give poni, or center: [row, column]")
        if self.poni is not None and self.center is not None:
            raise SettingError("give poni or center, not both", "center")
        if self.radial_range and not self.radial_range[0] < self.radial_range[1]:
            raise SettingError("must be [low, high], with low below high", "radial_range")
        if self.min_pixels > (side := 2 * self.radius + 1) ** 2:
            raise SettingError(f"a window has only {side} x {side} pixels; raise radius", "min_pixels")
        return self


class Peaks(Analysis[PeaksSettings]):
    """The Bragg spots of every frame, and a flag for hits. It needs either `poni` or `center`."""

    Settings = PeaksSettings

    def __init__(self, settings: PeaksSettings) -> None:
        super().__init__(settings)
        files = settings.poni.values() if isinstance(settings.poni, dict) else [settings.poni]
        self._geometries = {file: Geometry(file) for file in files if file}
        for file, geometry in self._geometries.items():
            if settings.radial_range and not geometry.integrator.wavelength:
                raise ConfigError(f"radial_range is in q, which needs a wavelength, and {file} has none")
        # `prepare` is called for one pixel type after another with the same rings, so keep the last rings.
        self._last_rings: tuple[tuple[str, Shape], Rings] | None = None

    def frame_shape(self, channel: str) -> Shape | None:
        return geometry.shape if (geometry := self._geometry(channel)) else None

    def _geometry(self, channel: str) -> Geometry | None:
        file = for_channel(self.settings.poni, channel)
        return self._geometries[file] if file else None

    def _referenced_files(self) -> list[Path]:
        return [file for geometry in self._geometries.values() for file in geometry.referenced_files]

    def prepare(self, feed: Feed) -> Plan:
        key = (feed.channel, feed.shape)
        if self._last_rings is None or self._last_rings[0] != key:
            self._last_rings = key, self.rings(feed.channel, feed.shape, feed.calibration.masked)
        return _PeaksPlan(feed, self.settings, self._last_rings[1])

    def rings(self, channel: str, shape: Shape, masked: NDArray[np.bool_] | None) -> Rings:
        settings = self.settings
        used = np.ones(shape, bool) if masked is None else ~masked
        if geometry := self._geometry(channel):
            geometry.check_frames(f"the detector of {geometry.path}", shape)
            geometry.adopt(shape)
            integrator = geometry.integrator
            angle = integrator.center_array(shape, unit="2th_rad")
            radius = in_pixels(angle)
            radial = (
                4e-9 * np.pi / integrator.wavelength * np.sin(angle / 2) if settings.radial_range else angle
            )
            integrator.reset()
        elif center := for_channel(settings.center, channel):
            radial = radius = distance_from(center, shape)
        else:
            raise UserError(
                f"there is no {'poni' if settings.poni else 'center'} for this channel: "
                "add one, or list under channels those that have one"
            )
        if settings.radial_range:
            used &= (radial >= settings.radial_range[0]) & (radial < settings.radial_range[1])
        return make_rings(radius / settings.ring_width, used & np.isfinite(radius), settings.ring_sample)


class _PeaksPlan(Plan):
    def __init__(self, feed: Feed, settings: PeaksSettings, rings: Rings) -> None:
        # No two spots lie within each other's window, which bounds their number. The unsorted list has room
        # for that many, so it cannot overflow.
        apart = settings.radius + 1
        capacity = -(-feed.shape[0] // apart) * -(-feed.shape[1] // apart)
        self._max_peaks = min(settings.max_peaks, capacity)
        super().__init__({"found": Output(np.int32), "spots": Output(np.float32, (self._max_peaks, 4))})
        self._min_peaks = settings.min_peaks
        self._unit = feed.unit
        self._ring_count = rings.count
        self._search_items = -(-feed.pixel_count // (8 * _OCTETS_PER_ITEM))

        device = feed.device
        self._list_group = device.group_size
        self._ring_group = _RING_GROUP if device.group_size >= _RING_GROUP else 1
        constants: dict[str, Any] = {
            "RING_GROUP": self._ring_group,
            "CHUNKS": -(-settings.ring_sample // (8 * self._ring_group)),
            "LIST_GROUP": self._list_group,
            "STEPS": _OCTETS_PER_ITEM,
        }
        self._clip, self._find, self._keep, self._measure = (
            feed.kernel("peaks.cl", name, **constants)
            for name in ("clip_rings", "find_spots", "keep_strongest", "measure_spots")
        )

        reals = np.array([settings.noise_floor, settings.clip, settings.pixel_snr, settings.snr], np.float32)
        whole = [settings.clip_cycles, settings.min_pixels, settings.radius, rings.count, capacity]
        self._settings = device.upload(np.array([*reals.view(np.uint32), *whole, self._max_peaks], np.uint32))
        padding = (0, -feed.pixel_count % 8)
        self._ring_of = device.upload(np.pad(rings.ring_of.ravel(), padding, constant_values=rings.count - 1))
        self._samples = device.upload(np.pad(rings.samples, (0, 1)))
        self._starts = device.upload(rings.starts)

        entries = (rings.count, capacity, self._max_peaks)
        self.max_frames = max(1, min(feed.max_frames, device.cl.max_mem_alloc_size // (8 * max(entries))))
        self._moments, self._keys, self._kept = (device.allocate(self.max_frames * 8 * n) for n in entries)
        self._thresholds = device.allocate(self.max_frames * 4 * rings.count)

    def enqueue(self, batch: Batch, outputs: Mapping[str, cl.Buffer]) -> None:
        settings, frames, found = self._settings, batch.count, outputs["found"]
        tables = (self._moments, self._thresholds, found)
        group = self._ring_group
        self._clip(
            batch,
            (self._ring_count * group, frames),
            (group, 1),
            settings,
            self._samples,
            self._starts,
            *tables,
        )
        self._find.over(batch, self._search_items, frames, settings, self._ring_of, *tables, self._keys)
        group = self._list_group
        self._keep(batch, (group, frames), (group, 1), settings, found, self._keys, self._kept)
        self._measure.over(
            batch, self._max_peaks, frames, settings, self._ring_of, *tables, self._kept, outputs["spots"]
        )

    def arrays(self, rows: Mapping[str, NDArray[Any]]) -> list[Array]:
        found = rows["found"]
        count = np.minimum(found, self._max_peaks)
        frame, rank = np.nonzero(np.arange(count.max(initial=0)) < count[:, None])
        listed = rows["spots"].reshape(-1, 4).take(frame * self._max_peaks + rank, axis=0)
        row, column, intensity, snr = np.ascontiguousarray(listed.T)
        return [
            Array("count", count),
            Array("found", found),
            Array("hit", found >= self._min_peaks),
            Array("overflow", found > count),
            Array("row", row, unit="pixels", ragged=True),
            Array("column", column, unit="pixels", ragged=True),
            Array("intensity", intensity, unit=self._unit, ragged=True),
            Array("snr", snr, ragged=True),
        ]
