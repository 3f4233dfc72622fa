"""Keeps the list of workers. Each connects when its process starts, and is sent the current settings."""

import asyncio
import contextlib
import logging
import secrets
import socket
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from ingestd.cluster import protocol
from ingestd.cluster.bundle import PackedConfig
from ingestd.cluster.link import TOKEN_BYTES, Link, LinkClosedError
from ingestd.cluster.member import Member
from ingestd.config.endpoint import Endpoint
from ingestd.errors import UserError
from ingestd.pipeline.accounts import Discarded, Reconfigured
from ingestd.receive.sockets import Listener
from ingestd.util.logs import RateLimitedLog
from ingestd.util.supervisor import Supervisor
from ingestd.util.threads import in_thread

_MAX_UNAUTHENTICATED = 64

logger = logging.getLogger(__name__)
log = RateLimitedLog(logger)


class MembershipListener(Protocol):
    def admit(self, member: Member) -> None: ...
    def on_messages(self, member: Member, messages: Sequence[Any]) -> None:
        """Handle a worker's messages.

        It runs on the thread that reads the link, so no more are read meanwhile.
        """

    def lose(self, member: Member) -> None: ...


class Roster:
    def __init__(self, host: str, processing: PackedConfig, supervisor: Supervisor) -> None:
        self.processing = processing
        self.prepared: dict[int, PackedConfig] = {}
        """The settings of prepared series, by their serial numbers. A new worker needs them too."""
        self.changing = asyncio.Lock()
        """Held while the settings change, and while a worker catches up with them."""
        self.ready: dict[int, Member] = {}
        self.latest: dict[int, Member] = {}
        """For each worker index, the last member that became ready, even if it has gone since."""
        self.token = secrets.token_bytes(TOKEN_BYTES)
        self.is_closed = False
        self._supervisor = supervisor
        self._membership: MembershipListener | None = None
        self._joined = asyncio.Event()
        self._unauthenticated = 0
        self._listener = Listener(Endpoint("tcp", host, 0), "cluster")
        self.address = self._listener.tcp_address

    async def serve(self) -> None:
        with contextlib.closing(self._listener):
            async for sock in self._listener:
                if self._unauthenticated >= _MAX_UNAUTHENTICATED:
                    sock.close()
                else:
                    self._unauthenticated += 1
                    self._supervisor.watch(self._serve_worker(sock))

    async def wait_for(self, count: int) -> None:
        while len(self.ready) < count:
            self._joined.clear()
            await self._joined.wait()

    def set_membership_listener(self, membership: MembershipListener) -> None:
        """Have `membership` admit the workers that are ready now, and tell it of all later changes."""
        self._membership = membership
        for _, member in sorted(self.ready.items()):
            membership.admit(member)

    async def watch_for_silence(self, limit_s: float, restart: Callable[[int], None]) -> None:
        while True:
            slept_at = time.monotonic()
            await asyncio.sleep(protocol.HEARTBEAT_S)
            # Measure the silence up to the start of the sleep. If this process was paused meanwhile, the
            # workers must not be blamed for it.
            for member in list(self.ready.values()):
                if slept_at - member.heard_at > limit_s and not member.is_gone:
                    logger.error("%s has been silent for %g s (device_timeout)", member, limit_s)
                    member.disconnect()
                    restart(member.index)

    async def _serve_worker(self, sock: socket.socket) -> None:
        """Authenticate a peer, set it up as a worker, and remove it when its link closes."""
        try:
            link = await in_thread("link-greet", lambda: Link.answer(sock, self.token))
        finally:
            self._unauthenticated -= 1
        if link is None:
            log.warn("unauthenticated", "cluster: hung up on a peer that is no worker of this daemon")
            return
        try:
            [hello] = await in_thread("link-greet", link.receive)
        except LinkClosedError:
            return
        member = Member(hello, link)
        reading = self._supervisor.watch(in_thread(f"link-read-{member.index}", lambda: self._read(member)))
        try:
            await self._set_up_worker(member)
        except UserError as error:
            member.disconnect()
            if self._supervisor.stop.is_set():
                return
            if self._membership is None:
                raise
            logger.error("%s; it will be started again", error)
        await asyncio.wait([reading])
        self._remove(member)

    async def _set_up_worker(self, member: Member) -> None:
        """Send a new worker the settings and any reload that happened meanwhile, then mark it as ready."""
        assigned = self.processing
        member.heartbeat = await member.ask(protocol.Assemble(assigned.bundle))
        async with self.changing:
            if self.processing is not assigned:
                await member.ask(protocol.Prepare(self.processing.bundle))
                unused = [] if assigned.serial in self.prepared else [Discarded(assigned.serial)]
                member.send(protocol.Orders([Reconfigured(self.processing.serial), *unused], {}))
            for prepared in self.prepared.values():
                if prepared not in (assigned, self.processing):
                    await member.ask(protocol.Prepare(prepared.bundle, is_reload=False))
            if self.is_closed:
                member.send(protocol.Stop(0))
                return
            if earlier := self.ready.get(member.index):
                self._remove(earlier)
            self.ready[member.index] = self.latest[member.index] = member
            self._joined.set()
            if self._membership:
                self._membership.admit(member)

    def _remove(self, member: Member) -> None:
        member.disconnect()
        if self.ready.get(member.index) is member:
            del self.ready[member.index]
            if self._membership:
                self._membership.lose(member)

    def _read(self, member: Member) -> None:
        try:
            while True:
                messages = member.link.receive()
                member.heard_at = time.monotonic()
                if not member.handle(messages[0]) and self._membership:
                    self._membership.on_messages(member, messages)
        except LinkClosedError:
            member.disconnect()
