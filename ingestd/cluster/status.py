"""The status of a cluster: a line for each worker, which outlasts its restarts, and their totals."""

import dataclasses
from collections import Counter
from typing import Any

from ingestd.cluster.cluster_tracker import ClusterTracker
from ingestd.cluster.member import Member
from ingestd.cluster.protocol import Heartbeat
from ingestd.live.load import Load

# The others are the coordinator's to count.
_COUNTED_BY_WORKERS = (
    "messages",
    "bytes_received",
    "oversized",
    "unreadable",
    "forwarded",
    "unforwarded",
    "decoded_on_host",
    "payload_bytes",
    "payload_bytes_copied",
)


class WorkerStatus:
    def __init__(self, member: Member, forward: list[str]) -> None:
        self.member = member
        self.restarts = 0
        self._forward = forward
        self._earlier: Counter[str] = Counter()
        self._earlier_busy_s: Counter[str] = Counter()

    @property
    def heartbeat(self) -> Heartbeat:
        assert self.member.heartbeat
        return self.member.heartbeat

    @property
    def load(self) -> Load:
        return Load() if self.member.is_gone else self.heartbeat.load

    @property
    def counters(self) -> dict[str, int]:
        own = self.heartbeat.status["counters"]
        return {name: self._earlier[name] + own[name] for name in _COUNTED_BY_WORKERS}

    @property
    def busy_s(self) -> dict[str, float]:
        return {
            name: self._earlier_busy_s[name] + own for name, own in self.heartbeat.status["busy_s"].items()
        }

    def pass_to(self, member: Member) -> None:
        self._earlier, self._earlier_busy_s = Counter(self.counters), Counter(self.busy_s)
        self.member = member
        self.restarts += 1

    def describe(self, books: ClusterTracker) -> dict[str, Any]:
        member, status = self.member, self.heartbeat.status
        counted = {"processed": books.processed_by[member.index], "lost": books.lost_by[member.index]}
        return {
            "worker": member.index,
            "state": "down" if member.is_gone else "running",
            "host": member.host,
            "pid": member.pid,
            "device": status["device"],
            "restarts": self.restarts,
            "forward": self._forward,
            "frames_per_s": self.load.frames_per_s,
            "limit": self.load.limit,
            "ring": status["ring"] | ({"slots_in_use": 0, "holding_back": False} if member.is_gone else {}),
            "counters": counted | self.counters,
        }


def cluster_status(seats: list[WorkerStatus], books: ClusterTracker) -> dict[str, Any]:
    workers = [seat.describe(books) for seat in seats]
    counters = Counter(dataclasses.asdict(books.counters))
    for worker in workers:
        counters.update({name: worker["counters"][name] for name in (*_COUNTED_BY_WORKERS, "lost")})
    readers: Counter[str] = Counter()
    connections = []
    for seat in seats:
        is_up, status = not seat.member.is_gone, seat.heartbeat.status
        readers.update({name: count * is_up for name, count in status["readers"].items()})
        connections += [
            one | {"worker": seat.member.index, "connected": is_up and one["connected"]}
            for one in status["connections"]
        ]
    rings, devices = [worker["ring"] for worker in workers], Counter(worker["device"] for worker in workers)
    return {
        "device": ", ".join(f"{count} x {name}" for name, count in devices.items()),
        "connections": connections,
        "readers": dict(readers),
        "ring": {
            "memory": rings[0]["memory"],
            "slots": sum(ring["slots"] for ring in rings),
            "slots_in_use": sum(ring["slots_in_use"] for ring in rings),
            "holding_back": any(ring["holding_back"] for ring in rings),
        },
        "busy_s": {stage: sum(seat.busy_s[stage] for seat in seats) for stage in seats[0].busy_s},
        "open_series": len(books.tracker.open),
        "counters": dict(counters),
        "workers": workers,
    }
