"""Sizes and times that several layers must agree on. docs/guarantees.md lists them for users."""

# Each connection has two slots that no other may take, so it can still be read when frames from other
# connections fill the rest of the ring.
SLOTS_PER_CONNECTION = 2
BUFFER_SETS = 2
# How many batches may be under way at once.
PIPELINE_DEPTH = BUFFER_SETS + 1
# The most that one analysis may download for one batch, unless a single frame's result is larger.
RESULT_BYTES = 32 << 20
# The decoded size of a batch that is decoded on the host, unless a single frame is larger.
HOST_DECODE_BYTES = 32 << 20
# Room for `start`, `end` and summaries when `output.push` is already full of results.
PUSH_SPARE_BYTES = 16 << 20
# libzmq bounds its queue in messages, whatever their size.
LIBZMQ_QUEUED_MESSAGES = 32
# With `output.curve`: the connections to one output, and the bytes for each at which libzmq is given no more.
CURVE_CONNECTIONS = 64
CURVE_HELD_BYTES = 4 << 20
MAX_OPEN_SERIES = 64
# Series that have closed, and still wait for the device or for their summaries.
MAX_CLOSING_SERIES = 256
# Series that have their ledger, and whose files are not yet on disk.
MAX_UNSAVED_SERIES = 64
# After shutdown_timeout, how long the disk may stall before the files are left incomplete.
DISK_GRACE_S = 60.0
# A series keeps its accumulators in memory until its summaries are finished, so no batch starts while this
# many series wait for theirs.
MAX_SUMMARISING_SERIES = 4
# After shutdown_timeout, how long a reader may stall before it loses the last ledgers.
LEDGER_GRACE_S = 0.5
# After shutdown_timeout, how long the counting of the last frames may stall before it is given up.
ACCOUNTING_GRACE_S = 3.0
# Results that may wait in a cluster's worker for its coordinator, beyond the batches under way.
UPLINK_BYTES = 32 << 20
# The largest row of a result that a PV carries. p4p holds the GIL while it copies one.
EPICS_ROW_BYTES = 16 << 20
# The dashboard keeps this much of the latest summaries, and as much of earlier ones that pages still show.
DASHBOARD_SUMMARY_BYTES = 192 << 20


def open_series_limit(connection_count: int) -> int:
    """How many series may be open: enough for each connection to begin one while its last is still open."""
    return max(MAX_OPEN_SERIES, 2 * connection_count)
