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
        "last_reload": daemon.reloader.last,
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


def status_line(status: dict[str, Any], earlier: dict[str, Any]) -> str:
    """For `systemctl status`, with the rates between two status documents."""
    counters, ring, reload = status["counters"], status["ring"], status["last_reload"]
    elapsed_s = max(status["uptime_s"] - earlier["uptime_s"], 1e-3)
    frames, size = (counters[name] - earlier["counters"][name] for name in ("processed", "bytes_received"))
    connected = sum(bool(connection["connected"]) for connection in status["connections"])
    parts = [
        f"{frames / elapsed_s:.0f} frames/s",
        f"{size / elapsed_s / 1e6:.1f} MB/s",
        f"ring {ring['slots_in_use']}/{ring['slots']}" + (" (full)" if ring["holding_back"] else ""),
        f"{connected}/{len(status['connections'])} connected",
        f"{counters['processed']} processed",
        *(f"{counters[name]} {name}" for name in ("dropped", "corrupt") if counters[name]),
        f"config {status['config']}",
    ]
    if reload and reload["outcome"] == "refused":
        parts.append("last reload refused")
    if reload and reload["needs_restart"]:
        parts.append(f"restart needed for {' '.join(reload['needs_restart'])}")
    return ", ".join(parts)
