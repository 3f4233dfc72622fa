"""Writes the file that `corrections.jungfrau.pedestal` reads."""

import os
from datetime import UTC, datetime
from pathlib import Path

import h5py
import numpy as np

from ingestd.calibration import jungfrau
from ingestd.calibration.images import SWISSFEL_MASK
from ingestd.errors import UserError
from ingestd.files.new_files import claim_name, free_name, hidden_beside, sync
from ingestd.pedestal.darks import Stage
from ingestd.pedestal.maps import Bad
from ingestd.pedestal.review import PortReview, Review
from ingestd.util.version import installed_version


def check_writable(path: Path) -> None:
    """Refuse a name before the run, so that no darks are taken in vain."""
    if os.path.lexists(path):
        raise UserError(f"{path} exists: remove it, or choose another name")
    if path.suffix.lower() in (".png", ".bin", ".raw", ".npy"):
        raise UserError(f"the pedestal file is HDF5: name it {path.with_suffix('.h5')}")
    probe = hidden_beside(path, "new")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        probe.touch()
        probe.unlink()
    except OSError as error:
        raise UserError(f"cannot write {path} ({error.strerror}): choose another place") from error


def write_pedestals(path: Path, review: Review) -> Path:
    """The file appears whole. If its name was taken during the run, a number is added to it."""
    hidden = hidden_beside(path, "new")
    try:
        with h5py.File(hidden, "x") as file:
            file.attrs[jungfrau.VERSION_ATTRIBUTE] = jungfrau.FORMAT_VERSION
            file.attrs["creator"] = f"ingestd {installed_version()}"
            file.attrs["file_time"] = datetime.now(UTC).isoformat(timespec="seconds")
            file.attrs["summary"] = review.summary()
            if len(review.ports) == 1:
                _write_port(file, review.ports[0])
            else:
                ports = file.create_group(jungfrau.PORTS_GROUP, track_order=True)
                for port in review.ports:
                    _write_port(ports.create_group(port.darks.name), port)
        sync(hidden)
        return claim_name(hidden, path, lambda: free_name(path))
    except OSError as error:
        raise UserError(f"cannot write {path} ({error.strerror or error}): choose another place") from error
    finally:
        hidden.unlink(missing_ok=True)


def _write_port(group: h5py.Group, port: PortReview) -> None:
    darks, maps, _ = port
    assert maps is not None
    pedestals, noise = (
        group.create_dataset(name.lstrip("/"), data=planes.astype(np.float32))
        for name, planes in (
            (jungfrau.SWISSFEL_PLANES, maps.pedestals),
            (jungfrau.SWISSFEL_NOISE, maps.noise),
        )
    )
    pedestals.attrs["units"] = noise.attrs["units"] = "ADU"
    pedestals.attrs["stages"] = [stage.name for stage in maps.stages]
    pedestals.attrs["frames"] = [darks.frames_in(stage) for stage in maps.stages]
    if darks.knows_gain_mode and len(maps.stages) == jungfrau.STAGES:
        pedestals.attrs[jungfrau.HIGH_GAIN_ATTRIBUTE] = Stage.HG0 in maps.stages
    mask = group.create_dataset(SWISSFEL_MASK.lstrip("/"), data=maps.mask, compression="gzip")
    mask.attrs["bits"] = [f"{bit.value}: {str(bit.name).lower()}" for bit in Bad]
