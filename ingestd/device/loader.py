"""The environment that OpenCL's loader and drivers read when the first platform is queried."""

import atexit
import functools
import logging
import os
import shutil
import site
import sys
import tempfile
from pathlib import Path

logger = logging.getLogger(__name__)


@functools.cache
def prepare_opencl_environment() -> None:
    """Give the drivers a writable cache, and register the bundled CPU driver if it is installed.

    Call this before importing PyOpenCL if possible, and always before the first platform query.
    """
    _ensure_writable_cache()
    # When its cache fails, PyOpenCL raises KeyError unless this variable is set. With an empty value it only
    # warns, and compiles afresh.
    os.environ.setdefault("PYOPENCL_CACHE_FAILURE_FATAL", "")
    if runtime := bundled_cpu_runtime():
        _add_driver(runtime)


def use_gpus_of_hip() -> None:
    """Limit OpenCL to the AMD GPUs that HIP may use. Call this before the first platform query.

    Ray gives a worker its AMD GPU in HIP_VISIBLE_DEVICES, which AMD's OpenCL driver ignores. Without this,
    all workers of a host would take its first GPU.
    """
    if devices := os.environ.get("HIP_VISIBLE_DEVICES"):
        os.environ["GPU_DEVICE_ORDINAL"] = devices


def bundled_cpu_runtime() -> Path | None:
    """Intel's CPU driver, if the `cpu` extra has put it in this Python environment."""
    for prefix in (Path(sys.prefix), Path(site.getuserbase())):
        if found := sorted((prefix / "lib").glob("libintelocl.so*")):
            return found[0]
    return None


def _add_driver(library: Path) -> None:
    # Unlike OCL_ICD_VENDORS, this variable adds to the system's drivers.
    listed = [name for name in os.environ.get("OCL_ICD_FILENAMES", "").split(os.pathsep) if name]
    if str(library) not in listed:
        os.environ["OCL_ICD_FILENAMES"] = os.pathsep.join([*listed, str(library)])


def _ensure_writable_cache() -> None:
    """Fall back to a temporary cache folder if the usual one is not writable.

    Without a cache folder PoCL lists no device, and PyOpenCL cannot create a kernel.
    """
    if "POCL_CACHE_DIR" in os.environ and not _can_write_in(Path(os.environ["POCL_CACHE_DIR"])):
        logger.warning("POCL_CACHE_DIR=%s is not writable, and is ignored", os.environ.pop("POCL_CACHE_DIR"))
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path(os.environ.get("HOME", "/")) / ".cache")
    # Test each subfolder: a run under sudo can leave them owned by root inside a writable cache folder.
    if all(_can_write_in(cache / name) for name in ("pocl", "pyopencl", "pytools")):
        return
    try:
        # A private folder, since drivers load code from it.
        temporary = tempfile.mkdtemp(prefix="ingestd-cache-")
    except OSError:
        os.environ["PYOPENCL_NO_CACHE"] = "1"
    else:
        atexit.register(shutil.rmtree, temporary, ignore_errors=True)
        os.environ["XDG_CACHE_HOME"] = temporary
    logger.warning(
        "the cache folder %s is not writable, so kernels are compiled at every start; "
        "set XDG_CACHE_HOME to a writable folder",
        cache,
    )


def _can_write_in(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return False
    return True
