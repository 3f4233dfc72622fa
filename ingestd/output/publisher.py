"""Builds each topic's messages and queues them for `output.publish` and `output.push`."""

import logging
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from ingestd.analyses.base import Summary
from ingestd.analyses.preview import PREVIEW
from ingestd.config.schema import Output
from ingestd.output.outlet import OutgoingMessages, Outlet, PubOutlet, PushOutlet
from ingestd.pipeline.outcomes import Label, Processed, Summarised
from ingestd.pipeline.processing_config import ProcessingConfig
from ingestd.receive import zmtp
from ingestd.results.encoding import RESULT_VERSION, Array, encode_message
from ingestd.series.series import Series
from ingestd.util.limits import PUSH_SPARE_BYTES
from ingestd.util.logs import RateLimitedLog

logger = logging.getLogger(__name__)
log = RateLimitedLog(logger)


class Observer(Protocol):
    """Called on the engine's thread, so it must be quick. It may keep arrays, but not change them."""

    def start(self, series: Series) -> None: ...

    def batch(
        self, series: Series, recipe: ProcessingConfig, batch: Processed, summaries: Mapping[str, Summary]
    ) -> None: ...

    def end(self, series: Series, ledger: dict[str, Any]) -> None: ...


class Publisher:
    def __init__(
        self,
        settings: Output,
        recipe: ProcessingConfig,
        *,
        may_discard: bool,
        on_new_reader: Callable[[], None],
    ) -> None:
        """With `may_discard`, even `push` loses messages rather than let them gather without bound."""
        self.recipe = recipe
        self.last_ledger: dict[str, Any] | None = None
        self.observer: Observer | None = None
        self.instance = uuid.uuid4().hex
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
        self._sent: Counter[str] = Counter()

    @property
    def outlets(self) -> list[Outlet]:
        return [outlet for outlet in (self.publish, self.push) if outlet]

    @property
    def fullness(self) -> float:
        return self.push.queued_bytes / self._limit_bytes if self.push else 0

    @property
    def is_full(self) -> bool:
        """No batch may start."""
        return self.push is not None and self.push.queued_bytes >= self._limit_bytes

    @property
    def is_overfull(self) -> bool:
        """No series may open either."""
        spare_bytes = max(self._limit_bytes, PUSH_SPARE_BYTES)
        return self.push is not None and self.push.queued_bytes >= self._limit_bytes + spare_bytes

    def start(self, series: Series) -> None:
        metadata = series.start.metadata if series.start else {}
        header = {"expected": series.expected, "metadata": metadata, "settings": self.recipe.settings}
        if self.observer:
            self.observer.start(series)
        self._send("start", _series_header(series, self.recipe) | header)

    def batch(
        self, series: Series, recipe: ProcessingConfig, batch: Processed, summaries: Mapping[str, Summary]
    ) -> None:
        for label, columns, arrays in batch.results:
            if label.name != PREVIEW:
                header = _analysis_header(series, recipe, label, batch.source.channel)
                self._send(f"result/{label.name}/", header, columns + arrays)
        if self.observer:
            self.observer.batch(series, recipe, batch, summaries)

    def summary(self, series: Series, recipe: ProcessingConfig, summary: Summarised) -> None:
        header = _analysis_header(series, recipe, summary.label, summary.source.channel)
        header |= {"frames": summary.frames, "partial": summary.partial, "lost_frames": summary.lost_frames}
        self._send(f"summary/{summary.label.name}/", header, summary.arrays)

    def end(self, series: Series) -> None:
        ledger = series.report()
        self.last_ledger = {"series": series.key.number, "series_uid": series.uid, **ledger}
        if self.observer:
            self.observer.end(series, ledger)
        self._send("end", _series_header(series, self.recipe) | ledger)
        counts = ", ".join(
            f"{ledger[name]} {name}" for name in ("received", "processed", "dropped", "corrupt", "duplicate")
        )
        logger.log(
            logging.INFO if ledger["complete"] else logging.WARNING,
            "%s closed (%s), %s: %s, %d missing",
            series,
            ledger["reason"],
            "complete" if ledger["complete"] else "incomplete",
            counts,
            ledger["missing_count"],
        )

    def status(self, header: dict[str, Any]) -> None:
        self._send("status", header)

    def _send(self, topic: str, header: dict[str, Any], arrays: list[Array] | None = None) -> None:
        with self._lock:
            envelope = {
                "version": RESULT_VERSION,
                "instance": self.instance,
                "sent": time.time(),
                "seq": self._sent[topic],
            }
            self._sent[topic] += 1
            outgoing = OutgoingMessages(
                zmtp.encode_parts(encode_message(topic, header | envelope, arrays)), topic.encode()
            )
            if self.publish:
                self.publish.put(outgoing)
            if self.push is None or topic == "status":
                return
            if self._may_discard and self.is_overfull and not topic.startswith("result/"):
                log.warn("push", f"output.push is not being read, so a `{topic}` message is left out")
            else:
                self.push.put(outgoing)


def _series_header(series: Series, recipe: ProcessingConfig) -> dict[str, Any]:
    return {"series": series.key.number, "series_uid": series.uid, "config": recipe.name}


def _analysis_header(series: Series, recipe: ProcessingConfig, label: Label, channel: str) -> dict[str, Any]:
    return label.header | _series_header(series, recipe) | {"channel": channel, "type": label.type_name}
