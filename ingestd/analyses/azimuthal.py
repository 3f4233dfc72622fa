"""`azimuthal`: I(q) and its errors, from pyFAI's matrix applied on the device."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ingestd.analyses import tiling
from ingestd.analyses.azimuthal_background import read_background
from ingestd.analyses.azimuthal_curves import BIN_SUMS, CurveSettings, CurveStage
from ingestd.analyses.azimuthal_matrix import Matrix, MatrixBuilder, dark_adds_variance
from ingestd.analyses.base import Analysis, Output, Plan
from ingestd.analyses.host_stage import HasHostStage, HostStage, StageContext
from ingestd.calibration.geometry import Geometry
from ingestd.config.fields import file_for
from ingestd.errors import UserError
from ingestd.results.encoding import Array

if TYPE_CHECKING:
    import pyopencl as cl

    from ingestd.device.context import Device
    from ingestd.device.feed import Batch, Feed

# The scratch buffer for the runs' sums may take this much, or half the size of a batch's frames if that is
# more. Only very fine bins exceed the limit, and they then get smaller batches.
_SCRATCH_BYTES = 32 << 20
_RUN_SUM_BYTES = 16
_CPU_PATCH_SEGMENTS = 256
# On a CPU, starting a work-group costs more than adding up one of a cake's small bins.
_CPU_GROUP_BINS = 64
_GROUPS_PER_COMPUTE_UNIT = 16
_RUNS_PER_TEAM_MEMBER = 4


class Azimuthal(Analysis[CurveSettings], HasHostStage):
    """I(q) with errors for every frame, from a geometry calibrated with pyFAI."""

    Settings = CurveSettings

    def __init__(self, settings: CurveSettings) -> None:
        super().__init__(settings)
        paths = settings.poni.values() if isinstance(settings.poni, dict) else [settings.poni]
        self._builders = {path: MatrixBuilder(path, settings) for path in paths}
        background = settings.background
        self._background = read_background(background.file, settings.normalization) if background else None
        # Weak references, so that a matrix's device memory is freed with the last plan that uses it.
        self._uploaded: weakref.WeakValueDictionary[Any, _DeviceMatrix] = weakref.WeakValueDictionary()

    def frame_shape(self, channel: str) -> tuple[int, int] | None:
        return geometry.shape if (geometry := self._geometry(channel)) else None

    def _geometry(self, channel: str) -> Geometry | None:
        path = file_for(self.settings.poni, channel)
        return None if path is None else self._builders[path].geometry

    def _from_stream(self) -> Collection[str]:
        return self.settings.from_stream

    def _referenced_files(self) -> list[Path]:
        return [file for builder in self._builders.values() for file in builder.geometry.referenced_files]

    def prepare(self, feed: Feed) -> Plan:
        if (path := file_for(self.settings.poni, feed.channel)) is None:
            raise UserError("poni has no file for this channel; add one, or list the others under channels")
        builder = self._builders[path]
        builder.geometry.check_frames(f"the detector in {path}", feed.shape)
        # Compile before building the matrix. At start-up this may run for a made-up shape that has no pixel
        # in the ranges. Building the matrix then raises, but the kernels are already cached.
        kernels = _Kernels(feed)
        announced = feed._announced.only(self.settings.from_stream)
        key = (feed.device, path, feed.shape, feed.calibration, announced)
        if (matrix := self._uploaded.get(key)) is None:
            built = builder.moved(announced).matrix(
                feed.shape, feed.calibration.mask, _patch_segments(feed.device)
            )
            matrix = self._uploaded[key] = _DeviceMatrix(feed, built)
        if self._background:
            # Only to refuse another axis before the first frame.
            self._background.curve(
                feed.channel, matrix.radial, matrix.azimuth if self.settings.sectors else None
            )
        plan = _AzimuthalPlan(feed, self.settings, kernels, matrix)
        plan.header |= {name: value for name, value in announced._asdict().items() if value}
        return plan

    def _begin_host_stage(self, context: StageContext) -> HostStage | None:
        is_needed = self.settings.changes_curves or self.settings.average or self.settings.maps
        return CurveStage(self.settings, self._background, context) if is_needed else None


def _patch_segments(device: Device) -> int:
    return device.group_size if device.parallel_form else _CPU_PATCH_SEGMENTS


class _Kernels:
    def __init__(self, feed: Feed) -> None:
        defines = {
            "GROUP": feed.device.group_size,
            "TILE_COLUMNS": tiling.TILE_COLUMNS,
            "MAX_TILE_ROWS": tiling.max_tile_rows(_patch_segments(feed.device)),
            "PITCH": tiling.PITCH,
        }
        self.sum_runs = feed.kernel(
            "azimuthal.cl",
            "sum_runs",
            arguments=[*[None] * 6, np.uint32, *[np.float32] * 2, np.uint32],
            **defines,
        )
        self.sum_bins = feed.kernel(
            "azimuthal.cl", "sum_bins", arguments=[*[None] * 6, *[np.uint32] * 3], **defines
        )


class _DeviceMatrix:
    """The tiled matrix in device buffers. The plans for all pixel types share it."""

    def __init__(self, feed: Feed, matrix: Matrix) -> None:
        tiled, flat, upload = matrix.tiled, feed.calibration.flat, feed.device.upload
        with np.errstate(invalid="ignore"):
            norms = tiled.weights_times(matrix.normalization if flat is None else matrix.normalization * flat)
        self.by_patch = [
            upload(array) for array in (tiled.patches, tiled.run_starts, tiled.offsets, tiled.weights, norms)
        ]
        self.by_bin = [upload(tiled.bin_starts), upload(tiled.bin_runs)]
        self.patches, self.runs, self.bins = (
            len(tiled.patches),
            len(tiled.bin_runs),
            len(tiled.bin_starts) - 1,
        )
        self.radial, self.azimuth = matrix.radial, matrix.azimuth


class _AzimuthalPlan(Plan):
    def __init__(self, feed: Feed, settings: CurveSettings, kernels: _Kernels, matrix: _DeviceMatrix) -> None:
        shape = (settings.sectors, settings.bins) if settings.sectors else (settings.bins,)
        frame_bytes = matrix.runs * _RUN_SUM_BYTES
        scratch_bytes = max(_SCRATCH_BYTES, feed.max_frames * feed.stride_bytes // 2)
        max_frames = max(1, min(feed.max_frames, scratch_bytes // frame_bytes))
        outputs = {name: Output(np.float32, shape, feed.unit) for name in ("intensity", "sigma")}
        if settings.average:
            outputs[BIN_SUMS] = Output(np.float32, (3, *shape))
        super().__init__(outputs, max_frames=max_frames)
        self.matrix = matrix
        self._kernels = kernels
        self._sums = feed.device.allocate(max_frames * frame_bytes)
        self._least_variance = 1.0 if settings.errors == "poisson" else 0.0
        self._dark_variance = 1.0 if dark_adds_variance(settings) else 0.0
        self._axes = [Array("radial", matrix.radial, per_frame=False, unit=settings.unit)]
        if settings.sectors:
            self._axes.append(Array("azimuth", matrix.azimuth, per_frame=False, unit="deg"))

        self._group = self._bins_group = feed.device.group_size
        if not feed.device.parallel_form:
            self._bins_group = min(_CPU_GROUP_BINS, kernels.sum_bins.max_group_size)
        # Small frames have too few patches to fill the device, so a batch's frames are also divided among
        # work-groups.
        self._batch_parts = -(-feed.device.cl.max_compute_units * _GROUPS_PER_COMPUTE_UNIT // matrix.patches)
        self._team = min(
            self._group, 1 << (matrix.runs // (matrix.bins * _RUNS_PER_TEAM_MEMBER)).bit_length()
        )

    def enqueue(self, batch: Batch, outputs: Mapping[str, cl.Buffer]) -> None:
        matrix, group, bins_group = self.matrix, self._group, self._bins_group
        frames_per_group = -(-batch.count // self._batch_parts)
        self._kernels.sum_runs(
            batch,
            (matrix.patches * group, -(-batch.count // frames_per_group)),
            (group, 1),
            *matrix.by_patch,
            self._sums,
            matrix.runs,
            self._least_variance,
            self._dark_variance,
            frames_per_group,
        )
        self._kernels.sum_bins(
            batch,
            (-(-matrix.bins * self._team // bins_group) * bins_group, batch.count),
            (bins_group, 1),
            *matrix.by_bin,
            self._sums,
            outputs["intensity"],
            outputs["sigma"],
            outputs.get(BIN_SUMS),
            matrix.runs,
            matrix.bins,
            self._team,
        )

    def arrays(self, rows: Mapping[str, NDArray[Any]]) -> list[Array]:
        return [*super().arrays(rows), *self._axes]
