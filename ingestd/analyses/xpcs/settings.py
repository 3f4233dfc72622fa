"""The settings of `xpcs`."""

from itertools import pairwise
from typing import Annotated, Self

from pydantic import Field, FiniteFloat, model_validator

from ingestd.config.fields import AnalysisSettings, Count, PerChannelFile, SettingError

MAX_REGIONS = 4096


class XpcsSettings(AnalysisSettings):
    labels: PerChannelFile | None = None
    """An image with the number of each pixel's region, and 0 for none. There may be 4,096 regions."""
    poni: PerChannelFile | None = None
    """pyFAI's geometry file, for rings in place of `labels`."""
    edges: Annotated[list[FiniteFloat], Field(min_length=2, max_length=MAX_REGIONS + 1)] | None = None
    """With `poni`, the rings' rising limits. A pixel goes by its centre, and a ring includes
    its lower limit.
    """
    unit: str = "q_nm^-1"
    """The unit of `edges`, which is one of pyFAI's radial units."""
    buffers: Annotated[Count, Field(ge=2, le=32)] = 8
    """An even number. The first level has the lags 0 to `buffers` - 1. Each further level averages frames in
    pairs, and adds half as many lags: 8, 10, 12, 14, 16, 20 and so on.
    """
    levels: Annotated[Count, Field(ge=1, le=32)] = 16
    """The longest lag is (`buffers` - 1) x 2^(`levels` - 1) frames."""
    window: Annotated[Count, Field(ge=1, le=1 << 20)] | None = None
    """A frame that is this far behind the highest number so far is too late. Left out, it is as many frames
    as fit in 512 MiB, from 32 to 4,096.
    """

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.labels is None) == (self.poni is None):
            raise ValueError("needs either labels, or poni with edges")
        if self.poni is not None and self.edges is None:
            raise SettingError("needs edges, the limits of the rings, as in edges: [0.1, 0.2, 0.3]", "poni")
        if self.labels is not None and self.edges is not None:
            raise SettingError("goes with poni; with labels, leave it out", "edges")
        if any(low >= high for low, high in pairwise(self.edges or ())):
            raise SettingError("each limit must be above the one before", "edges")
        if self.buffers % 2:
            raise SettingError("must be even, such as 8 or 16", "buffers")
        return self

    def _needs_one_device(self) -> str:
        return "it correlates each frame with those before it, and a worker gets only some of them"
