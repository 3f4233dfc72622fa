"""A daemon's message as one line, for people or for programs."""

import json
import time
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ingestd.results.messages import AnalysisMessage, End, Message, Result, Saved, Start, Status

_MOST_JSON_VALUES = 65_536
_MOST_RANGES = 5


def as_json(message: Message) -> str:
    """Strict JSON, in which NaN and infinities are null, as is an array too large to print."""
    record = {
        "topic": message.topic,
        "header": message.header,
        "arrays": {name: _json_values(array) for name, array in message.arrays.items()},
        "lost": message.lost,
        "restarted": message.restarted,
    }
    return json.dumps(record, separators=(",", ":"))


def as_text(message: Message) -> str:
    clock = time.strftime("%H:%M:%S", time.localtime(message.header.get("sent")))
    notes = "[daemon restarted] " if message.restarted else ""
    if message.lost:
        notes += f"[{message.lost} lost] "
    return f"{clock} {notes}{message.topic}  {'  '.join(_details(message))}".rstrip()


def _details(message: Message) -> list[str]:
    header = message.header
    details = [] if header.get("series") is None else [f"series {header['series']}"]
    if isinstance(message, Start):
        expected = header.get("expected")
        details.append("length unknown" if expected is None else f"{expected} frames expected")
    elif isinstance(message, AnalysisMessage):
        details.append(f"channel {message.channel}")
        arrays = dict(message.arrays)
        if isinstance(message, Result) and len(frames := arrays.pop("frame", ())):
            arrays.pop("time", None)
            first, last = np.min(frames), np.max(frames)
            details.append(f"frame {first}" if len(frames) == 1 else f"{len(frames)} frames {first}..{last}")
        details += [f"{name} {_array_in_brief(array)}" for name, array in arrays.items()]
    elif isinstance(message, End):
        details += _ledger_in_brief(message.ledger)
        details += [f"WARNING: {warning}" for warning in message.warnings]
    elif isinstance(message, Saved):
        details += [f"{name} {header[name]}" for name in ("written", "vetoed", "unwritten")]
        details += message.files[:1] + [f"ERROR: {header['error']}"] * bool(header["error"])
    elif isinstance(message, Status):
        details += [str(header.get("state")), f"connections {len(header.get('connections', ()))}"]
        counters = header.get("counters", {})
        details += [f"{name} {value}" for name, value in counters.items() if value or name == "received"]
    return details


def _ledger_in_brief(ledger: dict[str, Any]) -> list[str]:
    details = [f"{'complete' if ledger.get('complete') else 'INCOMPLETE'} ({ledger.get('reason')})"]
    details.append(f"processed {ledger.get('processed')}")
    if ledger.get("expected") is not None:
        details[-1] += f" of {ledger['expected']}"
    details += [f"{name} {ledger[name]}" for name in ("dropped", "corrupt", "duplicate") if ledger.get(name)]
    if ledger.get("missing_count"):
        details.append(f"missing {ledger['missing_count']} ({_ranges(ledger.get('missing', []))})")
    if ledger.get("failed"):
        details.append(f"failed frames {_ranges(ledger['failed'])}")
    if ledger.get("damaged_count"):
        details.append(f"damaged {ledger['damaged_count']} ({_ranges(ledger['damaged'])})")
    if ledger.get("started") is False:
        details.append("start not seen")
    return details


def _ranges(ranges: list[list[int]]) -> str:
    shown = [str(first) if first == last else f"{first}..{last}" for first, last in ranges[:_MOST_RANGES]]
    return ", ".join(shown + ["..."] * (len(ranges) > _MOST_RANGES))


def _array_in_brief(array: NDArray[Any]) -> str:
    """The shape, unless it is a plain list, and the range of the values."""
    shape = f"[{'x'.join(map(str, array.shape))}] " if array.ndim > 1 else ""
    if array.size == 0 or array.dtype.kind not in "biuf":
        return shape + ("empty" if array.size == 0 else array.dtype.name)
    # fmin and fmax ignore NaN and, unlike nanmin, do not warn when all values are NaN.
    low, high = (
        f"{value:.6g}" if array.dtype.kind == "f" else str(int(value))
        for value in (np.fmin.reduce(array, axis=None), np.fmax.reduce(array, axis=None))
    )
    return shape + (low if low == high else f"{low}..{high}")


def _json_values(array: NDArray[Any]) -> Any:
    if array.size > _MOST_JSON_VALUES or array.dtype.kind not in "biuf":
        return None
    if array.dtype.kind != "f":
        return array.tolist()
    values = array.astype(object)
    values[~np.isfinite(array)] = None
    return values.tolist()
