"""JUNGFRAU calibration files, as one plane for each gain stage.

Files hold the planes G0, G1, G2 and may go on with HG0, HG1, HG2, which replace them in high-gain mode.
A file of `ingestd pedestal` has SwissFEL's datasets at its root or, for several ports, in a group for each.
"""

from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ingestd.calibration.images import SWISSFEL_MASK, has_dataset, is_hdf5, read_array, read_image
from ingestd.config.fields import split_dataset
from ingestd.errors import ConfigError

STAGES = 3
MODULE_SHAPE = (512, 1024)

SWISSFEL_PLANES = "/gains"  # in pedestal files too
SWISSFEL_NOISE = "/gainsRMS"

FORMAT_VERSION = 1
VERSION_ATTRIBUTE = "ingestd_pedestal_version"
PORTS_GROUP = "/ports"
HIGH_GAIN_ATTRIBUTE = "high_gain"
"""Of three planes of pedestals, whether the first is HG0. It is absent if the frames did not say."""


class _OwnFile(NamedTuple):
    """What a file of `ingestd pedestal` says of itself."""

    ports: list[str]
    high_gain: dict[str, bool]
    """By the path of the pedestals."""


def is_own_pedestal(file: Path) -> bool:
    """Whether `ingestd pedestal` wrote this file."""
    return _describe(file) is not None


def ports_in(pedestal: object) -> list[str]:
    """The channels of a pedestal file that has a group for each port. Any other setting has none."""
    if not isinstance(pedestal, Path) or split_dataset(pedestal)[1] is not None:
        return []
    own = _describe(pedestal)
    return own.ports if own else []


def select_port(pedestal: Path | Sequence[Path], channel: str, high_gain: bool) -> Path | Sequence[Path]:
    """Narrow a file of `ingestd pedestal` to one channel's pedestals, and check their gain mode.

    Any other pedestal is returned as it is.
    """
    if not isinstance(pedestal, Path):
        return pedestal
    file, dataset = split_dataset(pedestal)
    if (own := _describe(file)) is None:
        return pedestal
    if dataset is None:
        if own.ports and channel not in own.ports:
            raise ConfigError(
                f"{file} has no pedestals for channel {channel!r}, only for ports {', '.join(own.ports)}; "
                "take darks with the present input.endpoints"
            )
        dataset = f"{PORTS_GROUP}/{channel}{SWISSFEL_PLANES}" if own.ports else SWISSFEL_PLANES
    if own.high_gain.get(str(PurePosixPath("/", dataset)), high_gain) != high_gain:
        raise ConfigError(
            f"the darks of {file} were {'not ' if high_gain else ''}taken in high gain; set "
            f"corrections.jungfrau.high_gain to {str(not high_gain).lower()}, or take the darks again"
        )
    return Path(f"{file}::{dataset}")


def read_pedestal(source: Path | Sequence[Path], high_gain: bool = False) -> NDArray[np.float32]:
    """Pedestals in ADU as (3, rows, columns), from one file or from a file for each stage.

    A file of three planes serves in high-gain mode too, since dark runs are taken in the mode in use.
    """
    if isinstance(source, Path):
        planes = _read_headerless(source, "<f4", (3, 4)) if _is_headerless(source) else _read_planes(source)
        return _select_stages(planes, high_gain)
    images = [
        _read_headerless(path, "<f4", (1,))[0] if _is_headerless(path) else read_image(path)
        for path in source
    ]
    if len(images) != STAGES or len({image.shape for image in images}) != 1:
        shapes = ", ".join(f"{path} is {image.shape}" for path, image in zip(source, images, strict=True))
        raise ConfigError(f"a pedestal needs three images of one shape, but {shapes}")
    return np.stack(images).astype(np.float32)


