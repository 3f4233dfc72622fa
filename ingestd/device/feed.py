"""What an analysis is given: the kind of frames to prepare for, and then each batch of them."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyopencl as cl
from numpy.typing import DTypeLike, NDArray

from ingestd.calibration.corrections import Calibration, Shape
from ingestd.calibration.geometry import UNKNOWN_DIMENSIONS, Dimensions
from ingestd.device.context import BuildError, Device, kernel_source
from ingestd.errors import ConfigError

if TYPE_CHECKING:
    from ingestd.device.assembler import Assembler

FRAME_ALIGNMENT = 256
RULE_BYTES = 256

_BATCH_ARGUMENTS = [None] * 4 + [np.uint32] * 4
_ZERO_WORD = np.zeros(1, np.uint32)
_MAX_COMPILER_LINES = 30
_PIXEL_TYPES = {
    "uint8": ("uchar", "0"),
    "uint16": ("ushort", "0"),
    "uint32": ("uint", "0"),
    "int8": ("char", "SCHAR_MIN"),
    "int16": ("short", "SHRT_MIN"),
    "int32": ("int", "INT_MIN"),
    "float32": ("float", "-INFINITY"),
}


def frame_stride(frame_bytes: int) -> int:
    return -(-frame_bytes // FRAME_ALIGNMENT) * FRAME_ALIGNMENT


@dataclass(slots=True)
class Batch:
    """Decoded frames on the device, of one channel. A plug-in's batch is also of one series."""

    queue: cl.CommandQueue
    count: int
    frames: NDArray[np.int64]
    """The frame numbers."""
    arguments: tuple[Any, ...]
    """The kernel arguments for the parameters that the BATCH macro expands to."""
    rows: int = 0
    """How many output rows the plan whose `enqueue` is being called has to fill."""
    last_event: cl.Event | None = None

    def clear(self, buffer: cl.Buffer, size_bytes: int) -> None:
        """Enqueue zeroing the first `size_bytes` of a buffer, rounded up to a multiple of 4."""
        self.last_event = cl.enqueue_fill_buffer(self.queue, buffer, _ZERO_WORD, 0, -(-size_bytes // 4) * 4)


class BatchKernel:
    """A kernel whose first parameter is BATCH."""

    def __init__(
        self, device: Device, kernel: cl.Kernel, arguments: Sequence[DTypeLike | None] | None
    ) -> None:
        further = [None] * (kernel.num_args - len(_BATCH_ARGUMENTS)) if arguments is None else arguments
        if kernel.num_args != len(_BATCH_ARGUMENTS) + len(further):
            raise ConfigError(
                f"kernel {kernel.function_name} does not take BATCH and {len(further)} further parameters"
            )
        # Declaring the scalar types cuts PyOpenCL's cost for a launch from 40 us to 3 us.
        kernel.set_scalar_arg_dtypes([*_BATCH_ARGUMENTS, *further])
        self._kernel = kernel
        limit = kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, device.cl)
        self.max_group_size: int = limit
        self._group = min(256, limit)

    def __call__(
        self, batch: Batch, global_size: tuple[int, ...], local_size: tuple[int, ...], *args: Any
    ) -> None:
        batch.last_event = self._kernel(batch.queue, global_size, local_size, *batch.arguments, *args)

    def over(self, batch: Batch, width: int, height: int, *args: Any) -> None:
        """Launch at least `width` x `height` work-items.

        The width is rounded up to whole work-groups, so the kernel must return early where `get_global_id(0)
        >= width`.
        """
        self(batch, (-(-width // self._group) * self._group, height), (self._group, 1), *args)


@dataclass(frozen=True)
class Feed:
    """Frames of one channel, shape and type, with their corrections."""

    device: Device
    channel: str
    """The channel's name, or empty for the channels that no setting names, which all share one feed."""
    shape: Shape
    dtype: np.dtype[Any]
    max_frames: int
    """The most frames that a batch can have."""
    calibration: Calibration
    flag_values: int
    maps: cl.Buffer
    _assembler: Assembler | None = None
    _announced: Dimensions = UNKNOWN_DIMENSIONS

    @property
    def pixel_count(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def stride_bytes(self) -> int:
        return frame_stride(self.pixel_count * self.dtype.itemsize)

    @property
    def corrected(self) -> bool:
        """Whether a dark, flat or gain applies."""
        calibration = self.calibration
        return not (calibration.dark is None and calibration.flat is None and calibration.gain is None)

    @property
    def exact(self) -> bool:
        """Whether pixel values are integers, so that sums of them can be exact."""
        return self.dtype.kind != "f" and not self.corrected

    @property
    def unit(self) -> str:
        return self.calibration.unit

    def kernel(
        self, file: str, name: str, *, arguments: Sequence[DTypeLike | None] | None = None, **defines: Any
    ) -> BatchKernel:
        """Compile the kernel `name` from one of the files in `kernels/`."""
        return self.kernel_from_source(kernel_source(file), name, arguments=arguments, **defines)

    def kernel_from_source(
        self, source: str, name: str, *, arguments: Sequence[DTypeLike | None] | None = None, **defines: Any
    ) -> BatchKernel:
        """Compile the kernel `name` from `source`, with pixel.cl in front of it and `defines` as macros.

        `arguments` has the type of each parameter after BATCH, None for a buffer; left out, all are buffers.
        """
        raw_type, raw_min = _PIXEL_TYPES[self.dtype.name]
        calibration = self.calibration
        shared = {
            "raw_t": raw_type,
            "RAW_MIN": raw_min,
            "RAW_BYTES": self.dtype.itemsize,
            "PARALLEL_FORM": self.device.parallel_form,
            "EXACT": self.exact,
            "HAS_DARK": calibration.dark is not None,
            "HAS_FLAT": calibration.flat is not None,
            "HAS_GAIN": calibration.gain is not None,
            "HIGH_GAIN": calibration.high_gain,
            "FLAG_VALUES": self.flag_values,
        }
        program = self.device.build(f"{kernel_source('pixel.cl')}\n{source}", shared | defines)
        return BatchKernel(self.device, cl.Kernel(program, name), arguments)

    def user_kernel(
        self,
        source: str,
        name: str,
        *,
        file: Path | str,
        arguments: Sequence[DTypeLike | None] | None = None,
        **defines: Any,
    ) -> BatchKernel:
        """Like `kernel_from_source`, but a compiler error is a ConfigError that points into `file`."""
        located = f"#line 1 {json.dumps(str(file), ensure_ascii=False)}\n{source}\n"
        try:
            return self.kernel_from_source(located, name, arguments=arguments, **defines)
        except BuildError as error:
            raise ConfigError(
                f"{file} does not compile for {self.dtype.name} pixels:\n{_compiler_lines(str(error))}"
            ) from error
        except cl.LogicError as error:
            if error.code != cl.status_code.INVALID_KERNEL_NAME:
                raise
            raise ConfigError(f"{file} has no kernel {name!r}") from error

    def batch(
        self,
        queue: cl.CommandQueue,
        frames: NDArray[np.int64],
        pixels: cl.Buffer,
        status: cl.Buffer,
        validity: cl.Buffer,
    ) -> Batch:
        stride = self.stride_bytes // self.dtype.itemsize
        return Batch(
            queue,
            len(frames),
            frames,
            (pixels, status, validity, self.maps, *self.shape, stride, len(frames)),
        )


def _compiler_lines(report: str) -> str:
    """The compiler's own words, without those that PyOpenCL puts around them."""
    wrapping = ("clBuildProgram failed", "Build on <", "(options: ", "(source saved as ")
    lines = [line for line in report.splitlines() if line.strip() and not line.startswith(wrapping)]
    return "\n".join(lines[:_MAX_COMPILER_LINES]) or report
