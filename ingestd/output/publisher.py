"""Numbers and encodes messages, and queues them for `output.publish`, `output.push` and the files."""

import itertools
import logging
import threading
from collections.abc import Callable, Iterable
from typing import Any

from ingestd.config.quantities import format_size
from ingestd.config.schema import Output
from ingestd.files.keeping.keeper import Keeper
from ingestd.output.outlet import OutgoingMessages, Outlet
from ingestd.output.pub_outlet import PubOutlet
from ingestd.output.push_outlet import PushOutlet
from ingestd.pipeline.reports import EndReport, ProgressReport, Report
from ingestd.receive import zmtp
from ingestd.results.encoding import Array, Envelopes, encode_message
from ingestd.series.ledger import COUNTS
from ingestd.util.limits import PUSH_SPARE_BYTES
from ingestd.util.logs import RateLimitedLog, printable

_LOGGED_RANGES = 5

logger = logging.getLogger(__name__)
log = RateLimitedLog(logger)


class Publisher:
    def __init__(
        self,
        settings: Output,
        *,
        may_discard: bool,
        on_new_reader: Callable[[], None],
        every: int = 1,
        connections: int = 1,
    ) -> None:
        """With `may_discard`, a `push` queue far over its limit drops messages other than results.

        `every` and `connections` are those of the input.
        """
        self.last_ledger: dict[str, Any] | None = None
        self.observers: list[Callable[[list[Report]], None]] = []
        """Called with all reports once their messages are queued, and now and then with an empty list.

        They run on the publishing thread, so they must be quick.
        """
        self.progress_watchers: list[Callable[[str], bool]] = []
        """Each says whether it wants a `ProgressReport` of the analysis of that name, about once a second."""
        self.publish = self.push = None
        if settings.publish:

            def on_subscribe(prefix: bytes) -> None:
                if b"status".startswith(prefix):
                    on_new_reader()

            self.publish = PubOutlet(
                settings.publish, "output.publish", settings.queue_size, on_subscribe, settings.curve
            )
        if settings.push:
            self.push = PushOutlet(settings.push, "output.push", settings.curve)
        self._limit_bytes = settings.queue_size
        self._may_discard = may_discard
        self._lock = threading.Lock()
        self._envelopes = Envelopes()
        self.on_saved: Callable[[dict[str, Any]], None] = lambda _: None
        self.keeper = None
        if settings.files:
            self.keeper = Keeper(settings.files, every, settings.queue_size, self._publish_saved, connections)

    @property
    def instance(self) -> str:
        return self._envelopes.instance

    @property
    def outlets(self) -> list[Outlet]:
        return [outlet for outlet in (self.publish, self.push) if outlet]

    @property
    def fullness(self) -> float:
        """The fraction of `queue_size` that waits for `push` or the disk. From 1 on, no batch may start."""
        return max(self.push_fullness, self.keeper.fullness if self.keeper else 0)

    @property
    def push_fullness(self) -> float:
        return self.push.queued_bytes / self._limit_bytes if self.push else 0

    @property
    def is_disk_behind(self) -> bool:
        """Whether results or series have to wait for the disk."""
        return self.keeper is not None and (
            self.keeper.fullness >= 0.5 or not self.keeper.has_room_for_series
        )

    @property
    def has_room_for_series(self) -> bool:
        """Whether `push` and the disk have room for further series that open or close."""
        has_room = self._may_discard or not self._is_overfull
        return has_room and (self.keeper is None or self.keeper.has_room_for_series)

    def wants_progress(self, name: str) -> bool:
        is_read = self.publish is not None and self.publish.has_subscriber(f"progress/{name}/".encode())
        return is_read or any(watches(name) for watches in self.progress_watchers)

    def publish_reports(self, reports: list[Report]) -> None:
        for report in reports:
            if isinstance(report, EndReport):
                series = report.series
                self.last_ledger = {
                    "series": series.key.number,
                    "series_uid": series.uid,
                    **report.ledger,
                    "warnings": series.warnings,
                }
            for content in report.messages():
                self._send(*content)
            if isinstance(report, EndReport):
                _log_ledger(report)
        for observe in self.observers:
            observe(reports)
        if self.keeper:
            self.keeper.observe([one for one in reports if not isinstance(one, ProgressReport)])

    def publish_status(self, header: dict[str, Any]) -> None:
        self._send("status", header, None)

    def log_unsent(self) -> None:
        """Say what `push` will never send. Call it after the outlets have stopped."""
        if self.push and (unsent := self.push.queued):
            logger.warning(
                "output.push: %d messages (%s) were still queued at the stop, and are lost, with the ledgers "
                "of %d series. Its reader was slow or absent; a longer shutdown_timeout gives it more time",
                len(unsent),
                format_size(sum(entry.size for entry in unsent)),
                sum(entry.topic == b"end" for entry in unsent),
            )

    def _publish_saved(self, header: dict[str, Any]) -> None:
        self._send("saved", header, None)
        self.on_saved(header)
        logger.log(
            logging.ERROR if header["error"] else logging.INFO,
            "series %s is saved%s: %s%s",
            header["series_uid"][:8] if header["series"] is None else header["series"],
            " in part" if header["error"] else "",
            ", ".join(f"{header[name]} {name}" for name in ("written", "vetoed", "unwritten")),
            "".join(f", in {path}" for path in header["files"][:1]),
        )

    @property
    def _is_overfull(self) -> bool:
        spare_bytes = max(self._limit_bytes, PUSH_SPARE_BYTES)
        return self.push is not None and self.push.queued_bytes >= self._limit_bytes + spare_bytes

    def _send(self, topic: str, header: dict[str, Any], arrays: list[Array] | None) -> None:
        with self._lock:
            parts = encode_message(topic, header | self._envelopes.next(topic), arrays)
            outgoing = OutgoingMessages(zmtp.encode_parts(parts), topic.encode())
            if self.publish:
                self.publish.put(outgoing)
            if self.push is None or topic.startswith(("status", "progress/")):
                return
            if self._may_discard and self._is_overfull and not topic.startswith("result/"):
                log.warn("push", f"output.push is not being read, so a `{topic}` message is left out")
            else:
                self.push.put(outgoing)


