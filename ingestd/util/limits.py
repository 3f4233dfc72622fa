"""Sizes and times that several layers must agree on. docs/guarantees.md lists them for users."""

# Each connection has two slots that no other may take, so it can be read whatever waits on the others.
SLOTS_PER_CONNECTION = 2
BUFFER_SETS = 2
PIPELINE_DEPTH = BUFFER_SETS + 1
# The most that one analysis may bring back from one batch, unless a single frame's result is larger.
RESULT_BYTES = 32 << 20
HOST_DECODE_BYTES = 32 << 20
# Room for `start`, `end` and summaries when `output.push` is already full of results.
PUSH_SPARE_BYTES = 16 << 20
# libzmq bounds its queue in messages, whatever their size.
LIBZMQ_QUEUED_MESSAGES = 32
MAX_OPEN_SERIES = 64
# Series that have closed, and still wait for the device or for their summaries.
MAX_CLOSING_SERIES = 256
# Each series that waits for its summaries holds its accumulators, so no batch starts while this many wait.
MAX_SUMMARISING_SERIES = 4
# After shutdown_timeout, how long a reader may stall before it loses the last ledgers.
LEDGER_GRACE_S = 0.5
# After shutdown_timeout, how long the counting of the last frames may stall before it is given up.
ACCOUNTING_GRACE_S = 3.0
# Results that may wait in a cluster's worker for its coordinator, beyond the batches under way.
UPLINK_BYTES = 32 << 20


def open_series_limit(connection_count: int) -> int:
    """Every connection must be able to begin a series while its previous one is still open."""
    return max(MAX_OPEN_SERIES, 2 * connection_count)
