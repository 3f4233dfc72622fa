"""Tells the endpoints of one detector from those of two detectors, which one daemon cannot serve.

One detector deals the messages of each series out among its endpoints. Two detectors each send whole series
of their own, or frames with the same numbers.
"""

from collections.abc import Iterable

from ingestd.formats.events import MAX_CHANNELS, Frames
from ingestd.series.connection import TrackedConnection
from ingestd.series.series import Series

_REMEDY = "Run two daemons, one for each detector."


class EndpointCheck:
    """Endpoints go by `ConnectionState.port`."""

    def __init__(self) -> None:
        self._last_sole_port: str | None = None
        # Once one series has come over several endpoints, another that comes over one did so by chance.
        self._has_shared_a_series = False

    def note_frames(
        self, series: Series, frames: Frames, connection: TrackedConnection, open_series: Iterable[Series]
    ) -> None:
        """Call it before the frames enter the ledger."""
        if frames.channel not in series.ledgers and len(series.ledgers) == MAX_CHANNELS:
            return
        port, shapes = connection.state.port or "", series.shapes_by_port.setdefault(frames.channel, {})
        # A detector may change its shape within a series, so only each endpoint's first one counts.
        shapes.setdefault(port, frames.layout.shape)
        if len(set(shapes.values())) > 1:
            _mark(series, "Frames of different shapes came on different endpoints")
        elif len(shapes) > 1 and series.repeats_other_connection(frames, connection.number):
            _mark(
                series, "Frames with the same numbers came on different endpoints, and one copy was left out"
            )
        for other in open_series if not self._has_shared_a_series and _sole_port(series) else ():
            if not other.ended and _sole_port(other) not in (None, port):
                for one in (series, other):
                    _mark(one, "Separate series ran at the same time on different endpoints")

    def note_closed(self, series: Series) -> None:
        self._has_shared_a_series |= len(series.ports) > 1 and not series.has_two_detectors
        if not self._has_shared_a_series and (port := _sole_port(series)):
            if self._last_sole_port not in (None, port) and not series.has_two_detectors:
                series.warn(
                    "detectors",
                    "This series came whole on another endpoint than the one before it, so the endpoints "
                    f"seem to be two detectors, which get the same corrections and analyses. {_REMEDY}",
                )
            self._last_sole_port = port


def _sole_port(series: Series) -> str | None:
    """The endpoint that has carried frames, the start and all else of a series, if there is one."""
    family = series.key.family
    is_whole = series.shapes_by_port and (series.start or not family.has_start)
    # The ports of an sls detector are channels, and its ledger shows one that sends nothing.
    if is_whole and len(series.ports) == 1 and not family.ends_each_connection:
        return next(iter(series.ports))
    return None


def _mark(series: Series, evidence: str) -> None:
    if not series.has_two_detectors:
        series.has_two_detectors = True
        series.warn("detectors", f"{evidence}, so the endpoints seem to be two detectors. {_REMEDY}")
