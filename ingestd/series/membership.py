"""Reads an event's series key, and judges whether the event continues an open series with that key."""

from ingestd.formats.events import BadFrame, End, SeriesKey
from ingestd.series.connection import TrackedConnection
from ingestd.series.decisions import Event, Table
from ingestd.series.series import Series

Item = Table | BadFrame | End
"""Any event but a start."""


def key_of(event: Event) -> SeriesKey:
    return event.frames.key if isinstance(event, Table) else event.key


def channel_of(event: Table | BadFrame) -> str | None:
    return event.frames.channel if isinstance(event, Table) else event.channel


def frame_count(item: Item) -> int:
    return len(item.frames) if isinstance(item, Table) else 1


def count_belonging(series: Series, item: Item, connection: TrackedConnection) -> int:
    """How much of the item is this series' rather than that of a later one with the same key."""
    if isinstance(item, End):
        # Where several connections carry the start, each carries an end.
        ends_each = series.key.family.ends_each_connection or len(series.start_connections) > 1
        return int(connection.number not in series.ended_on if ends_each else not series.ended)
    may_have_rebooted = connection.state.connects > 1 and connection.connected_at > series.heard_at
    if connection.number in series.ended_on or may_have_rebooted:
        return 0
    if isinstance(item, BadFrame):
        return int(series.is_continued_by(item, connection.number))
    return series.count_continuing(item.frames.channel, item.frames.numbers, connection.number)
