"""All that is compiled and allocated before frames can be processed, and the caches that keep it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from ingestd.analyses.base import Plan, Summary
from ingestd.analyses.registry import runs_users_code
from ingestd.calibration.corrections import Calibration, Shape, check_shape, validity_rule
from ingestd.device.context import BuildError, Device
from ingestd.device.feed import RULE_BYTES, Batch, Feed, frame_stride
from ingestd.errors import ConfigError, DeviceError, UserError
from ingestd.formats.events import Mask
from ingestd.pipeline.processing_config import ProcessingConfig
from ingestd.util.limits import BUFFER_SETS, RESULT_BYTES

MAX_BATCH_FRAMES = 4096
RESULT_ALIGNMENT = 64
CACHED_FEEDS = 8
_CACHED_MASKS = 4
_TRIAL_SHAPE = (64, 64)


class Stage:
    """One analysis's plan, with its output buffers for each buffer set."""

    def __init__(self, name: str, type_name: str, plan: Plan, feed: Feed) -> None:
        self.name = name
        self.type_name = type_name
        self.plan = plan
        row_bytes = sum(output.row_bytes for output in plan.outputs.values())
        self.max_rows = max(
            1, min(plan.max_frames or feed.max_frames, feed.max_frames, RESULT_BYTES // (row_bytes or 1))
        )
        self.result_bytes = self.max_rows * row_bytes + len(plan.outputs) * RESULT_ALIGNMENT
        sizes = {name: output.row_bytes for name, output in plan.outputs.items()}
        sizes |= {"selection": 4} if plan.selects else {}
        self.buffers = [
            {name: feed.device.allocate(self.max_rows * size) for name, size in sizes.items()}
            for _ in range(BUFFER_SETS)
        ]


@dataclass(eq=False)
class Prepared:
    """The analyses of one recipe, ready for one feed."""

    recipe: ProcessingConfig
    feed: Feed
    stages: list[Stage]
    validities: list[tuple[bytes, Mask | None, cl.Buffer]] = field(default_factory=list)

    @property
    def max_frames(self) -> int:
        return min(
            [self.feed.max_frames, *(stage.max_rows for stage in self.stages if not stage.plan.selects)]
        )

    def frames_that_fit(self, frames: NDArray[np.int64]) -> int:
        """How many of these can go into one batch, given the rows that selecting plans have room for."""
        count = len(frames)
        for stage in self.stages:
            if stage.plan.selects and count > stage.max_rows:
                selection = stage.plan.select(frames[:count])
                count = int(selection[stage.max_rows]) if len(selection) > stage.max_rows else count
        return count


@dataclass(eq=False)
class Setup:
    """What one channel of one series is processed with."""

    prepared: Prepared
    validity: cl.Buffer
    summaries: dict[str, Summary]

    @classmethod
    def begin(cls, prepared: Prepared, validity: cl.Buffer) -> Setup:
        summaries = {stage.name: stage.plan.begin_series() for stage in prepared.stages}
        return cls(prepared, validity, {name: summary for name, summary in summaries.items() if summary})

    def enqueue(self, batch: Batch, buffer_set: int, rows: list[int]) -> None:
        for stage, count in zip(self.prepared.stages, rows, strict=True):
            batch.rows = count
            if count:
                stage.plan.enqueue(batch, stage.buffers[buffer_set])
            if summary := self.summaries.get(stage.name):
                summary.enqueue(batch)


@dataclass(frozen=True)
class Request:
    """The frames that a setup is wanted for."""

    channel: str
    shape: Shape
    dtype: np.dtype[Any]
    flags_invalid_pixels: bool = True
    error_value: int | None = None
    mask: Mask | None = None
    made_up: bool = False


class Preparer:
    """Prepares for one recipe. It waits and compiles, so it belongs to one worker thread."""

    def __init__(self, device: Device, recipe: ProcessingConfig, batch_bytes: int) -> None:
        self.recipe = recipe
        self._device = device
        self._batch_bytes = batch_bytes
        self._prepared: dict[tuple[Any, ...], Prepared] = {}
        self._maps: dict[int, cl.Buffer] = {}

    def setup(self, request: Request) -> Setup:
        """Raises UserError where the recipe does not suit these frames."""
        prepared, validity = self.prepare(request)
        return Setup.begin(prepared, validity)

    def prepare(self, request: Request) -> tuple[Prepared, cl.Buffer]:
        channel = self.recipe.channel_class(request.channel)
        calibration = self.recipe.calibration(channel)
        calibration.check_frames(request.shape, request.dtype)
        if request.mask is not None:
            check_shape("the detector's own mask", request.mask.shape, request.shape)
        rule = validity_rule(
            self.recipe.corrections, request.dtype, request.flags_invalid_pixels, request.error_value
        )

        key = (channel, request.shape, request.dtype, len(rule))
        prepared = self._prepared.pop(key, None) or self._plan(channel, request, calibration, rule)
        if len(self._prepared) >= CACHED_FEEDS + 2 * len(self.recipe.channels):
            del self._prepared[next(iter(self._prepared))]
        self._prepared[key] = prepared
        return prepared, self._validity(prepared, rule, request.mask)

    def warm_up(self) -> list[Prepared]:
        """Be ready for the usual pixel types. Without a known shape, that still compiles the kernels."""
        ready = []
        for channel, shape in self.recipe.shapes.items():
            raw_only = self.recipe.calibration(channel).gain is not None
            for dtype in ("uint16",) if raw_only else ("uint16", "uint32"):
                try:
                    ready.append(
                        self.prepare(
                            Request(channel, shape or _TRIAL_SHAPE, np.dtype(dtype), made_up=not shape)
                        )[0]
                    )
                except (ConfigError, DeviceError):
                    raise
                except UserError as error:
                    if shape is not None:
                        raise ConfigError(str(error)) from error
        return ready

    def _plan(self, channel: str, request: Request, calibration: Calibration, rule: NDArray[Any]) -> Prepared:
        if id(calibration) not in self._maps:
            maps = calibration.maps()
            self._maps[id(calibration)] = self._device.upload(
                np.zeros(1, np.float32) if maps is None else maps
            )
        stride = frame_stride(request.shape[0] * request.shape[1] * request.dtype.itemsize)
        max_frames = max(1, min(MAX_BATCH_FRAMES, self._batch_bytes // stride))
        maps_buffer = self._maps[id(calibration)]
        feed = Feed(
            self._device,
            channel,
            request.shape,
            request.dtype,
            max_frames,
            calibration,
            len(rule) - 2,
            maps_buffer,
        )
        stages = []
        for name, analysis in self.recipe.analyses_for(channel).items():
            try:
                stages.append(Stage(name, analysis.settings.type, analysis.prepare(feed), feed))
            except BuildError:
                raise
            except UserError as error:
                raise type(error)(f"analyses.{name}: {error}") from error
        prepared = Prepared(self.recipe, feed, stages)
        self._try_out(prepared, self._validity(prepared, rule, None), request.made_up)
        return prepared

    def _try_out(self, prepared: Prepared, validity: cl.Buffer, made_up: bool) -> None:
        """Run every kernel on a blank frame: drivers leave some compiling and loading to the first launch."""
        device, feed = self._device, prepared.feed
        pixels, status = device.allocate(feed.stride_bytes), device.allocate(4)
        batch = feed.batch(device.side_queue, np.zeros(1, np.int64), pixels, status, validity)
        setup = Setup.begin(prepared, validity)
        # Users' code may rely on the shape that their detector has.
        withheld = {
            name
            for name, one in self.recipe.analyses.items()
            if made_up and runs_users_code(one.settings.type)
        }
        setup.summaries = {name: summary for name, summary in setup.summaries.items() if name not in withheld}
        setup.enqueue(batch, 0, [int(stage.name not in withheld) for stage in prepared.stages])
        device.wait(cl.enqueue_marker(device.side_queue))

    def _validity(self, prepared: Prepared, rule: NDArray[Any], mask: Mask | None) -> cl.Buffer:
        for known_rule, known_mask, buffer in prepared.validities:
            if known_rule == rule.tobytes() and known_mask == mask:
                return buffer
        content = np.zeros(RULE_BYTES + prepared.feed.pixel_count, np.uint8)
        content[: rule.nbytes] = rule.view(np.uint8)
        if mask is not None:
            content[RULE_BYTES:] = mask.unpack()
        if (masked := prepared.feed.calibration.masked) is not None:
            content[RULE_BYTES:] |= masked.ravel()
        buffer = self._device.upload(content)
        kept = max(_CACHED_MASKS, len(self.recipe.channels)) - 1
        prepared.validities = [(rule.tobytes(), mask, buffer), *prepared.validities[:kept]]
        return buffer
