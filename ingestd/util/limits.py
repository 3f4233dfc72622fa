"""Sizes and times that several parts are built from. It imports nothing."""

# Each connection has two slots that no other may take, so it can be read whatever waits on the others.
SLOTS_PER_CONNECTION = 2
BUFFER_SETS = 2
PIPELINE_DEPTH = BUFFER_SETS + 1
# What one analysis may bring back from one batch, unless a single frame's result is larger.
RESULT_BYTES = 32 << 20
HOST_DECODE_BYTES = 32 << 20
# Room for `start`, `end` and summaries behind a full `output.push`.
PUSH_SPARE_BYTES = 16 << 20
# libzmq bounds its queue in messages, whatever their size.
LIBZMQ_QUEUED_MESSAGES = 32
MAX_OPEN_SERIES = 64
MAX_CLOSING_SERIES = 256
# Series that wait for their summaries.
MAX_CONCLUDING = 4
# Beyond shutdown_timeout, for the last ledgers to reach their readers.
LEDGER_GRACE_S = 0.5
# And before that, for what was received to be counted.
ACCOUNTING_GRACE_S = 3.0
# What may wait in a cluster's worker for its coordinator, beyond the batches under way.
UPLINK_BYTES = 32 << 20