def read_gain(
    source: Path | Sequence[float], shape: tuple[int, ...] | None, high_gain: bool = False
) -> NDArray[np.float32]:
    """Gains in ADU per keV as (3, rows, columns), from a file or from a number for each stage.

    `shape` is the pedestal's, with or without its first axis. A file must agree with it. Without a shape,
    numbers give one row and column.
    """
    rows, columns = shape[-2:] if shape else (1, 1)
    if not isinstance(source, Path):
        return np.tile(np.asarray(source, np.float32).reshape(STAGES, 1, 1), (1, rows, columns))
    planes = _read_headerless(source, "<f8", (3, 4, 6)) if _is_headerless(source) else _read_planes(source)
    if high_gain and len(planes) == STAGES:
        raise ConfigError(
            f"{source} has only the planes G0, G1 and G2, and high_gain needs a fourth for HG0; "
            "name a file that has it, or give three numbers"
        )
    if shape and planes.shape[1:] != (rows, columns):
        raise ConfigError(
            f"the gains in {source} have shape {planes.shape[1:]}, but the pedestal has {(rows, columns)}; "
            "both must cover the pixels of one channel"
        )
    return _select_stages(planes, high_gain)


def read_pixel_mask(pedestal: Path | Sequence[Path]) -> NDArray[np.bool_] | None:
    """The bad pixels that a SwissFEL pedestal file lists; None for any other pedestal."""
    if not isinstance(pedestal, Path):
        return None
    file, dataset = split_dataset(pedestal)
    group = PurePosixPath("/", dataset or "").parent
    mask = f"{group}{SWISSFEL_MASK}" if str(group.parent) == PORTS_GROUP else SWISSFEL_MASK
    if not has_dataset(file, mask):
        return None
    return read_image(Path(f"{file}::{mask}")).astype(np.bool_)


def _describe(file: Path) -> _OwnFile | None:
    """None for any other file, and for one that cannot be read: whoever reads its values reports why."""
    try:
        if not is_hdf5(file):
            return None
        from ingestd.calibration.hdf5.calibration_file import open_file

        with open_file(file) as root:
            if (version := root.attrs.get(VERSION_ATTRIBUTE)) is None:
                return None
            if version != FORMAT_VERSION:
                raise ConfigError(
                    f"{file} is a pedestal file of version {version}, and this ingestd reads version "
                    f"{FORMAT_VERSION}: upgrade it"
                )
            ports = list(root.get(PORTS_GROUP, ()))
            groups = [f"{PORTS_GROUP}/{port}" for port in ports] or [""]
            modes = {
                planes.name: bool(planes.attrs[HIGH_GAIN_ATTRIBUTE])
                for planes in (root[group + SWISSFEL_PLANES] for group in groups)
                if HIGH_GAIN_ATTRIBUTE in planes.attrs
            }
            return _OwnFile(ports, modes)
    except (OSError, ValueError, KeyError, RuntimeError):
        return None


def _is_headerless(path: Path) -> bool:
    return path.suffix.lower() in (".bin", ".raw")


def _read_headerless(path: Path, dtype: str, plane_counts: tuple[int, ...]) -> NDArray[Any]:
    # Assume whole modules, because the file size cannot tell three whole modules from six half modules.
    plane_bytes = MODULE_SHAPE[0] * MODULE_SHAPE[1] * np.dtype(dtype).itemsize
    sizes = [count * plane_bytes for count in plane_counts]
    try:
        if (size := path.stat().st_size) in sizes:
            return np.fromfile(path, dtype).reshape(-1, *MODULE_SHAPE)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    remedy = "list the files of all three stages" if size == plane_bytes else "save other layouts as .npy"
    raise ConfigError(
        f"{path} has {size} bytes, but a headerless file here has {' or '.join(map(str, sizes))}: "
        f"{' or '.join(map(str, plane_counts))} x 512 x 1024 {np.dtype(dtype).name}; {remedy}"
    )


def _read_planes(path: Path) -> NDArray[Any]:
    file, dataset = split_dataset(path)
    is_swissfel = dataset is None and has_dataset(file, SWISSFEL_PLANES)
    planes = read_array(Path(f"{file}::{SWISSFEL_PLANES}") if is_swissfel else path)
    if planes.ndim != 3 or len(planes) not in (3, 4, 6):
        raise ConfigError(
            f"{path} has shape {planes.shape}; (planes, rows, columns) is needed, "
            "with a plane for each gain stage: 3, or 4 or 6 with the high-gain ones"
        )
    return planes


def _select_stages(planes: NDArray[Any], high_gain: bool) -> NDArray[np.float32]:
    stages = planes[:STAGES].astype(np.float32)
    if high_gain:
        stages[: len(planes) - STAGES] = planes[STAGES:]
    return stages
