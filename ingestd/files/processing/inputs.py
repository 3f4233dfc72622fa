"""Which of the files that a user names make a series."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import h5py

from ingestd.calibration.images import HDF5_SUFFIXES
from ingestd.files.frames.hdf5 import Hdf5Frames
from ingestd.files.frames.images import ImageFiles
from ingestd.files.frames.kept import KeptFrames, is_kept_master
from ingestd.files.frames.source import FrameSource


class StoredSeries(NamedTuple):
    """One HDF5 file, or single-image files."""

    files: list[str]
    is_hdf5: bool

    @property
    def stem(self) -> str:
        """The first file's name without its suffix: `x` for `x.cbf.gz` and for `x.h5::/data`."""
        path = Path(self.files[0].partition("::")[0])
        return Path(path.stem).stem if path.suffix.lower() in (".gz", ".bz2") else path.stem

    def open(self) -> FrameSource:
        if not self.is_hdf5:
            return ImageFiles(self.files)
        return (KeptFrames if is_kept_master(self.files[0]) else Hdf5Frames)(self.files[0])


def group_files(files: Iterable[str | os.PathLike[str]]) -> list[StoredSeries]:
    """Each HDF5 file is a series, and all the other files together are one."""
    found, images = [], StoredSeries([], is_hdf5=False)
    for path in files:
        file = os.fspath(path)
        if _is_hdf5(file):
            found.append(StoredSeries([file], is_hdf5=True))
            continue
        if not images.files:
            found.append(images)
        images.files.append(file)
    return found


def _is_hdf5(file: str) -> bool:
    """The name counts too, so that an absent or damaged HDF5 file does not become a frame of the images."""
    if "::" in file or Path(file).suffix.lower() in HDF5_SUFFIXES:
        return True
    try:
        return bool(h5py.is_hdf5(file))
    except OSError:
        return False
