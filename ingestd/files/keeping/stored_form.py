"""Whether frames go to disk as they came, or through the device first."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from ingestd.analyses.drift import DriftPlan
from ingestd.config.files import Files
from ingestd.device.frame_group import FrameGroup
from ingestd.device.reencoder import PHOTONS, Conversion, Reencoder
from ingestd.errors import DeviceError, UserError
from ingestd.formats.events import Frames
from ingestd.pipeline.chains import ChainCache, FrameSpec
from ingestd.pipeline.outcomes import Source
from ingestd.series.series import SeriesInfo

_CACHED_REENCODERS = 4


def stored_source(processed: Source, settings: Files) -> Source:
    """The kind of frame that the files have for frames which the settings suit."""
    return processed._replace(dtype_name=PHOTONS.str) if settings.pixels == "photons" else processed


class Treatment(NamedTuple):
    """What decides the form in which a series' frames are stored."""

    series: SeriesInfo
    chains: ChainCache
    wants_photons: bool


class Reencoders:
    """Those of one writing thread."""

    def __init__(self) -> None:
        self._cache: LRUCache[tuple[object, ...], Reencoder] = LRUCache(_CACHED_REENCODERS)
        self._failure: DeviceError | None = None

    def stored_form(
        self, group: FrameGroup, treatment: Treatment
    ) -> Iterator[tuple[Frames, NDArray[np.uint8]]]:
        """Yield tables of frames, with the bytes that they point into. It may wait for the device."""
        layout = group.frames.layout
        conversion = _conversion(group.frames, treatment) if treatment.wants_photons else None
        if not (conversion or layout.assembly):
            yield group.frames, group.source
            return
        if self._failure:
            raise self._failure
        key = layout.shape, layout.dtype, layout.assembly, conversion and conversion.kind
        try:
            if key not in self._cache:
                self._cache[key] = Reencoder(treatment.chains.device, layout, conversion)
            yield from self._cache[key].encode(group, conversion)
        except DeviceError as error:
            self._failure = error
            raise


def _conversion(frames: Frames, treatment: Treatment) -> Conversion | None:
    """None if the settings do not suit the frames, whose raw words are then better than nothing."""
    chains, spec = (
        treatment.chains,
        FrameSpec.of(treatment.series, frames.channel, frames.layout, frames.high_gain),
    )
    try:
        chain, _ = chains.cached(spec) or chains.get(spec)
    except DeviceError:
        raise
    except UserError:
        return None
    drifts = (step.plan.drifts for step in chain.steps if isinstance(step.plan, DriftPlan))
    return Conversion(chain.feed, chains.rule_for(spec), next(drifts, None))
