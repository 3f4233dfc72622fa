"""`kernel`: a user's OpenCL file, whose parameters are filled by name from the configuration."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ingestd.analyses.base import Analysis, Output, Plan
from ingestd.analyses.kernel_settings import KernelSettings, ParameterSettings, measure
from ingestd.analyses.kernel_signature import DTYPES, KernelFile, Parameter
from ingestd.calibration.corrections import Shape, check_shape
from ingestd.calibration.images import read_image
from ingestd.config.fields import file_for, suggest
from ingestd.config.quantities import format_size
from ingestd.config.text import read_text
from ingestd.errors import ConfigError, UserError

if TYPE_CHECKING:
    import pyopencl as cl

    from ingestd.device.feed import Batch, BatchKernel, Feed

MAX_ROW_BYTES = 1 << 30
_MAX_AUTOMATIC_GROUP = 256


class UserKernel(Analysis[KernelSettings]):
    """What your own OpenCL kernel computes for each frame."""

    Settings = KernelSettings

    def __init__(self, settings: KernelSettings) -> None:
        super().__init__(settings)
        self._source = read_text(settings.file)
        file = KernelFile(settings.file, self._source)
        self._name = _kernel_name(file, settings)
        self._parameters = {parameter.name: parameter for parameter in file.parameters(self._name)}
        self._check_names(file.place(self._name))
        for name, output in settings.outputs.items():
            _check_output(self._parameters[name], output.dtype)
        self._values = {
            name: _read_values(self._parameters[name], given) for name, given in settings.parameters.items()
        }

    def frame_shape(self, channel: str) -> Shape | None:
        shapes = {"frame_shape": self.settings.frame_shape} if self.settings.frame_shape else {}
        for name, given in self.settings.parameters.items():
            if file := file_for(given.image, channel):
                shapes[f"parameters.{name}"] = self._values[name][file].shape[:2]
        if len(set(shapes.values())) > 1:
            listed = ", ".join(f"{what} is {rows} x {columns}" for what, (rows, columns) in shapes.items())
            raise ConfigError(f"the shapes given for {self.settings.file} differ: {listed}")
        return next(iter(shapes.values()), None)

    def prepare(self, feed: Feed) -> Plan:
        settings = self.settings
        types = [None if p.is_pointer else np.dtype(DTYPES[p.type]) for p in self._parameters.values()]
        kernel = feed.user_kernel(self._source, self._name, file=settings.file, arguments=types)
        if settings.frame_shape:
            check_shape("frame_shape", settings.frame_shape, feed.shape)
        arguments = {
            name: self._argument(name, feed) if name in settings.parameters else None
            for name in self._parameters
        }
        width = measure(settings.work_items, feed.shape)
        group = _group_size(kernel, width, settings.group_size)
        return _UserKernelPlan(self._outputs(feed.shape), kernel, arguments, width, group)

    def _check_names(self, place: str) -> None:
        given = dict.fromkeys(self.settings.outputs, "outputs")
        given |= dict.fromkeys(self.settings.parameters, "parameters")
        for name, section in given.items():
            if name not in self._parameters:
                remedy = suggest(name, self._parameters) if self._parameters else "add it after BATCH"
                raise ConfigError(f"{section}.{name} is not a parameter of {self._name} at {place}; {remedy}")
        for name, parameter in self._parameters.items():
            if name not in given:
                section = "outputs" if parameter.is_writable else "parameters"
                raise ConfigError(f"{parameter.place}: {self._name} takes `{name}`; add it under `{section}`")

    def _outputs(self, frame_shape: Shape) -> dict[str, Output]:
        outputs = {}
        for name, given in self.settings.outputs.items():
            dtype = np.dtype(DTYPES[self._parameters[name].type])
            shape = tuple(measure(extent, frame_shape) for extent in given.shape)
            if math.prod(shape) * dtype.itemsize > MAX_ROW_BYTES:
                raise ConfigError(
                    f"outputs.{name}, of shape {list(shape)}, takes over {format_size(MAX_ROW_BYTES)} a frame"
                )
            outputs[name] = Output(dtype, shape, given.unit)
        return outputs

    def _argument(self, name: str, feed: Feed) -> Any:
        image = self.settings.parameters[name].image
        file = file_for(image, feed.channel)
        if image and not file:
            raise UserError(f"parameters.{name} has no image for this channel; add one, or set `channels`")
        values = self._values[name][file]
        if file:
            check_shape(f"parameters.{name} ({file})", values.shape, feed.shape)
        return feed.device.upload(values) if values.ndim else values.item()


class _UserKernelPlan(Plan):
    def __init__(
        self,
        outputs: dict[str, Output],
        kernel: BatchKernel,
        arguments: dict[str, Any],
        width: int,
        group: int,
    ) -> None:
        """`arguments` is in the kernel's order, with None for an output."""
        super().__init__(outputs)
        self._kernel = kernel
        self._arguments = arguments
        self._width = width
        self._group = group
        self._row_bytes = {name: output.row_bytes for name, output in outputs.items()}

    def enqueue(self, batch: Batch, outputs: Mapping[str, cl.Buffer]) -> None:
        for name, row_bytes in self._row_bytes.items():
            batch.clear(outputs[name], batch.count * row_bytes)
        arguments = [outputs[name] if value is None else value for name, value in self._arguments.items()]
        self._kernel(batch, (self._width, batch.count), (self._group, 1), *arguments)


