"""The status document: the `status` topic, and `/status`."""

import dataclasses
import time
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ingestd.daemon import Daemon


def status_document(daemon: "Daemon") -> dict[str, Any]:
    connections, forwarder, results = daemon.intake.connections, daemon.forwarder, daemon.results
    counters = dataclasses.asdict(daemon.engine.counters)
    for name in ("messages", "bytes_received", "oversized"):
        counters[name] = sum(getattr(connection, name) for connection in connections)
    counters |= {"forwarded": forwarder.forwarded, "unforwarded": forwarder.unforwarded}
    outlets = {"publish": results.publish, "push": results.push}
    readers = {name: outlet.reader_count for name, outlet in outlets.items() if outlet}
    if forwarder.outlets:
        readers["forward"] = sum(outlet.reader_count for outlet in forwarder.outlets)
    return {
        "state": daemon.state,
        "uptime_s": time.monotonic() - daemon.started_at,
        "device": daemon.assembly.device.name,
        "config": results.recipe.name,
        "last_reload": daemon.last_reload,
        "connections": [connection.describe() for connection in connections],
        "readers": readers,
        "ring": {
            "memory": daemon.assembly.memory.kind,
            "slots": daemon.ring.slot_count,
            "slots_in_use": daemon.ring.slots_in_use,
            "holding_back": daemon.ring.holding_back,
        },
        "busy_s": dict(daemon.assembly.pipeline.busy_s),
        "open_series": len(daemon.engine.tracker.open),
        "counters": counters,
        "last_ledger": results.last_ledger,
    }
