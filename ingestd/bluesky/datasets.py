"""Finds the datasets of a saved series, and proves that row n of each belongs to the series' n-th frame.

Tiled joins whole datasets and ignores a StreamDatum's indices, so no document can skip a row.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from ingestd.config.fields import suggest
from ingestd.config.files import ALL_FRAMES
from ingestd.errors import UserError
from ingestd.files.nexus.names import channel_name, safe_name
from ingestd.files.nexus.plots import DESCRIPTION
from ingestd.results.control import Outcome

FRAMES = "frames"


class SeriesError(UserError):
    """A series gives no documents, since they could not point at one row for each frame."""


class Wanted(NamedTuple):
    what: str
    """`frames`, or ANALYSIS.ARRAY."""
    channel: str | None


class Layout(NamedTuple):
    """That of one frame's row."""

    shape: tuple[int, ...]
    dtype: str


class Dataset(NamedTuple):
    file: Path
    path: str
    layout: Layout
    unit: str | None
    axes: dict[str, str]
    """The paths of the arrays that hold for all rows, such as `radial`."""


def find_datasets(outcome: Outcome, wanted: Sequence[Wanted], count: int) -> list[Dataset]:
    """Read the headers of the files of a series that was to have `count` frames. Raises SeriesError."""
    try:
        _check_outcome(outcome)
        assert outcome.saved and outcome.ledger
        uid, files = outcome.saved["series_uid"], [Path(name) for name in outcome.files]
        found = []
        for what, channel in wanted:
            channel = _channel(outcome.ledger, channel, count)
            if what == FRAMES:
                found.append(_frames(files, uid, channel, count))
            else:
                found.append(_result(files, uid, what, channel, count))
    except OSError as error:
        raise SeriesError(
            f"cannot read the series' files ({error}); this host must see them at the daemon's paths"
        ) from error
    except SeriesError as error:
        where = f". What there is of it is in {outcome.files[0]} and beside it" if outcome.files else ""
        raise SeriesError(f"the series gives no documents, since {error}{where}") from None
    return found


def _check_outcome(outcome: Outcome) -> None:
    if outcome.state == "aborted" or not outcome.ledger:
        raise SeriesError("it was aborted")
    if not outcome.saved:
        raise SeriesError("the daemon has no output.files")
    if error := outcome.saved["error"]:
        raise SeriesError(f"the daemon {error}")
    if not outcome.complete:
        counts = outcome.ledger | outcome.saved
        keys = ("missing_count", "dropped", "corrupt", "damaged_count", "unwritten")
        faults = [f"{counts[key]} {key.removesuffix('_count')}" for key in keys if counts[key]]
        faults += [f"{name} failed" for name in counts["failed_analyses"]]
        causes = faults or outcome.warnings or ["its start or end message was missed"]
        raise SeriesError(f"it is incomplete ({', '.join(causes)})")


def _channel(ledger: dict[str, Any], channel: str | None, count: int) -> str:
    names: list[str] = list(ledger["channels"])
    if not names:
        raise SeriesError(f"it has no frames, and the plan asked for {count}")
    if channel is None and len(names) > 1:
        raise SeriesError(f"it has the channels {', '.join(names)}; name those that you want in `channels`")
    if channel not in (None, *names):
        raise SeriesError(f"it has no channel {channel!r}, but {', '.join(names)}")
    own = ledger["channels"][channel := channel or names[0]]
    if own["processed"] != count:
        raise SeriesError(f"it has {own['processed']} frames, and the plan asked for {count}")
    if own["duplicate"]:
        raise SeriesError(
            f"{own['duplicate']} frame numbers came twice, so either frame may be the right one"
        )
    return channel


def _frames(files: list[Path], uid: str, channel: str, count: int) -> Dataset:
    for path in (file for file in files if file.name.endswith("_master.h5")):
        with h5py.File(path, "r") as file:
            own = file["entry/ingestd"]
            _check_uid(own["series_uid"], uid)
            if own["channel"].asstr()[()] != channel:
                continue
            if (selection := own["selection"].asstr()[()]) != ALL_FRAMES:
                raise SeriesError(f"only frames with {selection} are kept; leave {FRAMES!r} out of `data`")
            _check_rows(own["frame"], count, "the master")
            data = file["entry/data/data"]
            return Dataset(path, data.name, Layout(data.shape[1:], data.dtype.str), None, {})
    raise SeriesError(f"no frames are kept; leave {FRAMES!r} out of `data`, or change output.files.frames")


def _result(files: list[Path], uid: str, what: str, channel: str, count: int) -> Dataset:
    [path] = (file for file in files if file.suffix == ".nxs")
    with h5py.File(path, "r") as file:
        _check_uid(file["entry/entry_identifier"], uid)
        tables = {
            f"/entry/results/{name}/{channel_name(channel)}": name for name in file.get("entry/results", ())
        }
        entries = {
            f"{name}.{entry['name']}": (table, entry)
            for table, name in tables.items()
            if table in file
            for entry in json.loads(file[table].attrs[DESCRIPTION])["arrays"]
        }
        if what not in entries:
            raise SeriesError(f"it has no result {what!r}; {suggest(what, [FRAMES, *entries])}")
        table, entry = entries[what]
        if not entry["per_frame"]:
            raise SeriesError(f"{what} does not have one row for each frame")
        _check_rows(file[table]["frame"], count, what)
        axes = {
            other["name"]: f"{table}/{safe_name(other['name'])}"
            for its_table, other in entries.values()
            if its_table == table and not (other["per_frame"] or other.get("ragged"))
        }
        data = file[name := f"{table}/{safe_name(entry['name'])}"]
        return Dataset(path, name, Layout(data.shape[1:], data.dtype.str), entry["unit"], axes)


def _check_uid(field: h5py.Dataset, uid: str) -> None:
    if field.asstr()[()] != uid:
        raise SeriesError(f"on this host, {field.file.filename} is the file of another series")


def _check_rows(numbers: h5py.Dataset, count: int, whose: str) -> None:
    """Rows are also left out by `every`, by a reload in mid-series, and by frames of another shape."""
    if len(numbers) != count:
        raise SeriesError(f"{whose} has rows for {len(numbers)} of its {count} frames")
    if (np.diff(numbers[...]) != 1).any():
        raise SeriesError(f"the frames of {whose} are not numbered one after the other")
