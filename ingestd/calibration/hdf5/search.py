"""Choose the dataset that a user means by `FILE`, `FILE::/group` or `FILE::/dataset`."""

from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import h5py

from ingestd.calibration.hdf5.links import AbsentError, lookup, walk
from ingestd.calibration.hdf5.nexus import find_signal, holds_images, is_pixel_mask, unsearched
from ingestd.config.fields import suggest
from ingestd.errors import UserError

_MAX_LISTED = 12


class Found(NamedTuple):
    path: str
    warnings: list[str]


class Contents(NamedTuple):
    """What lies below a group, links followed."""

    shapes: dict[str, tuple[int, ...]]
    """The shape of each dataset of images, by its path."""
    absent: list[AbsentError]

    @classmethod
    def of(cls, file: h5py.File, start: str) -> "Contents":
        contents = cls({}, [])
        for path, item in walk(file[start], start):
            if isinstance(item, AbsentError):
                contents.absent.append(item)
            elif holds_images(item):
                contents.shapes[path] = item.shape
        return contents

    def only(
        self, file: h5py.File, candidates: list[str], kind: str = "images", *, as_mask: bool = False
    ) -> Found:
        """The one candidate. Raises UserError if there is none, or more than one."""
        if len(candidates) == 1:
            return Found(candidates[0], unsearched(self.absent))
        if candidates:
            example = next(filter(is_pixel_mask, candidates), candidates[0]) if as_mask else candidates[0]
            raise UserError(
                f"it holds {len(candidates)} {kind} ({', '.join(candidates[:_MAX_LISTED])}); "
                f"name one, as in {Path(file.filename).name}::{example}"
            )
        raise self.absent[0] if self.absent else UserError("it holds no image there")


def only_image(file: h5py.File, start: str, *, as_mask: bool = False) -> Found:
    contents = Contents.of(file, start)
    return contents.only(file, list(contents.shapes), as_mask=as_mask)


def find_dataset(
    file: h5py.File, named: str | None, guess: Callable[[h5py.File, str], Found] = only_image
) -> Found:
    """The named dataset, or else the group's NeXus signal, or else what `guess` finds below the group.

    Raises UserError with a text that calls the file "it".
    """
    start = str(PurePosixPath("/", (named or "").lstrip("/")))
    item = lookup(file, start)
    if isinstance(item, h5py.Dataset):
        return Found(start, [])
    if not isinstance(item, h5py.Group):
        images = list(Contents.of(file, "/").shapes)
        remedy = suggest(start, images[:_MAX_LISTED]) if images else "it holds no image at all"
        raise UserError(f"it has no {named}; {remedy}")
    signal, warnings = find_signal(file, start)
    return guess(file, start) if signal is None else Found(signal, warnings)
