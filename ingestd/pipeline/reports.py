"""What there is to publish about a series, and the messages that say it. See docs/results.md."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ingestd.formats.events import SentTables
from ingestd.pipeline.outcomes import Label, Processed, Rows, Summarised
from ingestd.pipeline.preparation import Preparation
from ingestd.pipeline.processing_config import ProcessingConfig
from ingestd.results.encoding import Array
from ingestd.series.series import Series
from ingestd.util.version import installed_versions

Content = tuple[str, dict[str, Any], list[Array] | None]
"""A message's topic, its header without the keys that the sender adds, and its arrays."""


class StartReport(NamedTuple):
    series: Series
    config: ProcessingConfig
    preparation: Preparation | None
    frames: str
    """Which of its frames are kept, as in `output.files.frames`."""
    tables: SentTables

    def messages(self) -> Iterator[Content]:
        start = self.series.start
        own = {
            "expected": start.expected if start else None,
            "metadata": self.series.metadata,
            "versions": installed_versions(),
            "prepared": self.preparation and self.preparation.describe(),
        }
        yield "start", _series_header(self) | self.config.description | own, None


class BatchReport(NamedTuple):
    series: Series
    config: ProcessingConfig
    batch: Processed

    def messages(self) -> Iterator[Content]:
        for label, columns, arrays in self.batch.results:
            header = _analysis_header(self, label, self.batch.source.channel)
            yield f"result/{label.name}/", header, columns + arrays


class FunctionReport(NamedTuple):
    """Rows of a `python` analysis, which come later than their batch."""

    series: Series
    config: ProcessingConfig
    channel: str
    rows: Rows

    def messages(self) -> Iterator[Content]:
        label, columns, arrays = self.rows
        yield f"result/{label.name}/", _analysis_header(self, label, self.channel), columns + arrays


class SummaryReport(NamedTuple):
    series: Series
    config: ProcessingConfig
    summary: Summarised

    def messages(self) -> Iterator[Content]:
        summary = self.summary
        header = _analysis_header(self, summary.label, summary.source.channel)
        header |= {"frames": summary.frames, "partial": summary.partial, "lost_frames": summary.lost_frames}
        yield f"summary/{summary.label.name}/", header, summary.arrays


class ProgressReport(NamedTuple):
    """A summary as it stands while its series runs."""

    series: Series
    config: ProcessingConfig
    summary: Summarised

    def messages(self) -> Iterator[Content]:
        summary = self.summary
        header = _analysis_header(self, summary.label, summary.source.channel) | {"frames": summary.frames}
        yield f"progress/{summary.label.name}/", header, summary.arrays


class EndReport(NamedTuple):
    series: Series
    config: ProcessingConfig
    ledger: dict[str, Any]
    reloads: list[dict[str, Any]]
    """The description of each configuration that it has had after its first."""

    def messages(self) -> Iterator[Content]:
        own = {"warnings": self.series.warnings, "reloads": self.reloads}
        yield "end", _series_header(self) | self.ledger | own, None


class UndecodableReport(NamedTuple):
    """For `output.files` alone."""

    series: Series
    config: ProcessingConfig
    undecodable: list[list[bytes]]

    def messages(self) -> Iterator[Content]:
        return iter(())


Report = (
    StartReport
    | BatchReport
    | FunctionReport
    | SummaryReport
    | ProgressReport
    | EndReport
    | UndecodableReport
)


def _series_header(report: Report) -> dict[str, Any]:
    return {"series": report.series.key.number, "series_uid": report.series.uid, "config": report.config.name}


def _analysis_header(report: Report, label: Label, channel: str) -> dict[str, Any]:
    own = {
        "channel": channel,
        "type": label.type_name,
        "analysis_config": report.config.analysis_hashes[label.name],
    }
    return label.header | _series_header(report) | own
