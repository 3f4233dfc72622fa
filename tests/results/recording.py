"""A stand-in for the daemon whose messages go into a list."""

from ingestd.results.messages import decode
from tests.commands import Publisher


class _Recorder(list):
    last_endpoint = b""

    def send_multipart(self, parts):
        self.append(decode(list(map(memoryview, parts))))


def recording():
    """Give a `Publisher`, and the list that gets its messages."""
    return Publisher(messages := _Recorder()), messages
