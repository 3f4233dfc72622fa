"""How many threads copy a connection's bytes, and the pipes through which they do it."""

import contextlib
import fcntl
import os

from ingestd.config.schema import Config
from ingestd.receive.receiver import Pipe

_PIPE_BYTES = 1 << 20
_MOST_AUTOMATIC = 3
# Left to the engine, the outputs and the kernel's handling of packets, besides one for each connection.
_RESERVED_CORES = 3


def copy_thread_count(config: Config, usable_cores: int) -> int:
    """For each connection, with its receiving thread. Below 2, that thread copies alone."""
    settings, connections = config.input, config.connection_count
    if settings.copy_threads != "auto":
        return settings.copy_threads
    if settings.cpus:
        return min(_MOST_AUTOMATIC, len(set(settings.cpus)) // connections)
    cores = max(0, usable_cores - _RESERVED_CORES - connections)
    # Two threads that take turns need less than two cores, so they are worth having as soon as one is spare.
    return min(_MOST_AUTOMATIC, max(cores // connections, 2 if cores > connections else 0))


def open_pipes(count: int) -> list[Pipe]:
    """Raises OSError if the user may not have that many pipes of full size (`fs.pipe-user-pages-soft`)."""
    pipes = []
    with contextlib.ExitStack() as on_failure:
        for _ in range(count):
            pipes.append(pipe := os.pipe())
            for end in pipe:
                on_failure.callback(os.close, end)
            fcntl.fcntl(pipe[1], fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        on_failure.pop_all()
    return pipes
