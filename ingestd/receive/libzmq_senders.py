"""Tells the senders on a bound libzmq socket apart, so that each has a connection as on the direct transport.

libzmq merges their messages into one queue. It does name the file descriptor that each message came from,
and reports on a monitor socket when a descriptor is accepted or closed.

A new sender can get the descriptor of one that has just left, while messages of that one are still queued.
Nothing tells those two apart, so they share a connection for the moment, and that is logged.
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
        self._intake = intake
        self._endpoint = endpoint
        self._first = first
        self._vacant = [first]
        self._shaking_hands: list[int] = []
        # How many of those have finished. It is negative while a sender's message is ahead of that report.
        self._handshakes = 0
        # Descriptors that were closed, and whose messages may still be in libzmq's queue.
        self._closed: set[int] = set()
        self._shared: set[int] = set()

    @property
    def unsettled(self) -> set[int]:
        """The descriptors on which a sender has left that still counts, since it may have messages queued."""
        return self._closed | self._shared

    def note_event(self, event: int, descriptor: int) -> None:
        if event == zmq.EVENT_ACCEPTED:
            self._shaking_hands.append(descriptor)
        elif event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            # This event names no descriptor. While a peer has not answered, the others are therefore admitted
            # only with their first messages.
            self._handshakes += 1
            while 0 < len(self._shaking_hands) <= self._handshakes:
                self.admit(self._shaking_hands[0])
        elif event == zmq.EVENT_DISCONNECTED:
            if descriptor in self._shaking_hands:
                self._shaking_hands.remove(descriptor)
                self._handshakes -= self._handshakes > 0
            self._closed.add(descriptor)

    def admit(self, descriptor: int) -> Connection:
        if descriptor in self._shaking_hands:
            self._shaking_hands.remove(descriptor)
            self._handshakes -= 1
            self._closed.discard(descriptor)
        elif descriptor != _UNKNOWN_DESCRIPTOR:
            # A sender's last messages can reach the queue just after the report that it has left.
            self._closed.add(descriptor)
        if connection := self.by_descriptor.get(descriptor):
            self._shared.add(descriptor)
            self._intake.log.warn(
                "senders",
                f"{self._endpoint}: a sender came before the last one's messages were read, so the two may "
                "be mixed up; `transport: direct` keeps them apart",
            )
        elif self._vacant:
            connection = self._vacant.pop()
        else:
            connection = self._intake.add_connection(self._endpoint, self._first)
        self.by_descriptor[descriptor] = connection
        connection.mark_connected()
        logger.info("%s: connection %d is up", connection.endpoint, connection.number)
        return connection

    def settle(self, descriptors: set[int]) -> None:
        """Stop counting the senders that had left when libzmq's queue was last found empty."""
        for descriptor in descriptors:
            connection = self.by_descriptor.get(descriptor)
            if connection and descriptor in self._shared:
                # The tracker must count two senders for as long as it gets their messages in mixed order.
                if connection.messages_parsed < connection.messages:
                    continue
                self._shared.remove(descriptor)
                connection.peers = 1
            elif descriptor in self._closed:
                self._closed.remove(descriptor)
                if connection:
                    del self.by_descriptor[descriptor]
                    connection.peers = 0
                    self._vacant.append(connection)
                    logger.info("%s: connection %d ended", connection.endpoint, connection.number)

    def close(self) -> None:
        for connection in self.by_descriptor.values():
            connection.peers = 0
