"""Numbers and encodes messages, and queues them for `output.publish` and `output.push`."""

import logging
import threading
from collections.abc import Callable
from typing import Any

from ingestd.config.schema import Output
from ingestd.output.outlet import OutgoingMessages, Outlet, PubOutlet, PushOutlet
from ingestd.pipeline.reports import EndReport, Report
from ingestd.receive import zmtp
from ingestd.results.encoding import Array, Envelopes, encode_message
from ingestd.series.ledger import COUNTS
from ingestd.util.limits import PUSH_SPARE_BYTES
from ingestd.util.logs import RateLimitedLog

logger = logging.getLogger(__name__)
log = RateLimitedLog(logger)


class Publisher:
    def __init__(self, settings: Output, *, may_discard: bool, on_new_reader: Callable[[], None]) -> None:
        """With `may_discard`, a `push` queue far over its limit drops messages other than results."""
        self.last_ledger: dict[str, Any] | None = None
        self.observers: list[Callable[[list[Report]], None]] = []
        """Called with all reports once their messages are queued, and now and then with an empty list.

        They run on the publishing thread, so they must be quick.
        """
        self.publish = self.push = None
        if settings.publish:

            def on_subscribe(prefix: bytes) -> None:
                if b"status".startswith(prefix):
                    on_new_reader()

            self.publish = PubOutlet(settings.publish, "output.publish", settings.queue_size, on_subscribe)
        if settings.push:
            self.push = PushOutlet(settings.push, "output.push")
        self._limit_bytes = settings.queue_size
        self._may_discard = may_discard
        self._lock = threading.Lock()
        self._envelopes = Envelopes()

    @property
    def instance(self) -> str:
        return self._envelopes.instance

    @property
    def outlets(self) -> list[Outlet]:
        return [outlet for outlet in (self.publish, self.push) if outlet]

    @property
    def fullness(self) -> float:
        """The fraction of `queue_size` that is queued for `push`. At 1 or more, no batch may start."""
        return self.push.queued_bytes / self._limit_bytes if self.push else 0

    @property
    def has_room_for_series(self) -> bool:
        """Whether `push` has room for the messages of further series that open or close."""
        return self._may_discard or not self._is_overfull

    def publish_reports(self, reports: list[Report]) -> None:
        for report in reports:
            if isinstance(report, EndReport):
                series = report.series
                self.last_ledger = {"series": series.key.number, "series_uid": series.uid, **report.ledger}
            for content in report.messages():
                self._send(*content)
            if isinstance(report, EndReport):
                _log_ledger(report)
        for observe in self.observers:
            observe(reports)

    def publish_status(self, header: dict[str, Any]) -> None:
        self._send("status", header, None)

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
            if self.push is None or topic == "status":
                return
            if self._may_discard and self._is_overfull and not topic.startswith("result/"):
                log.warn("push", f"output.push is not being read, so a `{topic}` message is left out")
            else:
                self.push.put(outgoing)


def _log_ledger(report: EndReport) -> None:
    ledger = report.ledger
    logger.log(
        logging.INFO if ledger["complete"] else logging.WARNING,
        "%s closed (%s), %s: %s, %d missing",
        report.series,
        ledger["reason"],
        "complete" if ledger["complete"] else "incomplete",
        ", ".join(f"{ledger[name]} {name}" for name in COUNTS),
        ledger["missing_count"],
    )
