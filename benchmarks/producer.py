"""The process that plays the detector, as the cases see it."""

from benchmarks.remote import Remote
from benchmarks.senders import SendfileSender


class Producer(Remote):
    """Sends a series of `count` frames of one workload on any of its lines, one line at a time.

    A daemon and its yardsticks each have a line, so they get the same bytes from the same memory.
    """

    def __init__(self, workload, count, sender=SendfileSender):
        super().__init__(sender, workload.series_maker(), workload.connections, workload.ports)
        self.workload, self.count = workload, count
        self._prepared_count = None

    @property
    def total_frames(self):
        return self.count * self.workload.ports

    def prepare(self):
        """Build the series, unless that is done. It can take seconds, which daemons may use to start."""
        if self._prepared_count != self.count:
            self.wire_bytes = self.call("prepare", self.count)
            self._prepared_count = self.count

    def rates(self, seconds):
        """The figures of a run that took so long over the series."""
        return {
            "frames_per_s": self.total_frames / seconds,
            "gb_per_s": self.wire_bytes / seconds / 1e9,
            "seconds": seconds,
        }


class Line:
    """Addresses at which one receiver is to make all of the workload's connections."""

    def __init__(self, producer):
        self.producer = producer
        self._number, self.addresses = producer.call("listen")

    def begin(self, name, *arguments):
        self.producer.begin(name, self._number, *arguments)

    def result(self):
        return self.producer.result()

    def call(self, name, *arguments):
        return self.producer.call(name, self._number, *arguments)