def _kernel_name(file: KernelFile, settings: KernelSettings) -> str:
    if not file.names:
        raise ConfigError(f"{settings.file} has no kernel; write one as `kernel void name(BATCH, ...)`")
    if settings.kernel is None and len(file.names) > 1:
        raise ConfigError(
            f"{settings.file} has the kernels {', '.join(file.names)}; choose one with `kernel`"
        )
    name = settings.kernel or file.names[0]
    if name not in file.names:
        raise ConfigError(f"{settings.file} has no kernel {name!r}; {suggest(name, file.names)}")
    return name


def _check_output(parameter: Parameter, dtype: str | None) -> None:
    name, place = parameter.name, parameter.place
    if not parameter.is_writable:
        raise ConfigError(f"{place}: `{name}` is an output, so declare it `global {parameter.type} *{name}`")
    if dtype not in (None, DTYPES[parameter.type]):
        raise ConfigError(
            f"{place}: `{name}` is {parameter.type}, which is {DTYPES[parameter.type]}, "
            f"but outputs.{name}.dtype is {dtype}"
        )


def _read_values(parameter: Parameter, given: ParameterSettings) -> dict[Path | None, NDArray[Any]]:
    """The parameter's values, converted to its type.

    The key is an image's path, or None for inline values.
    """
    name, place = parameter.name, parameter.place
    if given.image or isinstance(given.value, list):
        # An array must be read-only: all batches and series share its buffer, so a kernel that wrote to it
        # would spoil later results.
        if parameter.is_writable or not parameter.is_pointer:
            raise ConfigError(
                f"{place}: parameters.{name} is an array, so declare it "
                f"`global const {parameter.type} *{name}`"
            )
    elif parameter.is_pointer:
        raise ConfigError(f"{place}: `{name}` is a pointer, but parameters.{name} is one number, not a list")
    if given.image is None:
        return {None: _converted(np.array(given.value), parameter)}
    files = given.image.values() if isinstance(given.image, dict) else [given.image]
    return {file: _converted(read_image(file), parameter) for file in files}


def _converted(values: NDArray[Any], parameter: Parameter) -> NDArray[Any]:
    dtype = np.dtype(DTYPES[parameter.type])
    if values.dtype == object:  # integers beyond 64 bits
        values = values.astype(np.float64)
    with np.errstate(invalid="ignore", over="ignore"):
        converted = values.astype(dtype)
    changed = np.isfinite(converted) != np.isfinite(values) if dtype.kind == "f" else converted != values
    if changed.any():
        raise ConfigError(
            f"{parameter.place}: `{parameter.name}` is {parameter.type}, which cannot hold "
            f"{values[changed][0]} from parameters.{parameter.name}"
        )
    return converted


def _group_size(kernel: BatchKernel, width: int, wanted: int | None) -> int:
    """Choose a work-group size that divides `width`, so that the user's kernel needs no bounds check."""
    if wanted is None:
        largest = min(_MAX_AUTOMATIC_GROUP, kernel.max_group_size)
        return next(size for size in range(largest, 0, -1) if width % size == 0)
    if wanted > kernel.max_group_size:
        raise ConfigError(
            f"group_size is {wanted}, and the device allows this kernel {kernel.max_group_size}"
        )
    if width % wanted:
        raise UserError(f"group_size {wanted} does not divide the {width} work-items of a frame")
    return wanted
