"""What the configuration says about a user's kernel."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PlainValidator, WithJsonSchema, model_validator

from ingestd.calibration.corrections import Shape
from ingestd.config.fields import (
    AnalysisSettings,
    Count,
    FilePath,
    PerChannelFile,
    Section,
    SettingError,
    as_list,
)
from ingestd.config.quantities import parse_count

_FRAME_EXTENTS = ("rows", "columns", "pixels")
_MAX_EXTENT = 2**31 - 1


def _extent(value: Any) -> int | str:
    if value in _FRAME_EXTENTS:
        return str(value)
    try:
        count = parse_count(value)
    except ValueError:
        count = None
    if not isinstance(count, int) or not 1 <= count <= _MAX_EXTENT:
        raise ValueError(f"expected rows, columns, pixels or a number from 1 to {_MAX_EXTENT}, not {value!r}")
    return count


Extent = Annotated[int | str, PlainValidator(_extent), WithJsonSchema({"type": ["integer", "string"]})]
_Positive = Annotated[Count, Field(ge=1)]


def measure(extent: int | str, shape: Shape) -> int:
    if isinstance(extent, int):
        return extent
    return (shape[0], shape[1], shape[0] * shape[1])[_FRAME_EXTENTS.index(extent)]


class OutputSettings(Section):
    """An array with a row for each frame."""

    shape: Annotated[list[Extent], BeforeValidator(as_list), Field(max_length=8)] = Field(
        default_factory=list
    )
    """The shape of one frame's values, in numbers or the words `rows`, `columns` and `pixels`. Left out,
    there is one value.
    """
    dtype: (
        Literal["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64", "float32"] | None
    ) = None
    """The type is the one that the kernel declares, and is only checked against this."""
    unit: str | None = None
    """The unit to publish with the array."""


class ParameterSettings(Section):
    """A number or a list may stand for `{value: ...}`."""

    value: int | float | Annotated[list[int | float], Field(min_length=1)] | None = None
    """A number or a list of numbers."""
    image: PerChannelFile | None = None
    """An image of the frames' shape, with a value for each pixel."""

    @model_validator(mode="after")
    def _check_one_kind(self) -> Self:
        if (self.value is None) == (self.image is None):
            raise ValueError("expected a number, a list of numbers or {image: FILE}")
        return self


def _spelled_out(given: Any) -> Any:
    if isinstance(given, dict):
        return given
    for item in [] if given is None else as_list(given):
        try:
            float(item)
        except (TypeError, ValueError, OverflowError):
            raise ValueError(
                f"expected a number, a list of numbers or {{image: FILE}}, not {given!r}"
            ) from None
    return {"value": given}


_ParameterValue = Annotated[
    ParameterSettings, BeforeValidator(_spelled_out), WithJsonSchema({"type": ["number", "array", "object"]})
]


class KernelSettings(AnalysisSettings):
    file: FilePath
    """The source, in OpenCL C 1.2. It cannot `#include` other files of yours."""
    kernel: str | None = None
    """The kernel's name, where the file has several."""
    outputs: dict[str, OutputSettings]
    """The arrays that it fills, by the names of the kernel's parameters."""
    parameters: dict[str, _ParameterValue] = Field(default_factory=dict)
    """The values that it reads, by the names of the kernel's parameters."""
    work_items: Extent = "pixels"
    """How many work-items run on each frame: a number, `rows`, `columns` or `pixels`."""
    group_size: _Positive | None = None
    """Work-items in a work-group, for a kernel that uses `local` memory. It must divide `work_items`."""
    frame_shape: tuple[_Positive, _Positive] | None = None
    """The only `[rows, columns]` that the kernel is written for. Frames of another shape are dropped. Set it
    if the kernel has fixed pixel positions or sizes in it.
    """

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        if not self.outputs:
            raise SettingError("is empty; name one, as in histogram: {shape: [16]}", "outputs")
        for name in self.outputs:
            if name in ("frame", "time"):
                raise SettingError("every result has an array of this name; choose another", "outputs", name)
            if name in self.parameters:
                raise SettingError("is the name of an output too", "parameters", name)
        return self
