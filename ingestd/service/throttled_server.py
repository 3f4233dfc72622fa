"""An HTTP server that is limited to a small share of one core, and so of the GIL, whatever clients do.

It runs on a thread of its own, whose whole CPU time is counted: accepting, parsing, rendering and writing.
When the thread is over its allowance it sleeps, so clients wait and the data path does not.
"""

import asyncio
import contextlib
import logging
import selectors
import socket
import time
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, NamedTuple

from aiohttp import web
from aiohttp.typedefs import Handler

from ingestd.config.http_address import HostAndPort
from ingestd.receive.sockets import Listener
from ingestd.util.logs import RateLimitedLog
from ingestd.util.threads import in_thread

# aiohttp's parser holds the GIL while it parses all that one read returned, so reads must stay small.
_RECEIVE_BUFFER_BYTES = 8 << 10

logger = logging.getLogger(__name__)
log = RateLimitedLog(logger, interval_s=60, burst=1)
# aiohttp would log a traceback for each request that it cannot parse.
_silent = logger.getChild("aiohttp")
_silent.disabled = True


class Allowance(NamedTuple):
    cpu_share: float = 0.05
    burst_s: float = 0.05
    """The CPU time that it may use at once, after a pause."""
    connections: int = 32
    lifetime_s: float = 15.0
    """That of a connection."""


class _ThrottledSelector(selectors.EpollSelector):
    """Before each round of the event loop, sleeps until the thread is back within its CPU allowance."""

    def __init__(self, allowance: Allowance) -> None:
        super().__init__()
        self._cpu_share, self._burst_s = allowance.cpu_share, allowance.burst_s
        self._allowance_s = allowance.burst_s
        self._settled = time.monotonic(), time.thread_time()

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        (then, used_then), (now, used) = self._settled, (time.monotonic(), time.thread_time())
        self._settled = now, used
        self._allowance_s = min(self._burst_s, self._allowance_s + self._cpu_share * (now - then)) - (
            used - used_then
        )
        if self._allowance_s >= 0:
            return super().select(timeout)
        time.sleep(-self._allowance_s / self._cpu_share)
        return super().select(0)


class ThrottledServer:
    """Serves `app`, one request for each connection. The constructor binds, or raises UserError."""

    def __init__(self, address: HostAndPort, key: str, app: web.Application, allowance: Allowance) -> None:
        """`key` is that of the address in the configuration."""
        self._key = key
        self._allowance = allowance
        self._listener = Listener(address.endpoint, key)
        self._listener.limit_receive_buffers(_RECEIVE_BUFFER_BYTES)
        self._app = app
        app.middlewares.insert(0, _answer_once)

    async def serve(self, *background: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Serve until cancelled. `background` runs on the server's thread too, and within its allowance."""
        # Cancelling closes `ours`, which tells the server's thread to end.
        ours, theirs = socket.socketpair()

        def run() -> None:
            with (
                theirs,
                contextlib.closing(self._listener),
                asyncio.Runner(
                    loop_factory=lambda: asyncio.SelectorEventLoop(_ThrottledSelector(self._allowance))
                ) as runner,
            ):
                runner.run(self._until_closed(theirs, background))

        with ours:
            await in_thread(self._key, run)

    async def _until_closed(
        self, stop_signal: socket.socket, background: Sequence[Callable[[], Coroutine[Any, Any, None]]]
    ) -> None:
        stop_signal.setblocking(False)
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(work()) for work in (self._accept, *background)]
            await asyncio.get_running_loop().sock_recv(stop_signal, 1)
            for task in tasks:
                task.cancel()

    async def _accept(self) -> None:
        loop = asyncio.get_running_loop()
        runner = web.AppRunner(
            self._app, logger=_silent, access_log=None, lingering_time=0, auto_decompress=False
        )
        await runner.setup()
        assert runner.server is not None
        peers: dict[socket.socket, tuple[asyncio.Transport, asyncio.TimerHandle]] = {}
        async for sock in self._listener:
            try:
                transport, _ = await loop.connect_accepted_socket(runner.server, sock)
            except OSError:  # the client has gone already
                sock.close()
                continue
            for closed in [peer for peer in peers if peer.fileno() < 0]:
                peers.pop(closed)[1].cancel()
            if len(peers) == self._allowance.connections:
                # Close the oldest connection, not the new one, so that idle clients cannot lock out a health
                # check.
                oldest = next(iter(peers))
                _hang_up(oldest, peers.pop(oldest)[0])
            peers[sock] = transport, loop.call_later(self._allowance.lifetime_s, _hang_up, sock, transport)


@web.middleware
async def _answer_once(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Close the connection after the response, and turn a handler's exception into status 500."""
    try:
        response = await handler(request)
    except web.HTTPException as refusal:
        refusal.force_close()
        raise
    except Exception as error:
        log.warn("fault", f"http: internal error in {request.path}: {error!r}")
        response = web.Response(status=500, text="internal error; see the daemon's log\n")
    response.force_close()
    return response


def _hang_up(sock: socket.socket, transport: asyncio.Transport) -> None:
    if sock.fileno() >= 0:
        transport.abort()
