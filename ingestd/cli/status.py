"""`ingestd status`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ingestd.cli.options import TokenFile
from ingestd.errors import UserError

_TIMEOUT_S = 10.0
_SHOWN_SERIES = 8
_FRAME_COUNTS = ("received", "processed", "dropped", "corrupt", "duplicate", "late")


def status(
    address: Annotated[str, typer.Argument(help="The daemon's http, as HOST:PORT.")] = "127.0.0.1:8560",
    json: Annotated[bool, typer.Option("--json", help="Print the JSON of /status.")] = False,
    token_file: TokenFile = None,
) -> None:
    """Ask a running daemon for its state. The exit status is 1 if it does not answer, or is not healthy."""
    import msgspec

    body = _fetch(address, token_file)
    try:
        document = msgspec.json.decode(body)
        rows = _rows(document)
    except (msgspec.DecodeError, KeyError, TypeError) as error:
        raise UserError(f"{address} is not an ingestd daemon; give the address of its `http` key") from error
    print(body.decode() if json else "\n".join(f"{label:<12} {text}" for label, text in rows))
    if not document["healthy"]:
        cause = (document.get("files") or {}).get("error")
        raise UserError(cause or "the daemon's pipeline has failed or hangs; see its log")


def _fetch(address: str, token_file: Path | None) -> bytes:
    import http.client
    from contextlib import closing

    from ingestd.config.http_address import HostAndPort
    from ingestd.results.control import read_token

    headers = {"Authorization": f"Bearer {read_token(token_file)}"} if token_file else {}
    try:
        where = HostAndPort.parse(address)
    except ValueError as error:
        raise UserError(str(error)) from error
    try:
        # Unlike urllib, http.client ignores http_proxy. Facilities often set a proxy that cannot reach the
        # beamline's hosts.
        with closing(http.client.HTTPConnection(where.host, where.port, timeout=_TIMEOUT_S)) as connection:
            connection.request("GET", "/status", headers=headers)
            response = connection.getresponse()
            if response.status == http.HTTPStatus.UNAUTHORIZED:
                cause = f"refuses the token in {token_file}" if token_file else "needs its token"
                raise UserError(
                    f"{where} {cause}; give --token-file with a copy of the daemon's http.token_file"
                )
            return response.read()
    except (OSError, http.client.HTTPException) as error:
        cause = getattr(error, "strerror", None) or "no HTTP answer"
        raise UserError(
            f"cannot ask {where} ({cause.lower()}): start the daemon with `http: {where}`"
        ) from error


def _rows(document: dict[str, Any]) -> list[tuple[str, str]]:
    from datetime import timedelta

    counters, ring, limit = document["counters"], document["ring"], document["limit"]
    state = document["state"] if document["healthy"] else "NOT HEALTHY"
    pace = f"FALLING BEHIND, the limit is {limit}" if limit else "keeping up"
    rows = [
        ("State", f"{state}, up {timedelta(seconds=round(document['uptime_s']))}"),
        ("Version", document.get("software", "0.1.0")),
        ("Device", document["device"]),
        ("Config", document["config"]),
        ("Rate", f"{document['frames_per_s']:,.1f} frames/s, {pace}"),
        ("Frames", ", ".join(f"{counters[name]:,} {name}" for name in _FRAME_COUNTS)),
        ("Ring", f"{ring['slots_in_use']} of {ring['slots']} slots in use"),
    ]
    for one in document.get("workers", []):
        state = f"{one['frames_per_s']:,.1f} frames/s" if one["state"] == "running" else "DOWN"
        counts = ", ".join(f"{one['counters'][name]:,} {name}" for name in ("processed", "lost"))
        where = f"{one['device']} on {one['host']}"
        rows.append((f"Worker {one['worker']}", f"{state}, {counts}, restarts: {one['restarts']}, {where}"))
    for one in document["connections"]:
        link = "connected" if one["connected"] else "NOT CONNECTED"
        traffic = f"{one['bytes_received'] / 1e6:,.1f} MB, held back for {one['held_back_s']:.1f} s"
        whose = f", worker {one['worker']}" if "worker" in one else ""
        rows.append(("Input", f"{one['endpoint']} {link}, {traffic}{whose}"))
    for name, one in document.get("streams", {}).items():
        link = "connected" if one["connected"] else "NOT CONNECTED"
        counts = ", ".join(f"{one[key]:,} {key}" for key in ("received", "joined", "missing", "malformed"))
        rows.append(("Stream", f"{name}, {one['endpoint']} {link}, {counts}"))
    if readers := document["readers"]:
        rows.append(("Readers", ", ".join(f"{count} on {name}" for name, count in readers.items())))
    if files := document.get("files"):
        counts = ", ".join(f"{files[name]:,} {name}" for name in ("written", "vetoed", "unwritten"))
        room = files["error"] or f"{files['free_bytes'] / 1e9:,.1f} GB free in {files['folder']}"
        rows.append(("Files", f"{counts}; {room}"))
    if (prepared := document.get("prepared")) and (prepared["waiting"] or prepared["kept"]):
        kept = [f"{prepared['kept']} (kept)"] if prepared["kept"] else []
        rows.append(("Prepared", ", ".join(kept + prepared["waiting"])))
    return rows + _series_rows(document)


def _series_rows(document: dict[str, Any]) -> list[tuple[str, str]]:
    """The keys that a daemon of release 0.1.0 does not have are optional."""
    from ingestd.util.logs import printable

    rows, open_series = [], document.get("series", [])
    for one in open_series[:_SHOWN_SERIES]:
        expected = "" if one["expected"] is None else f"{one['expected']:,} expected, "
        counts = f"{one['received']:,} received, {_counts_of(one)}"
        silence = f"no frame for {one['since_frame_s']:.1f} s"
        rows.append(("Open series", f"{_number_of(one)}: {expected}{counts}, {silence}"))
        rows += [("Warning", printable(warning)) for warning in one["warnings"]]
    if len(open_series) > _SHOWN_SERIES:
        rows.append(("Open series", f"and {len(open_series) - _SHOWN_SERIES} more"))
    if ledger := document["last_ledger"]:
        verdict = "complete" if ledger["complete"] else "INCOMPLETE"
        counts = _counts_of(ledger)
        rows.append(("Last series", f"{_number_of(ledger)}, {verdict} ({ledger['reason']}): {counts}"))
        rows += [("Warning", printable(warning)) for warning in ledger.get("warnings", [])]
    return rows


def _counts_of(series: dict[str, Any]) -> str:
    counts = f"{series['processed']:,} processed, {series['missing_count']:,} missing"
    return f"{counts}, {damaged:,} damaged" if (damaged := series.get("damaged_count")) else counts


def _number_of(series: dict[str, Any]) -> str:
    return "unnumbered" if series["series"] is None else str(series["series"])
