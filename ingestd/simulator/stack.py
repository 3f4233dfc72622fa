"""An HDF5 or NeXus stack of images, or an EIGER master file, as a stream."""

import bisect
import itertools
import math
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import hdf5plugin
import numpy as np
from numpy.typing import NDArray

from ingestd.errors import UserError
from ingestd.simulator.compress import compress
from ingestd.simulator.geometry import Shape
from ingestd.simulator.streams import EncodedFrames, Stream, find_format

_USUAL_PLACES = ("entry/data/data", "entry/instrument/detector/data")
_DETECTOR = "entry/instrument/detector"
_BITSHUFFLE_CODECS = {2: "bslz4", 3: "bszstd"}

# Factors to the stream's units; "" is a field that states none.
_METRES = {"": 1, "m": 1, "cm": 1e-2, "mm": 1e-3, "um": 1e-6}
_SECONDS = {"": 1, "s": 1, "ms": 1e-3, "us": 1e-6}
_PIXELS = {"": 1, "pixel": 1, "pixels": 1}
_ELECTRONVOLTS = {"": 1, "eV": 1, "keV": 1e3}
_ANGSTROMS = {"": 1, "angstrom": 1, "Angstrom": 1, "A": 1, "nm": 10, "m": 1e10}
_NUMBERS: dict[str, tuple[str, dict[str, Any]]] = {
    "beam_center_x": (f"{_DETECTOR}/beam_center_x", _PIXELS),
    "beam_center_y": (f"{_DETECTOR}/beam_center_y", _PIXELS),
    "count_time": (f"{_DETECTOR}/count_time", _SECONDS),
    "detector_distance": (f"{_DETECTOR}/detector_distance", _METRES),
    "frame_time": (f"{_DETECTOR}/frame_time", _SECONDS),
    "photon_energy": (f"{_DETECTOR}/detectorSpecific/photon_energy", _ELECTRONVOLTS),
    "sensor_thickness": (f"{_DETECTOR}/sensor_thickness", _METRES),
    "threshold_energy": (f"{_DETECTOR}/threshold_energy", _ELECTRONVOLTS),
    "wavelength": ("entry/instrument/beam/incident_wavelength", _ANGSTROMS),
    "x_pixel_size": (f"{_DETECTOR}/x_pixel_size", _METRES),
    "y_pixel_size": (f"{_DETECTOR}/y_pixel_size", _METRES),
}
_TEXTS = ("description", "detector_number", "sensor_material")


@contextmanager
def open_stack(path: Path, dataset: str | None, format: str, warn: Callable[[str], None]) -> Iterator[Stream]:
    """Give the file's frames as one series. They are read as they are sent."""
    stream_type = find_format(format)
    try:
        file = h5py.File(path, "r")
    except OSError as error:
        raise UserError(f"cannot open {path} as HDF5: {error}") from error
    with file:
        datasets = [_named(file, dataset)] if dataset else _data_files(file, warn) or [_find(file)]
        shape, dtype = datasets[0].shape[-2:], datasets[0].dtype
        if any((other.shape[-2:], other.dtype) != (shape, dtype) for other in datasets):
            raise UserError(f"the data files of {path} differ in shape or type: replay them one by one")
        payloads = _Payloads(datasets, stream_type.encodings.values())
        if not payloads or 0 in shape:
            raise UserError(f"{path} holds no frames")
        experiment = _experiment(file)
        yield stream_type(
            EncodedFrames(shape, dtype, payloads.encoding, payloads),
            len(payloads),
            frame_time=max(experiment.pop("frame_time", 0.001), 0.0),
            mask=_mask(file, shape),
            experiment=experiment,
        )


class _Payloads(Sequence[bytes]):
    """The frames of several datasets in a row: stored chunks where possible, else plain pixels."""

    def __init__(self, datasets: list[h5py.Dataset], carried: Collection[str]) -> None:
        self._datasets = datasets
        self._stored_as = [_chunk_encoding(dataset) for dataset in datasets]
        self.encoding = next((found for found in self._stored_as if found and found in carried), "none")
        self._firsts = [0, *itertools.accumulate(math.prod(dataset.shape[:-2]) for dataset in datasets)]

    def __len__(self) -> int:
        return self._firsts[-1]

    def __getitem__(self, number: Any) -> Any:
        which = bisect.bisect_right(self._firsts, number) - 1
        dataset = self._datasets[which]
        index = tuple(map(int, np.unravel_index(number - self._firsts[which], dataset.shape[:-2])))
        if self._stored_as[which] == self.encoding and (chunk := _stored_chunk(dataset, index)):
            return chunk
        try:
            return compress(dataset[index], self.encoding)
        except OSError as error:
            raise UserError(f"cannot read frame {number} from {dataset.file.filename}: {error}") from error


