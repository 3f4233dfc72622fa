"""The most host memory that a stream, or a reader, can make the daemon take. See docs/guarantees.md."""

from ingestd.analyses.python import runner
from ingestd.analyses.python.settings import PythonSettings
from ingestd.config.schema import Config
from ingestd.live.stream_reader import stream_bound_bytes
from ingestd.pipeline.held_reports import HELD_BYTES
from ingestd.series.ledger import MAX_PAGES, PAGE_FRAMES
from ingestd.series.ranges import MAX_RANGES
from ingestd.util.limits import (
    CURVE_HELD_BYTES,
    DASHBOARD_SUMMARY_BYTES,
    EPICS_ROW_BYTES,
    HOST_DECODE_BYTES,
    LIBZMQ_QUEUED_MESSAGES,
    MAX_CLOSING_SERIES,
    PIPELINE_DEPTH,
    PUSH_SPARE_BYTES,
    RESULT_BYTES,
    SLOTS_PER_CONNECTION,
    open_series_limit,
)

DASHBOARD_BYTES = 96 << 20
EPICS_IMAGES_BYTES = 8 << 20


def memory_bound(config: Config, channels: int) -> dict[str, int]:
    """Bytes, by what they are for."""
    return data_path_bound(config) | output_bound(config, channels)


def data_path_bound(config: Config) -> dict[str, int]:
    settings = config.input
    connections = config.connection_count
    if settings.bind and settings.transport == "direct":
        connections = config.slot_count // SLOTS_PER_CONNECTION
    batch_results = len(config.analyses) * RESULT_BYTES
    terms = {"the ring": config.slot_count * config.ring.slot_size}
    if settings.max_message_size > config.ring.slot_size:
        terms["messages larger than a slot"] = connections * settings.max_message_size
    if settings.transport == "libzmq":
        terms["libzmq's queues"] = connections * (LIBZMQ_QUEUED_MESSAGES + 2) * settings.max_message_size
    if config.output.curve and (addresses := len(config.output.forward)):
        terms["output.curve, one reader a forward address"] = addresses * _curve_bytes(
            settings.max_message_size
        )
    terms["batches under way"] = PIPELINE_DEPTH * (2 * batch_results + HOST_DECODE_BYTES)
    return terms


def _curve_bytes(message_bytes: int) -> int:
    """For one reader: what waits in libzmq, and a message with the two copies that encryption makes."""
    return CURVE_HELD_BYTES + 3 * message_bytes


def output_bound(config: Config, channels: int) -> dict[str, int]:
    output, batch_results = config.output, len(config.analyses) * RESULT_BYTES
    terms = {}
    if output.publish:
        terms["output.publish"] = output.queue_size + RESULT_BYTES
    if output.push:
        terms["output.push"] = output.queue_size + max(output.queue_size, PUSH_SPARE_BYTES)
    if output.curve and (outlets := bool(output.publish) + bool(output.push)):
        terms["output.curve, one reader an output"] = outlets * _curve_bytes(RESULT_BYTES)
    if output.files:
        terms["results that wait for the disk"] = 2 * output.queue_size + PIPELINE_DEPTH * batch_results
    if config.http:
        terms["the dashboard"] = DASHBOARD_BYTES + 2 * DASHBOARD_SUMMARY_BYTES + batch_results
    if config.epics:
        rows = len(config.analyses) * EPICS_ROW_BYTES
        terms["epics, without what waits for its clients"] = channels * (
            batch_results + rows + EPICS_IMAGES_BYTES
        )
    if streams := config.input.streams.values():
        terms["input.streams"] = sum(stream_bound_bytes(len(stream.fields)) for stream in streams)
        terms["results that wait for input.streams"] = HELD_BYTES
    functions = {name: one for name, one in config.analyses.items() if isinstance(one, PythonSettings)}
    for name, function in functions.items():
        terms[f"analyses.{name}: its process and its queue"] = function.memory + runner.BOUND_BYTES
    terms["ledgers"] = (
        (
            open_series_limit(config.connection_count * (config.cluster.workers if config.cluster else 1))
            + MAX_CLOSING_SERIES * (1 + bool(streams) + bool(functions))
        )
        * channels
        * (MAX_PAGES * PAGE_FRAMES + 48 * MAX_RANGES)  # seen, failed and damaged ranges
    )
    return terms
