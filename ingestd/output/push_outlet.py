"""The sockets of `output.push` and `output.forward`."""

from ingestd.config.access import OutputCurve
from ingestd.config.endpoint import Endpoint
from ingestd.config.quantities import format_size
from ingestd.output.outlet import QUEUE_ENTRY_BYTES, WRITE_BYTES, OutgoingMessages, Outlet, Reader

# Between two writes the thread waits for the GIL, while the socket runs empty. Frames come fast enough for
# that to matter, so more of them are taken at once.
_RAW_WRITE_BYTES = 4 * WRITE_BYTES


class PushOutlet(Outlet):
    """A PUSH socket. Each entry goes to one reader, and stays queued until a reader takes it.

    The queue has no limit of its own: the caller must bound `queued_bytes`.
    """

    socket_type = "PUSH"

    def __init__(
        self,
        endpoint: Endpoint,
        key: str,
        curve: OutputCurve | None = None,
        *,
        carries_raw_data: bool = False,
    ) -> None:
        """Lost raw data cannot be made again, so with `carries_raw_data` any possible loss is a warning."""
        super().__init__(endpoint, key, curve)
        self._carries_raw_data = carries_raw_data

    @property
    def queued(self) -> list[OutgoingMessages]:
        """The entries that no reader has taken."""
        with self._changed:
            return list(self._queue)

    def put(self, entry: OutgoingMessages) -> None:
        with self._changed:
            self._queue.append(entry)
            self.queued_bytes += entry.size + QUEUE_ENTRY_BYTES
            if self._can_write_at_once() and (
                idle := next((r for r in self._readers if not r.writing), None)
            ):
                # Move this reader to the end of the list, so that readers take turns.
                self._readers.append(self._readers.pop(self._readers.index(idle)))
                self._write_at_once(idle)
            else:
                self._changed.notify()

    def _take(self, reader: Reader) -> list[OutgoingMessages]:
        taken: list[OutgoingMessages] = []
        size, enough = 0, _RAW_WRITE_BYTES if self._carries_raw_data else WRITE_BYTES
        # What a leaving reader has not been sent comes back to the front, and nothing may overtake it.
        while self._queue and size < enough and not self._leaving:
            taken.append(self._queue.popleft())
            size += taken[-1].size + QUEUE_ENTRY_BYTES
        return taken

    def _settle(self, reader: Reader, entries: list[OutgoingMessages], written_bytes: int) -> None:
        unsent = []
        for entry in entries:
            size, count = entry.size, entry.count
            if written_bytes >= size:
                reader.messages_written += count
                entry.sent()
                self.queued_bytes -= size + QUEUE_ENTRY_BYTES
            else:
                entry.interrupted(max(0, written_bytes))
                reader.messages_written += count - entry.count
                self.queued_bytes -= size - entry.size
                unsent.append(entry)
            written_bytes -= size
        if unsent:
            self._queue.extendleft(reversed(unsent))
            self._changed.notify_all()

    def _log_arrival(self, reader: Reader) -> None:
        if (count := self.reader_count) <= 1:
            super()._log_arrival(reader)
        else:
            self._log.warn(
                "sharing",
                f"{self._key}: a further reader has connected: {reader.name}. The {count} readers now share "
                "the messages out, and none gets them all; stop one, unless that is meant",
            )

    def _log_departure(self, reader: Reader, *, is_stopping: bool) -> None:
        if is_stopping:
            return
        text = f"{self._key}: a reader has left: {reader.name}"
        if not reader.messages_written:
            self._log.info("departure", text)
            return
        text += f". It was sent {reader.messages_written} messages, and those that it had not read are lost"
        # On an ipc socket the kernel has freed those bytes by now, so they are known only for TCP.
        if reader.unsent_bytes:
            text += f"; the last {format_size(reader.unsent_bytes)} never reached it"
        if waiting := sum(entry.count for entry in self.queued):
            text += f". {waiting} more are still queued"
        if self._carries_raw_data or reader.unsent_bytes or waiting:
            self._log.warn("loss", text)
        else:
            self._log.info("departure", text)
