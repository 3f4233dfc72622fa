"""Tells the senders on a bound libzmq socket apart, so that each has a connection as on the direct transport.

libzmq merges their messages into one queue. It does name the file descriptor that each message came from,
and reports on a monitor socket when a descriptor is accepted or closed.
"""

import logging

import zmq

from ingestd.config.endpoint import Endpoint
from ingestd.receive.intake import Intake
from ingestd.receive.span import Connection

# libzmq keeps no descriptor with the messages of a ZMTP 2 peer, so all of those count as one sender.
_UNKNOWN_DESCRIPTOR = -1

logger = logging.getLogger(__name__)


def descriptor_of(part: zmq.Frame) -> int:
    try:
        return int(part.get(zmq.SRCFD))
    except zmq.ZMQError:
        return _UNKNOWN_DESCRIPTOR


class Senders:
    def __init__(self, intake: Intake, endpoint: Endpoint, first: Connection) -> None:
        self.by_descriptor: dict[int, Connection] = {}
        self.is_backed_up = False
        """The socket has not been read to its end since the input was last held back."""
        self._intake = intake
        self._endpoint = endpoint
        self._first = first
        self._vacant = [first]
        self._shaking_hands: list[int] = []
        # Descriptors that were closed, and whose messages may still be in libzmq's queue.
        self._closed: set[int] = set()

    @property
    def has_departures(self) -> bool:
        return bool(self._closed)

    def note_event(self, event: int, descriptor: int) -> None:
        if event == zmq.EVENT_ACCEPTED:
            self._shaking_hands.append(descriptor)
        elif event == zmq.EVENT_HANDSHAKE_SUCCEEDED and self._shaking_hands:
            # This event names no descriptor. A peer that never answers stays longest, so take the latest. If
            # that is wrong, the real sender is admitted with its first message.
            self.admit(self._shaking_hands[-1])
        elif event == zmq.EVENT_DISCONNECTED:
            if descriptor in self._shaking_hands:
                self._shaking_hands.remove(descriptor)
            self._closed.add(descriptor)

    def admit(self, descriptor: int) -> Connection:
        if descriptor in self._shaking_hands:
            self._shaking_hands.remove(descriptor)
            self._closed.discard(descriptor)
        elif descriptor != _UNKNOWN_DESCRIPTOR:
            # A sender's last messages can reach the queue just after the report that it has left.
            self._closed.add(descriptor)
        if (connection := self.by_descriptor.get(descriptor)) is None:
            connection = self.by_descriptor[descriptor] = (
                self._vacant.pop()
                if self._vacant
                else self._intake.add_connection(self._endpoint, self._first)
            )
        elif self.is_backed_up:
            self._intake.log.warn(
                "senders",
                f"{self._endpoint}: a sender left and another came while the input was held back, so their "
                "messages may be mixed up; `transport: direct` keeps them apart",
            )
        connection.mark_connected()
        logger.info("%s: connection %d is up", connection.endpoint, connection.number)
        return connection

    def note_drained(self) -> None:
        """All that libzmq had queued has been delivered, so the senders that have left are done with."""
        self.is_backed_up = False
        while self._closed:
            if connection := self.by_descriptor.pop(self._closed.pop(), None):
                connection.peers = 0
                self._vacant.append(connection)
                logger.info("%s: connection %d ended", connection.endpoint, connection.number)

    def close(self) -> None:
        for connection in self.by_descriptor.values():
            connection.peers = 0
