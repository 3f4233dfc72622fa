"""The status document: the `status` topic, and `/status`."""

import time
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ingestd.service.daemon import Daemon


def status_document(daemon: "Daemon") -> dict[str, Any]:
    results, backend = daemon.results, daemon.backend.status()
    outlets = {"publish": results.publish, "push": results.push}
    readers = {name: outlet.reader_count for name, outlet in outlets.items() if outlet}
    return {
        "state": daemon.state,
        "uptime_s": time.monotonic() - daemon.started_at,
        "config": results.recipe.name,
        "last_reload": daemon.reloader.last,
        **backend,
        "readers": readers | backend["readers"],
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
    if workers := status.get("workers"):
        parts.append(f"{sum(one['state'] == 'running' for one in workers)}/{len(workers)} workers")
    if reload and reload["outcome"] == "refused":
        parts.append("last reload refused")
    if reload and reload["needs_restart"]:
        parts.append(f"restart needed for {' '.join(reload['needs_restart'])}")
    return ", ".join(parts)
