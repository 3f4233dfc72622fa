"""`/metrics`, made on request from totals that the daemon keeps anyway. See docs/reference/monitoring.md."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from prometheus_client import (
    CollectorRegistry,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)
from prometheus_client import Counter as RunningCounter
from prometheus_client.core import CounterMetricFamily as Counter
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from ingestd.live.load import LIMITS, LoadMeter
from ingestd.pipeline.reports import BatchReport, EndReport, Report
from ingestd.service.view import DaemonView
from ingestd.util.version import installed_version

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_LATENCY_BUCKETS_S = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)
_OUTCOMES = ("processed", "dropped", "corrupt", "duplicate", "late")


class Metrics(Collector):
    def __init__(self, daemon: DaemonView, meter: LoadMeter) -> None:
        self._daemon = daemon
        self._meter = meter
        self._version = installed_version()
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)
        disable_created_metrics()  # type: ignore[no-untyped-call]
        own: dict[str, Any] = {"namespace": "ingestd", "registry": self._registry}
        self._missing = RunningCounter("missing_frames", "Frames of closed series that never came.", **own)
        closed = RunningCounter("series", "Closed series.", ["outcome"], **own)
        self._closed = {True: closed.labels("complete"), False: closed.labels("incomplete")}
        self._batch_frames = Histogram(
            "batch_frames", "Frames in a batch.", buckets=[2**n for n in range(13)], **own
        )
        meaning = "From a batch's first frame in the ring to its results."
        self._latency = Histogram("batch_latency_seconds", meaning, buckets=_LATENCY_BUCKETS_S, **own)

    def observe(self, reports: list[Report]) -> None:
        """Count batches and closed series. It runs on the thread that publishes the reports."""
        for report in reports:
            if isinstance(report, BatchReport) and not report.batch.origin.position:
                self._batch_frames.observe(report.batch.origin.batch_frames)
                self._latency.observe(report.batch.latency_s)
            elif isinstance(report, EndReport):
                self._missing.inc(report.ledger["missing_count"])
                self._closed[report.ledger["complete"]].inc()

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        status = self._daemon.status()
        yield from self._state(status)
        yield from self._frames(status["counters"])
        yield from _connections(status["connections"])
        yield from self._pipeline(status["ring"])
        yield from self._outputs(status)
        if status["streams"]:
            yield from _streams(status["streams"])
        if status["files"]:
            yield from _files(status["files"])
        if "workers" in status:
            yield from _workers(status["workers"])

    def _state(self, status: dict[str, Any]) -> Iterator[Metric]:
        info = Gauge("ingestd_info", "What is running.", labels=["version", "device", "config"])
        info.add_metric([self._version, status["device"], status["config"]], 1)
        yield info
        yield Gauge("ingestd_healthy", "1 while /healthz answers 200.", self._daemon.is_healthy)
        refused = (status["last_reload"] or {}).get("outcome") == "refused"
        yield Gauge("ingestd_last_reload_successful", "0 if the last reload was refused.", not refused)
        stages = (*LIMITS, "coordinator") if "workers" in status else LIMITS
        limits = {stage: stage == self._meter.load.limit for stage in stages}
        yield _by(Gauge, "limit", "1 for the stage that keeps the daemon from keeping up.", "stage", limits)

    def _frames(self, counters: dict[str, int]) -> Iterator[Metric]:
        yield Counter("ingestd_received_frames", "Frames entered in a ledger.", counters["received"])
        outcomes = {name: counters[name] for name in _OUTCOMES}
        yield _by(Counter, "frames", "Frames by what became of them.", "outcome", outcomes)
        yield Counter(
            "ingestd_damaged_frames",
            "Frames that their sender marked as incomplete.",
            counters["damaged"],
        )
        yield Counter(
            "ingestd_failed_analyses",
            "Analyses that raised an error, once a series.",
            counters["failed_analyses"],
        )
        yield Counter(
            "ingestd_host_decoded_frames",
            "Frames that the device cannot decode.",
            counters["decoded_on_host"],
        )
        skipped = {name: counters[name] for name in ("unreadable", "oversized")}
        yield _by(Counter, "skipped_messages", "Input messages that gave no frame.", "reason", skipped)

    def _pipeline(self, ring: dict[str, Any]) -> Iterator[Metric]:
        yield Gauge("ingestd_ring_slots", "Slots in the ring.", ring["slots"])
        yield Gauge("ingestd_ring_used_slots", "Slots that are not free.", ring["slots_in_use"])
        yield _by(
            Counter,
            "busy_seconds",
            "Time that each stage worked.",
            "stage",
            self._daemon.backend.reading().busy_s,
        )

    def _outputs(self, status: dict[str, Any]) -> Iterator[Metric]:
        publisher = self._daemon.publisher
        outlets = {"publish": publisher.publish, "push": publisher.push}
        queued = {name: outlet.queued_bytes for name, outlet in outlets.items() if outlet}
        if self._daemon.config.output.forward:
            queued["forward"] = self._daemon.backend.forward_queued_bytes
        yield _by(Gauge, "output_readers", "Readers connected to each output.", "output", status["readers"])
        yield _by(Gauge, "output_queued_bytes", "What waits for each output's readers.", "output", queued)
        yield Counter(
            "ingestd_forwarded_messages",
            "Messages written to output.forward.",
            status["counters"]["forwarded"],
        )


def _connections(connections: list[dict[str, Any]]) -> Iterator[Metric]:
    for kind, name, key, meaning in (
        (Gauge, "input_connected", "connected", "1 while a sender is connected."),
        (Counter, "input_connects", "connects", "Times that a sender has connected."),
        (Counter, "input_messages", "messages", "Messages read."),
        (Counter, "input_bytes", "bytes_received", "Bytes read."),
        (Counter, "input_held_back_seconds", "held_back_s", "Time not read for want of a free slot."),
    ):
        family = kind(f"ingestd_{name}", meaning, labels=["endpoint", "connection"])
        for number, connection in enumerate(connections):
            family.add_metric([connection["endpoint"], str(number)], connection[key])
        yield family


def _streams(streams: dict[str, dict[str, Any]]) -> Iterator[Metric]:
    for kind, key, name, meaning in (
        (Gauge, "connected", "stream_connected", "1 while a side stream's sender is connected."),
        (Counter, "joined", "stream_joined_frames", "Frames that got all their values from a side stream."),
        (Counter, "missing", "stream_missing_frames", "Frames that got NaN for a side stream's value."),
        (Counter, "malformed", "stream_malformed_messages", "A side stream's messages that were left out."),
    ):
        yield _by(kind, name, meaning, "stream", {stream: one[key] for stream, one in streams.items()})


def _files(files: dict[str, Any]) -> Iterator[Metric]:
    outcomes = {name: files[name] for name in ("written", "vetoed", "unwritten")}
    # A frame that turns out to be corrupt is taken out of its count, so these are no counters.
    yield _by(
        Gauge,
        "files_frames",
        "Frames since the start, by what output.files did with them.",
        "outcome",
        outcomes,
    )
    yield Gauge("ingestd_files_failing", "1 while files cannot be written.", bool(files["error"]))
    yield Gauge(
        "ingestd_files_unsaved_series", "Series whose files are not yet on disk.", files["unsaved_series"]
    )
    if files["free_bytes"] is not None:
        yield Gauge(
            "ingestd_files_free_bytes", "Free space in the folder of output.files.", files["free_bytes"]
        )


def _workers(workers: list[dict[str, Any]]) -> Iterator[Metric]:
    info = Gauge("ingestd_worker_info", "Where each worker runs.", labels=["worker", "host", "device"])
    for one in workers:
        info.add_metric([str(one["worker"]), one["host"], one["device"]], 1)
    yield info
    lines: list[tuple[type[Counter | Gauge], str, str, Callable[[dict[str, Any]], float]]] = [
        (Gauge, "up", "1 while the worker runs.", lambda one: one["state"] == "running"),
        (Counter, "restarts", "Times that it has joined again.", lambda one: one["restarts"]),
        (Counter, "processed_frames", "Frames processed.", lambda one: one["counters"]["processed"]),
        (Counter, "lost_frames", "Frames that it held when it died.", lambda one: one["counters"]["lost"]),
        (Counter, "input_bytes", "Bytes read.", lambda one: one["counters"]["bytes_received"]),
        (Gauge, "ring_used_slots", "Slots that are not free.", lambda one: one["ring"]["slots_in_use"]),
    ]
    for kind, name, meaning, value in lines:
        yield _by(
            kind, f"worker_{name}", meaning, "worker", {str(one["worker"]): value(one) for one in workers}
        )


def _by(
    kind: type[Counter | Gauge], name: str, meaning: str, label: str, values: Mapping[str, float]
) -> Metric:
    family = kind(f"ingestd_{name}", meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
