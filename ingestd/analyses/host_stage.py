"""Work that an analysis does on the host, once its rows have all their fields. This is private.

A host stage lives beside the ledgers, so in a cluster it sees the rows of all workers. There is one for each
series and kind of frame, until the series ends or a reload changes its analysis. Its methods run on the
thread that publishes, and must be quick. If one raises, the analysis gives nothing more for that series.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from ingestd.calibration.corrections import Shape
from ingestd.config.scan import Scan
from ingestd.results.encoding import Array

Columns = Mapping[str, NDArray[Any]]
"""`frame`, `time`, and the fields of `input.frame_fields` and `input.streams`, with a value for each row."""


class StageContext(NamedTuple):
    channel: str
    shape: Shape
    expected: int | None
    """How many frames the series announces."""
    metadata: Mapping[str, Any]
    warn: Callable[[str], None]
    """Adds a sentence to the series' warnings, after `analyses.NAME `."""
    scan: Scan | None = None
    """The one that this analysis is to make its maps over."""


class StageSummary(NamedTuple):
    arrays: list[Array]
    header: dict[str, Any]
    """Further keys for the message."""
    warnings: Sequence[str] = ()
    """As for `StageContext.warn`, but given only with the last summary: until then frames may yet come."""


class HostStage(ABC):
    @abstractmethod
    def process(self, columns: Columns, arrays: list[Array]) -> list[Array]:
        """Take one batch's rows, and return the arrays to publish. With none, there is no result message.

        Frames come in any order. What it is given may be shared or read-only, so it must not be modified.
        """

    def summary(self) -> StageSummary | None:
        """What it has gathered so far. It must be able to go on afterwards, without changing these arrays."""
        return None


class HasHostStage(ABC):
    """A mixin for an `Analysis`. Its plan must have outputs, since a stage gets only batches with rows."""

    @abstractmethod
    def _begin_host_stage(self, context: StageContext) -> HostStage | None:
        """None if its settings need no stage."""
