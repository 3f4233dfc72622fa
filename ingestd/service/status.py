"""The line that `systemctl status` shows."""

from typing import Any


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
    if files := status.get("files"):
        parts.append(files["error"] or f"{files['written']} written")
    if workers := status.get("workers"):
        parts.append(f"{sum(one['state'] == 'running' for one in workers)}/{len(workers)} workers")
    if reload and reload["outcome"] == "refused":
        parts.append("last reload refused")
    if reload and reload["needs_restart"]:
        parts.append(f"restart needed for {' '.join(reload['needs_restart'])}")
    return ", ".join(parts)