def _stored_chunk(dataset: h5py.Dataset, index: tuple[int, ...]) -> bytes | None:
    try:
        skipped_filters, chunk = dataset.id.read_direct_chunk((*index, 0, 0))
    except (OSError, RuntimeError):  # never written: an ordinary read gives the fill value
        return None
    return None if skipped_filters else bytes(chunk)


def _chunk_encoding(dataset: h5py.Dataset) -> str | None:
    """What a chunk is on the wire, if it is one whole frame in a detector's encoding."""
    if dataset.chunks != (1,) * (dataset.ndim - 2) + dataset.shape[-2:]:
        return None
    properties = dataset.id.get_create_plist()
    if properties.get_nfilters() != 1:
        return None
    filter_id, _, parameters, _ = properties.get_filter(0)
    if (
        filter_id == hdf5plugin.Bitshuffle.filter_id
        and len(parameters) > 4
        and parameters[2] == dataset.dtype.itemsize
    ):
        return _BITSHUFFLE_CODECS.get(parameters[4])
    return "lz4-hdf5" if filter_id == hdf5plugin.LZ4.filter_id else None


def _is_stack(item: object, least_dimensions: int = 3) -> bool:
    return isinstance(item, h5py.Dataset) and item.ndim >= least_dimensions


def _named(file: h5py.File, name: str) -> h5py.Dataset:
    if not _is_stack(dataset := file.get(name), least_dimensions=2):
        stacks = ", ".join(_all_stacks(file)) or "none"
        raise UserError(f"{file.filename} has no images at {name}; its stacks are: {stacks}")
    return dataset


def _data_files(file: h5py.File, warn: Callable[[str], None]) -> list[h5py.Dataset]:
    """What an EIGER master file links to. That of an aborted series also names files never written."""
    group = file.get("entry/data")
    if not isinstance(group, h5py.Group):
        return []
    names = sorted(name for name in group if re.fullmatch(r"data_\d{6}", name))
    datasets = list(itertools.takewhile(_is_stack, map(group.get, names)))
    if unread := names[len(datasets) :]:
        absent = getattr(group.get(unread[0], getlink=True), "filename", unread[0])
        if not datasets or any(_is_stack(group.get(name)) for name in unread):
            raise UserError(
                f"cannot open {absent}, which {file.filename} links to: put it in the same folder"
            )
        warn(f"Cannot open {absent}: playing the first {len(datasets)} of {len(names)} data files")
    return datasets


def _find(file: h5py.File) -> h5py.Dataset:
    for candidate in (_default_signal(file), *map(file.get, _USUAL_PLACES)):
        if _is_stack(candidate):
            return candidate
    stacks = _all_stacks(file)
    if len(stacks) != 1:
        found = f"several stacks ({', '.join(stacks)})" if stacks else "no stack of images"
        raise UserError(f"{file.filename} holds {found}: name a dataset, as in {file.filename}::/path")
    return file[stacks[0]]


def _default_signal(file: h5py.File) -> object:
    """Follow NeXus's `default` attributes to a `signal`."""
    item, seen = file, []
    while isinstance(item, h5py.Group) and item not in seen:
        seen.append(item)
        name = _text(item.attrs.get("signal", item.attrs.get("default")))
        item = item.get(name) if name else None
    return item


def _all_stacks(file: h5py.File) -> list[str]:
    names: list[str] = []
    file.visititems(lambda name, item: names.append(f"/{name}") if _is_stack(item) else None)
    return names


def _mask(file: h5py.File, shape: Shape) -> NDArray[Any] | None:
    for place in (f"{_DETECTOR}/pixel_mask", f"{_DETECTOR}/detectorSpecific/pixel_mask"):
        if isinstance(mask := file.get(place), h5py.Dataset) and mask.shape == shape:
            return np.asarray(mask)
    return None


def _experiment(file: h5py.File) -> dict[str, Any]:
    """What the file says about beam and detector. A value in a unit that is not known is left out."""
    found: dict[str, Any] = {}
    for name, (place, factors) in _NUMBERS.items():
        item = file.get(place)
        if isinstance(item, h5py.Dataset) and item.size == 1 and item.dtype.kind in "iuf":
            value = float(item[()].item()) * factors.get(_text(item.attrs.get("units")), math.nan)
            if math.isfinite(value):
                found[name] = value
    for name in _TEXTS:
        if isinstance(item := file.get(f"{_DETECTOR}/{name}"), h5py.Dataset) and (text := _text(item[()])):
            found[name] = text
    return found


def _text(value: object) -> str:
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.item()
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value if isinstance(value, str) else ""
