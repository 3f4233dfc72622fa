"""The status of a cluster: an entry for each worker, whose counters survive restarts, and the totals."""

from collections import Counter
from typing import Any

from ingestd.cluster.cluster_tracker import ClusterStatistics
from ingestd.cluster.member import Member
from ingestd.cluster.protocol import Heartbeat
from ingestd.live.load import Load

# The coordinator keeps all other counters itself.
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
    "uploaded_bytes",
)
_EMPTY_RING = {"slots_in_use": 0, "slots_for_files": 0, "holding_back": False}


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

    def replace_member(self, member: Member) -> None:
        """Continue with the worker's restarted process, and keep the totals of the earlier ones."""
        self._earlier, self._earlier_busy_s = Counter(self.counters), Counter(self.busy_s)
        self.member = member
        self.restarts += 1

    def describe(self, statistics: ClusterStatistics) -> dict[str, Any]:
        member, status = self.member, self.heartbeat.status
        counted = {
            "processed": statistics.processed_by[member.index],
            "lost": statistics.lost_by[member.index],
        }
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
            "ring": status["ring"] | (_EMPTY_RING if member.is_gone else {}),
            "counters": counted | self.counters,
        }


def cluster_status(lines: list[WorkerStatus], statistics: ClusterStatistics) -> dict[str, Any]:
    workers = [line.describe(statistics) for line in lines]
    counters = Counter(statistics.counters)
    for worker in workers:
        counters.update({name: worker["counters"][name] for name in (*_COUNTED_BY_WORKERS, "lost")})
    readers: Counter[str] = Counter()
    connections = []
    for line in lines:
        is_up, status = not line.member.is_gone, line.heartbeat.status
        readers.update({name: count * is_up for name, count in status["readers"].items()})
        connections += [
            one | {"worker": line.member.index, "connected": is_up and one["connected"]}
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
            "slots_for_files": sum(ring["slots_for_files"] for ring in rings),
            "holding_back": any(ring["holding_back"] for ring in rings),
        },
        "busy_s": {stage: sum(line.busy_s[stage] for line in lines) for stage in lines[0].busy_s},
        "open_series": statistics.open_series,
        "series": statistics.series,
        "counters": dict(counters),
        "workers": workers,
    }