def _log_ledger(report: EndReport) -> None:
    ledger = report.ledger
    details = _frames_in_brief(ledger, "missing")
    if damaged := ledger["damaged_count"]:
        details += f", {damaged} damaged{_frames_in_brief(ledger, 'damaged')}"
    if ledger["failed"]:
        details += f", {ledger['dropped'] + ledger['corrupt']} failed{_frames_in_brief(ledger, 'failed')}"
    logger.log(
        logging.INFO if ledger["complete"] else logging.WARNING,
        "%s closed (%s), %s: %s, %d missing%s",
        report.series,
        ledger["reason"],
        "complete" if ledger["complete"] else "incomplete",
        ", ".join(f"{ledger[name]} {name}" for name in COUNTS),
        ledger["missing_count"],
        details,
    )


def _frames_in_brief(ledger: dict[str, Any], key: str) -> str:
    """The first of a ledger's ranges, as in " (frames 2-4, 9)". It names channels if not all have any."""
    if not (ranges := ledger[key]):
        return ""
    text = _listed(str(first) if first == last else f"{first}-{last}" for first, last in ranges)
    channels = [name for name, own in ledger["channels"].items() if own[key]]
    if len(channels) < len(ledger["channels"]):
        text += f" in channel {printable(_listed(channels))}"
    return f" (frames {text})"


def _listed(items: Iterable[str]) -> str:
    first = list(itertools.islice(items, _LOGGED_RANGES + 1))
    return ", ".join(first[:_LOGGED_RANGES] + ["..."] * (len(first) > _LOGGED_RANGES))
