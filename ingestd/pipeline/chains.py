"""The analyses of a configuration, compiled and allocated for each kind of frame, and cached."""

from __future__ import annotations

import threading
from collections.abc import Callable, MutableMapping
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import pyopencl as cl
from cachetools import LRUCache

from ingestd.analyses.base import Analysis, Plan
from ingestd.analyses.registry import is_plug_in, runs_users_kernels
from ingestd.calibration.assembly import Assembly
from ingestd.calibration.corrections import Calibration, Shape, check_shape
from ingestd.calibration.geometry import UNKNOWN_DIMENSIONS, Dimensions
from ingestd.calibration.validity import SenderFlags, validity_rule
from ingestd.device.assembler import Assembler
from ingestd.device.context import BuildError, Device
from ingestd.device.feed import RULE_BYTES, Feed, frame_stride
from ingestd.device.lone_buffer import LoneBuffer
from ingestd.device.queues import MAX_BATCH_FRAMES, RESULT_ALIGNMENT
from ingestd.errors import ConfigError, DeviceError, UserError
from ingestd.formats.announced import announced_dimensions, sender_flags
from ingestd.formats.events import MAX_CHANNELS, Layout, Mask
from ingestd.pipeline.batch_limit import BatchLimit
from ingestd.pipeline.failures import failure_cause
from ingestd.pipeline.outcomes import Label
from ingestd.pipeline.processing_config import ProcessingConfig
from ingestd.series.series import SeriesInfo
from ingestd.util.limits import BUFFER_SETS, RESULT_BYTES

CACHED_CHAINS = 8
_CACHED_MASKS = 4
_CACHED_RULES = 16
# A larger row takes longer to copy than a call of its own.
_LONE_ROW_BYTES = 256 << 10
# Kernels are compiled for a pixel type and not for a shape, so any shape will do to compile them early.
_TRIAL_SHAPE = (64, 64)


class FrameSpec(NamedTuple):
    """All that decides how frames are processed, apart from the configuration."""

    channel: str
    shape: Shape
    dtype: np.dtype[Any]
    flags: SenderFlags = SenderFlags(marks_bad_pixels=True)
    mask: Mask | None = None
    high_gain: bool | None = None
    assembly: Assembly | None = None
    announced: Dimensions = UNKNOWN_DIMENSIONS

    @classmethod
    def of(cls, series: SeriesInfo, channel: str, layout: Layout, high_gain: bool | None = None) -> FrameSpec:
        metadata, mask = (
            (series.start.metadata, series.start.mask_for(channel)) if series.start else ({}, None)
        )
        flags = sender_flags(series.key.family, metadata, layout)
        assembly = layout.assembly or (series.start.assembly if series.start else None)
        announced = announced_dimensions(series.key.family, metadata)
        return cls(channel, layout.shape, layout.dtype, flags, mask, high_gain, assembly, announced)

    def misfit_under(self, config: ProcessingConfig) -> UserError | None:
        return config.misfit(self.channel, self.shape, self.dtype, self.assembly)


class _ChainKey(NamedTuple):
    channel_class: str
    shape: Shape
    dtype: np.dtype[Any]
    flag_count: int
    assembly: Assembly | None
    announced: Dimensions


