"""Words the warnings of a series that its settings do not suit. See docs/explanation/series.md."""

from collections.abc import Iterator

from ingestd.config.scan import own_scan
from ingestd.formats.announced import announced_dimensions
from ingestd.pipeline.outcomes import Source
from ingestd.pipeline.processing_config import ProcessingConfig
from ingestd.series.series import Series

_CHANNELS_NAMED = 8


def check_frames(series: Series, config: ProcessingConfig, source: Source) -> Iterator[str]:
    """What can be said once the first frames of a kind have been processed with these settings."""
    channel = source.channel
    for key in config.omissions(channel):
        yield (
            f"corrections.{key} has no file for channel {channel!r}, and is not applied. "
            "Add one, or name a single file for all channels."
        )
    if geometries := config.geometries(channel):
        announced = announced_dimensions(series.key.family, series.metadata)
        for geometry in geometries:
            yield from geometry.warnings
            yield from geometry.contradictions(source.shape, announced)
    # Said early where it is certain, since a long series may still be worth stopping.
    if series.expected is not None:
        yield from _scans_unlike(series.expected, "announces", series, config)
    if channel in series.due_channels:
        yield from _unmatched_channels(series, config)


def check_whole_series(series: Series, config: ProcessingConfig) -> Iterator[str]:
    """What can be said only once all its frames have come."""
    if not series.ledgers:
        return
    if not series.ledgers.keys() & series.due_channels:
        yield from _unmatched_channels(series, config)
    if series.expected is None:
        yield from _scans_unlike(series.frame_span[1] + 1, "has", series, config)
    for name, stream in () if config.is_live else config.streams.items():
        yield (
            f"Stored frames have no side streams, so {', '.join(stream.fields)} of input.streams.{name} "
            "are NaN throughout. Give their values to `ingestd.process` as `fields`."
        )
    for index in series.absent_fields or ():
        name, path = list(config.frame_fields.items())[index]
        yield (
            f"No frame had a number at {path}, so the frame field {name!r} is NaN throughout. "
            "Correct the path in input.frame_fields."
            if config.is_live
            else f"Stored frames have no headers, so the frame field {name!r} is NaN throughout. "
            "Take its values from elsewhere, and leave it out of input.frame_fields."
        )


def _unmatched_channels(series: Series, config: ProcessingConfig) -> Iterator[str]:
    for name, analysis in config.analyses.items():
        for listed in analysis.settings.channels or ():
            if listed not in (channels := series.channels) and listed not in series.skipped_channels:
                yield (
                    f"analyses.{name}.channels lists {listed!r}, which matches no channel of this series. "
                    f"Choose among {', '.join(map(repr, channels[:_CHANNELS_NAMED]))}."
                )


def _scans_unlike(count: int, verb: str, series: Series, config: ProcessingConfig) -> Iterator[str]:
    if series.prepared_scan:
        scans = {"The prepared scan": series.prepared_scan}
    else:
        scans = {f"analyses.{name}.scan": own_scan(one.settings) for name, one in config.analyses.items()}
        scans["scan"] = config.scan
    for subject, scan in scans.items():
        # A scan may stop without the flyback of its last row.
        if scan and scan.is_raster and count not in (scan.frame_count, scan.frame_count - scan.flyback):
            flyback = f" with a flyback of {scan.flyback}" if scan.flyback else ""
            yield (
                f"{subject} is {scan.shape[0]} x {scan.shape[1]}{flyback}, or {scan.frame_count} frames, "
                f"but the series {verb} {count}, so its maps may be sheared or cut. "
                "Set scan to the shape of this scan."
            )
