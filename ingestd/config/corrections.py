"""The keys of the configuration's section `corrections`."""

import math
import re
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Discriminator,
    Field,
    Tag,
    field_validator,
    model_validator,
)

from ingestd.config.fields import Count, FilePath, PerChannel, PerChannelFile, Section, SettingError, as_list


def _number(value: object) -> int | float:
    """Integers stay exact, since they are compared with raw pixels."""
    text = str(value).strip()
    for parse in (int, lambda text: int(text, 0), float):
        try:
            number: int | float = parse(text)
        except ValueError:
            continue
        if not (isinstance(number, float) and math.isnan(number)):
            return number
    raise ValueError(f"expected a number, not {value!r}")


def _range_limit(value: object) -> int | float | None:
    if value is None or str(value).lower() in ("none", "null"):
        return None
    limit = _number(value)
    return None if limit in (math.inf, -math.inf) else limit


def _invalid_value(value: object) -> int | float | str:
    if (word := str(value).strip().lower()) in ("min", "max"):
        return word
    try:
        return _number(value)
    except ValueError:
        raise ValueError(f"expected a number, min or max, not {value!r}") from None


def _items(count: int, expected: str) -> BeforeValidator:
    def check(value: object) -> object:
        if not isinstance(value, list | tuple) or len(value) != count:
            raise ValueError(f"expected {expected}")
        return value

    return BeforeValidator(check)


def _non_zero_gain(gain: float) -> float:
    if gain == 0 or not math.isfinite(gain):
        raise ValueError(f"pixels are divided by the gain, so it cannot be {gain}")
    return gain


_ONE_OR_LIST = Discriminator(lambda value: "<list>" if isinstance(value, list | tuple) else "<one>")

RangeLimit = Annotated[int | float | None, BeforeValidator(_range_limit)]
InvalidValue = Annotated[int | float | Literal["min", "max"], BeforeValidator(_invalid_value)]
InvalidValues = Annotated[
    Annotated[Literal["auto"], Tag("<auto>")]
    | Annotated[list[InvalidValue], BeforeValidator(as_list), Tag("<list>")],
    Discriminator(lambda value: "<auto>" if value == "auto" else "<list>"),
]
StageGain = Annotated[float, AfterValidator(_non_zero_gain)]
Pedestal = Annotated[
    Annotated[FilePath, Tag("<one>")]
    | Annotated[list[FilePath], _items(3, "one file, or three: for G0, G1 and G2"), Tag("<list>")],
    _ONE_OR_LIST,
]
Gain = Annotated[
    Annotated[FilePath, Tag("<one>")]
    | Annotated[list[StageGain], _items(3, "a file, or three numbers: for G0, G1 and G2"), Tag("<list>")],
    _ONE_OR_LIST,
]


class Jungfrau(Section):
    """JUNGFRAU's three-gain conversion from raw words to energy or photons."""

    pedestal: PerChannel[Pedestal]
    """The pedestals in ADU: one file with a plane for each gain stage, or three files for G0, G1 and G2."""
    gain: PerChannel[Gain]
    """The gains in ADU per keV: one file with a plane for each stage, or three numbers, typically `[41,
    -1.44, -0.115]`.
    """
    photon_energy: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    """In keV, or with the unit `eV`. With it, pixels are in photons, and without it in keV."""
    high_gain: bool = False
    """The detector runs with HG0 in the place of G0. Frames whose header gives the other mode are dropped,
    since the pedestals may have been taken in either.
    """
    track: Annotated[Count, Field(ge=2, le=1_000_000)] | None = None
    """Follow the drift of G0's pedestal, as an average over this many frames."""

    @field_validator("photon_energy", mode="before")
    @classmethod
    def _in_kev(cls, energy: object) -> object:
        match = re.fullmatch(r"(.*?)\s*(k?)ev", str(energy).strip().lower())
        return energy if match is None else _number(match[1]) / (1 if match[2] else 1000)


class Corrections(Section):
    """What is done to each pixel before any analysis.

    A channel that a map of files leaves out goes without that correction.
    """

    mask: PerChannelFile | None = None
    """An image in which every pixel that is not 0 is bad. It is joined with the stream's own mask."""
    stream_mask: bool = True
    """With `false`, the mask in a start message or a data file is not applied."""
    dark: PerChannelFile | None = None
    """An image that is subtracted."""
    flat: PerChannelFile | None = None
    """An image that is divided by, as in pyFAI. Pixels whose flat is not positive are invalid."""
    valid_range: Annotated[
        tuple[RangeLimit, RangeLimit], _items(2, "[lowest, highest], with null for no limit")
    ] = (None, None)
    """`[lowest, highest]`, with `null` for no limit. Raw values outside it are invalid."""
    invalid_values: InvalidValues = "auto"
    """Raw values that mark a pixel as invalid: a list of up to 60 numbers, `min` and `max` (of the pixel
    type), or `[]` for none. `auto` follows the sender's own flags, and a list turns those off.
    """
    jungfrau: Jungfrau | None = None

    @model_validator(mode="after")
    def _check_range(self) -> Self:
        lowest, highest = self.valid_range
        if lowest is not None and highest is not None and lowest > highest:
            raise SettingError(f"no value lies in this range; write [{highest}, {lowest}]", "valid_range")
        return self
