"""An HTTP server that no client can make take more than a small share of one core, or of the GIL.

It has a thread of its own, whose whole CPU time is counted: accepting, parsing, rendering and writing.
Once that is over its allowance the thread sleeps, so clients wait and the data path does not.
"""

import asyncio
import errno
import logging
import selectors
import socket
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from aiohttp import web

from ingestd.errors import UserError
from ingestd.util.logs import RateLimitedLog
from ingestd.util.threads import in_thread

CPU_SHARE = 0.05
BURST_S = 0.05
MAX_CONNECTIONS = 32
CONNECTION_LIFETIME_S = 15.0
# Bounds what one read hands to the parser, which holds the GIL.
_RECEIVE_BUFFER_BYTES = 8 << 10

logger = logging.getLogger(__name__)
log = RateLimitedLog(logger, interval_s=60, burst=1)
# aiohttp would log a traceback for each request that it cannot parse.
_silent = logger.getChild("aiohttp")
_silent.disabled = True

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]


class _FrugalSelector(selectors.EpollSelector):
    """Sleeps off the thread's excess before each round of its event loop."""

    def __init__(self) -> None:
        super().__init__()
        self._allowance_s = BURST_S
        self._settled = time.monotonic(), time.thread_time()

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        (then, used_then), (now, used) = self._settled, (time.monotonic(), time.thread_time())
        self._settled = now, used
        self._allowance_s = min(BURST_S, self._allowance_s + CPU_SHARE * (now - then)) - (used - used_then)
        if self._allowance_s >= 0:
            return super().select(timeout)
        time.sleep(-self._allowance_s / CPU_SHARE)
        return super().select(0)


class FrugalServer:
    """One request for each connection. The constructor binds."""

    def __init__(self, host: str, port: int, handler: Handler) -> None:
        self._handler = handler
        try:
            found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
            family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
            self._listener = socket.create_server(address, family=family, backlog=128)
        except OSError as error:
            remedy = "stop what uses it, or choose another" if error.errno == errno.EADDRINUSE else "check it"
            cause = "address already in use" if error.errno == errno.EADDRINUSE else error.strerror or error
            raise UserError(f"http: cannot bind port {port} of {host}: {cause}; {remedy}") from error
        self._listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _RECEIVE_BUFFER_BYTES)
        self._listener.setblocking(False)

    async def serve(self, beside: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Until cancelled. `beside` runs on the server's thread too, and within its allowance."""
        ours, theirs = socket.socketpair()

        def run() -> None:
            with (
                theirs,
                self._listener,
                asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(_FrugalSelector())) as runner,
            ):
                runner.run(self._until_closed(theirs, beside))

        with ours:
            await in_thread("http", run)

    async def _until_closed(
        self, lifeline: socket.socket, beside: Callable[[], Coroutine[Any, Any, None]]
    ) -> None:
        lifeline.setblocking(False)
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(self._accept()), group.create_task(beside())]
            await asyncio.get_running_loop().sock_recv(lifeline, 1)
            for task in tasks:
                task.cancel()

    async def _accept(self) -> None:
        loop = asyncio.get_running_loop()
        server = web.Server(
            self._answer, logger=_silent, access_log=None, lingering_time=0, auto_decompress=False
        )
        peers: dict[socket.socket, tuple[asyncio.Transport, asyncio.TimerHandle]] = {}
        while True:
            try:
                sock, _ = await loop.sock_accept(self._listener)
                transport, _ = await loop.connect_accepted_socket(server, sock)
            except OSError as error:
                log.warn("accept", f"http: cannot accept a client: {error}")
                await asyncio.sleep(0.1)
                continue
            for closed in [peer for peer in peers if peer.fileno() < 0]:
                peers.pop(closed)[1].cancel()
            if len(peers) == MAX_CONNECTIONS:
                # The oldest goes, so that idle clients cannot lock a health check out.
                oldest = next(iter(peers))
                _hang_up(oldest, peers.pop(oldest)[0])
            peers[sock] = transport, loop.call_later(CONNECTION_LIFETIME_S, _hang_up, sock, transport)

    async def _answer(self, request: web.BaseRequest) -> web.StreamResponse:
        try:
            response = await self._handler(request)
        except Exception as error:
            # A fault in a view must not cost the beamline its data.
            log.warn("fault", f"http: internal error in {request.path}: {error!r}")
            response = web.Response(status=500, text="internal error; see the daemon's log\n")
        response.force_close()
        return response


def _hang_up(sock: socket.socket, transport: asyncio.Transport) -> None:
    if sock.fileno() >= 0:
        transport.abort()
