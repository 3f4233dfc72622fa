"""Frames that are stored one in a file: CBF, TIFF or EDF, also compressed as .gz or .bz2."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ingestd.calibration.images import read_image
from ingestd.errors import UserError
from ingestd.files.frames.source import FrameSource


class ImageFiles(FrameSource):
    """Single-image files as one series, in the order given. The first readable one sets shape and type."""

    def __init__(self, paths: Iterable[str | os.PathLike[str]]) -> None:
        self._paths = [Path(path) for path in paths]
        if not self._paths:
            raise UserError("the list of image files is empty")
        image = self._first_readable()
        self._stored_as = image.shape, image.dtype
        name = f"the series that begins with {self._paths[0]}"
        super().__init__(name, len(self._paths), image.shape, image.dtype)
        self.metadata = {"source_file": self._paths[0].name}

    def _first_readable(self) -> NDArray[Any]:
        first_cause = None
        for path in self._paths:
            try:
                return read_image(path)
            except UserError as error:
                first_cause = first_cause or str(error)
        raise UserError(first_cause)

    def _read_pixels(self, out: NDArray[Any], first: int) -> int:
        return self._read_singly(out, first)

    def _pixels(self, first: int, stop: int) -> NDArray[Any]:
        return np.stack([self._image(path) for path in self._paths[first:stop]])

    def _image(self, path: Path) -> NDArray[Any]:
        try:
            image = read_image(path)
        except UserError as error:
            raise ValueError(str(error)) from None
        if (image.shape, image.dtype) != self._stored_as:
            shape, dtype = self._stored_as
            raise ValueError(
                f"{path} is {image.dtype} of shape {image.shape}, in a series of {dtype} of shape {shape}"
            )
        return image