class Step:
    """One analysis's plan, with its output buffers for each buffer set."""

    def __init__(self, name: str, type_name: str, plan: Plan, feed: Feed) -> None:
        self.name = name
        self.label = Label(name, type_name, plan.header)
        self.is_plug_in = is_plug_in(type_name)
        self.plan = plan
        self.downloads = {name: (output.dtype, output.shape) for name, output in plan.outputs.items()}
        row_bytes = sum(output.row_bytes for output in plan.outputs.values())
        self.max_rows = max(
            1, min(plan.max_frames or feed.max_frames, feed.max_frames, RESULT_BYTES // (row_bytes or 1))
        )
        self.result_bytes = self.max_rows * row_bytes + len(plan.outputs) * RESULT_ALIGNMENT
        # A plug-in may rely on buffers of the usual size.
        self.joins_lone_buffer = not (self.is_plug_in or plan.selects) and row_bytes <= _LONE_ROW_BYTES
        sizes = {name: output.row_bytes for name, output in plan.outputs.items()}
        sizes |= {"selection": 4} if plan.selects else {}
        self.buffers = [
            {name: feed.device.allocate(self.max_rows * size) for name, size in sizes.items()}
            for _ in range(BUFFER_SETS)
        ]


@dataclass(eq=False)
class Chain:
    """The steps that run on frames of one feed."""

    feed: Feed
    steps: list[Step]
    failures: dict[str, str]
    """Why analyses have no step, by their names."""
    limit: BatchLimit
    validities: LRUCache[tuple[Any, ...], cl.Buffer]
    """The buffers that tell kernels which pixels are valid. Series differ in them by their masks."""
    lone_buffer: LoneBuffer = field(init=False)


class ChainCache:
    """The chains of one configuration.

    Any thread may use it. `get` compiles and waits, and `cached` never does.
    """

    def __init__(
        self,
        device: Device,
        config: ProcessingConfig,
        batch_bytes: int,
        steps: MutableMapping[tuple[Any, ...], Step],
        reserve: Callable[[int, list[int]], None],
    ) -> None:
        """`steps` is shared with other configurations, so that an unchanged analysis keeps its plan.

        `reserve` makes room on the device for a frame's bytes, and for each step's results.
        """
        self.config = config
        self.device = device
        self._batch_bytes = batch_bytes
        self._steps = steps
        self._reserve = reserve
        self._lock = threading.Lock()
        self._building = threading.Lock()
        # A chain that tracks pedestals must not be pushed out, or it would forget their drift.
        channel_count = MAX_CHANNELS if config.tracks_pedestals else len(config.channels)
        self._chains: LRUCache[_ChainKey, Chain] = LRUCache(CACHED_CHAINS + 2 * channel_count)
        self._maps: WeakKeyDictionary[Calibration, cl.Buffer] = WeakKeyDictionary()
        self._rule = lru_cache(_CACHED_RULES)(partial(validity_rule, config.corrections))

    def cached(self, spec: FrameSpec) -> tuple[Chain, cl.Buffer] | None:
        """What `get` would return, if that needs no work."""
        key, rule = self._key(spec)
        with self._lock:
            chain = self._chains.get(key)
            validity = chain and chain.validities.get((rule, self._mask(spec)))
        return (
            (chain, validity) if chain and validity and chain.feed.calibration.suits(spec.high_gain) else None
        )

    def get(
        self, spec: FrameSpec, *, strict: bool = False, is_trial: bool = False
    ) -> tuple[Chain, cl.Buffer]:
        """The chain and the validity buffer for these frames. Raises UserError if they do not suit.

        An analysis that raises anything else is left out of the chain, unless `strict` is set.
        """
        key, rule = self._key(spec)
        calibration = self.config.calibration(spec.channel, spec.assembly)
        calibration.check_frames(spec.shape, spec.dtype, spec.high_gain)
        if mask := self._mask(spec):
            check_shape("the detector's own mask", mask.shape, spec.shape)
        with self._building:
            with self._lock:
                chain = self._chains.get(key)
            if chain is None:
                chain = self._build(key, rule, strict=strict, is_trial=is_trial)
                with self._lock:
                    self._chains[key] = chain
        return chain, self._validity(chain, rule, mask)

    def rule_for(self, spec: FrameSpec) -> bytes:
        """Which values are valid, as the kernels read it."""
        return self._key(spec)[1]

    def warm_up(self) -> None:
        """Get ready for the usual pixel types. Where no file gives the shape, that still compiles kernels."""
        for channel, shape in self.config.shapes.items():
            assembly = self.config.likely_assembly
            for dtype in (
                ("uint16",) if self.config.corrections.jungfrau or assembly else ("uint16", "uint32")
            ):
                flags = SenderFlags(marks_bad_pixels=not assembly, is_assembled=bool(assembly))
                spec = FrameSpec(channel, shape or _TRIAL_SHAPE, np.dtype(dtype), flags, assembly=assembly)
                try:
                    self.get(spec, strict=True, is_trial=not shape)
                except (ConfigError, DeviceError):
                    raise
                except UserError as error:
                    if shape is not None:
                        raise ConfigError(str(error)) from error

    def anticipate(self, spec: FrameSpec) -> None:
        """Get ready for frames that a start message announces.

        Memory is never allocated on that message's word alone. Unless the shape is known from files or from
        earlier frames, the kernels are only compiled.
        """
        with self._lock:
            is_known = self._key(spec)[0] in self._chains
        if is_known or spec.shape == self.config.shapes.get(self.config.channel_class(spec.channel)):
            self.get(spec)
        else:
            self.get(spec._replace(shape=_TRIAL_SHAPE, mask=None), is_trial=True)

    def _key(self, spec: FrameSpec) -> tuple[_ChainKey, bytes]:
        """The key of the chain, and the rule for valid values as the kernels read it."""
        rule = self._rule(spec.dtype, spec.flags)
        channel_class = self.config.channel_class(spec.channel)
        announced = spec.announced.only(self.config.from_stream)
        key = _ChainKey(channel_class, spec.shape, spec.dtype, rule.flag_count, spec.assembly, announced)
        return key, rule.content

    def _mask(self, spec: FrameSpec) -> Mask | None:
        return spec.mask if self.config.corrections.stream_mask else None

    def _build(self, key: _ChainKey, rule: bytes, *, strict: bool, is_trial: bool) -> Chain:
        device, config, feed = self.device, self.config, self._feed(key)
        analyses = config.analyses_to_run(feed.channel, feed.dtype)
        # Nothing is known of the speed of users' code until it has run.
        is_untimed = any(runs_users_kernels(analysis.settings.type) for analysis in analyses.values())
        limit = BatchLimit(device.timeout_s, 1 if is_untimed else feed.max_frames)
        chain = Chain(feed, [], {}, limit, LRUCache(max(_CACHED_MASKS, len(config.channels))))
        blank = device.allocate(feed.stride_bytes), device.allocate(4), self._validity(chain, rule, None)
        for name, analysis in analyses.items():
            own_key = key._replace(announced=key.announced.only(analysis._from_stream()))
            step_key = (name, config.analysis_hashes[name], *own_key)
            try:
                step = self._steps.get(step_key) or self._new_step(name, analysis, feed, blank, is_trial)
            except (BuildError, MemoryError, cl.MemoryError):
                raise
            except UserError as error:
                raise type(error)(f"analyses.{name}: {error}") from error
            except Exception as error:
                if strict:
                    raise
                chain.failures[name] = failure_cause(error)
            else:
                self._steps[step_key] = step
                chain.steps.append(step)
        chain.lone_buffer = lone = LoneBuffer(
            device, {step.name: step.downloads for step in chain.steps if step.joins_lone_buffer}
        )
        self._reserve(feed.stride_bytes, [lone.size_bytes, *(step.result_bytes for step in chain.steps)])
        return chain

    def _feed(self, key: _ChainKey) -> Feed:
        channel, shape, dtype, flag_count, assembly, announced = key
        device, calibration = self.device, self.config.calibration(channel, assembly)
        if calibration not in self._maps:
            maps = calibration.maps()
            self._maps[calibration] = device.upload(np.zeros(1, np.float32) if maps is None else maps)
        stride = frame_stride(shape[0] * shape[1] * dtype.itemsize)
        max_frames = max(1, min(MAX_BATCH_FRAMES, self._batch_bytes // stride))
        assembler = Assembler(device, assembly) if assembly and self.config.is_live else None
        on_device = self._maps[calibration], assembler
        return Feed(device, channel, shape, dtype, max_frames, calibration, flag_count, *on_device, announced)

    def _new_step(
        self, name: str, analysis: Analysis[Any], feed: Feed, blank: tuple[cl.Buffer, ...], is_trial: bool
    ) -> Step:
        """Prepare an analysis, and run it on a blank frame: drivers finish compiling at the first launch."""
        step = Step(name, analysis.settings.type, analysis.prepare(feed), feed)
        summary = step.plan.begin_series()
        # Users' code may rely on the shape that their detector has.
        if not (is_trial and runs_users_kernels(analysis.settings.type)):
            batch = feed.batch(self.device.side_queue, np.zeros(1, np.int64), *blank)
            batch.rows = 1
            step.plan.enqueue(batch, step.buffers[0])
            if summary:
                summary.enqueue(batch)
            self.device.wait(cl.enqueue_marker(batch.queue))
        return step

    def _validity(self, chain: Chain, rule: bytes, mask: Mask | None) -> cl.Buffer:
        with self._lock:
            if buffer := chain.validities.get((rule, mask)):
                return buffer
        content = np.zeros(RULE_BYTES + chain.feed.pixel_count, np.uint8)
        content[: len(rule)] = np.frombuffer(rule, np.uint8)
        if mask is not None:
            content[RULE_BYTES:] = mask.unpack()
        if (masked := chain.feed.calibration.masked) is not None:
            content[RULE_BYTES:] |= masked.ravel()
        buffer = self.device.upload(content)
        with self._lock:
            chain.validities[rule, mask] = buffer
        return buffer
