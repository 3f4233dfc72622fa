"""The files that a daemon needs to make sense of simulated frames."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ingestd.errors import UserError
from ingestd.simulator import small_angle
from ingestd.simulator.frames import PATTERNS_WITH_GAPS, jungfrau_gains, jungfrau_pedestals
from ingestd.simulator.geometry import Shape, module_gaps, poni_text
from ingestd.simulator.jungfrau import assembled_gains
from ingestd.simulator.modules import ModuleGrid


def write(folder: Path, pattern: str, shape: Shape) -> list[Path]:
    """Write the geometry, and the mask or JUNGFRAU's pedestals and gains. Nothing is overwritten."""
    arrays: dict[str, NDArray[Any]]
    if pattern == "jungfrau":
        arrays = {"pedestal.npy": jungfrau_pedestals(shape), "gain.npy": jungfrau_gains(shape)}
    elif pattern in PATTERNS_WITH_GAPS:
        arrays = {"mask.npy": module_gaps(shape).astype(np.uint8)}
    else:
        raise UserError(
            f"only the {', '.join(PATTERNS_WITH_GAPS)} and jungfrau patterns have calibration files, "
            f"not {pattern}"
        )
    return _write(folder, poni_text(shape, pattern in small_angle.PATTERNS), arrays)


def write_assembled(folder: Path, grid: ModuleGrid) -> list[Path]:
    """Write the geometry and the gains of a whole JUNGFRAU. Its pedestals come from dark runs."""
    return _write(folder, poni_text(grid.shape), {"gain.npy": assembled_gains(grid)})


def _write(folder: Path, poni: str, arrays: dict[str, NDArray[Any]]) -> list[Path]:
    geometry = folder / "geometry.poni"
    paths = [geometry, *(folder / name for name in arrays)]
    if taken := [path for path in paths if path.exists()]:
        raise UserError(f"{taken[0]} exists: remove it, or choose another folder")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        geometry.write_text(poni)
        for name, array in arrays.items():
            np.save(folder / name, array)
    except OSError as error:
        raise UserError(f"cannot write to {folder} ({error.strerror}): choose another folder") from error
    return paths
