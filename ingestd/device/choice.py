"""Chooses the OpenCL device. A listed device may not work, so each candidate must first run a test kernel."""

import logging
import platform
import warnings

import numpy as np
import pyopencl as cl

from ingestd.device.loader import bundled_cpu_runtime, prepare_opencl_environment
from ingestd.errors import DeviceError

logger = logging.getLogger(__name__)

_PROBE_SOURCE = """
kernel void probe(global uint *squares) {
    const uint index = get_global_id(0);
    squares[index] = index * index;
}
"""
_PROBE_ITEMS = 256

GPU_REMEDY = (
    "For a GPU, install its maker's driver with OpenCL, which puts a file in /etc/OpenCL/vendors "
    "(in an NVIDIA container, create nvidia.icd there with the line libnvidia-opencl.so.1), "
    "and check that this user may open /dev/nvidia*, or /dev/dri/* and /dev/kfd."
)


def list_devices() -> list[cl.Device]:
    """Every device that a driver lists, once, whether it works or not; the most capable first."""
    prepare_opencl_environment()
    try:
        platforms = cl.get_platforms()
    except cl.Error:  # how the loader says that there is no driver
        return []
    # A driver can be listed twice. Remove duplicates by platform, not by device, since two cards of one model
    # look alike and must both be kept.
    by_driver: dict[tuple[str, ...], list[cl.Device]] = {}
    for driver in platforms:
        try:
            devices = driver.get_devices()
        except cl.Error:  # a driver without its hardware
            continue
        by_driver.setdefault((driver.name, driver.version, *(device.name for device in devices)), devices)
    return sorted((device for devices in by_driver.values() for device in devices), key=_rank)


def device_kind(device: cl.Device) -> str:
    # CPU first: Oclgrind claims every type.
    if device.type & cl.device_type.CPU:
        return "cpu"
    return "gpu" if device.type & cl.device_type.GPU else "accelerator"


def describe_device(device: cl.Device) -> str:
    return f"{device.name.strip()} ({device_kind(device)}, {device.platform.name.strip()})"


def probe_device(device: cl.Device) -> str | None:
    """Build and run a kernel. Returns what went wrong, or None if the device works."""
    squares = np.zeros(_PROBE_ITEMS, np.uint32)
    try:
        context = cl.Context([device])
        queue = cl.CommandQueue(context)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", cl.CompilerWarning)  # some drivers report every success
            kernel = cl.Kernel(cl.Program(context, _PROBE_SOURCE).build(), "probe")
        buffer = cl.Buffer(context, cl.mem_flags.WRITE_ONLY, squares.nbytes)
        kernel(queue, squares.shape, None, buffer)
        cl.enqueue_copy(queue, squares, buffer)
    except (cl.Error, OSError) as error:
        lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [repr(error)]
        return next((line for line in lines if "error:" in line), lines[0])
    if not np.array_equal(squares, np.arange(_PROBE_ITEMS) ** 2):
        return "a test kernel gave wrong results"
    return None


def choose_device(wanted: str) -> cl.Device:
    """The best working device for `auto`, `gpu`, `cpu` or part of a name; else a DeviceError."""
    word = wanted.strip().casefold()
    devices = list_devices()
    faults: dict[cl.Device, str] = {}
    for device in devices:
        if not _matches(device, word):
            continue
        if fault := probe_device(device):
            faults[device] = fault
            continue
        for skipped, fault in faults.items():
            logger.warning("%s does not work: %s", describe_device(skipped), fault)
        if word == "auto" and device_kind(device) == "cpu":
            logger.warning(
                "no working GPU, so the much slower %s is used; `ingestd doctor` says how to get one, "
                "and `device: cpu` silences this",
                describe_device(device),
            )
        return device
    raise DeviceError(_explain_failure(wanted.strip(), devices, faults))


def cpu_remedy() -> str:
    from_distribution = "install your distribution's PoCL (Debian and Ubuntu: apt install pocl-opencl-icd)"
    if platform.machine() != "x86_64" or bundled_cpu_runtime():
        return f"For a CPU device, {from_distribution}."
    return f"For a CPU device, run pip install '.[cpu]' in ingestd's source folder, or {from_distribution}."


def has_unified_memory(device: cl.Device) -> bool:
    """Whether it computes in the host's own memory, as a CPU or an integrated GPU does."""
    try:
        return bool(device.host_unified_memory)
    except cl.Error:  # deprecated since OpenCL 2.0
        return False


def _rank(device: cl.Device) -> tuple[int, bool]:
    return ("gpu", "accelerator", "cpu").index(device_kind(device)), has_unified_memory(device)


def _matches(device: cl.Device, word: str) -> bool:
    if word in ("gpu", "cpu"):
        return device_kind(device) == word
    return word == "auto" or word in describe_device(device).casefold()


def _explain_failure(wanted: str, devices: list[cl.Device], faults: dict[cl.Device, str]) -> str:
    word = wanted.casefold()
    lines = ["no working OpenCL device" + ("." if word == "auto" else f" matches `device: {wanted}`.")]
    for device in devices:
        state = f"does not work: {faults[device]}" if device in faults else "does not match"
        lines.append(f"  {describe_device(device)} {state}")
    if len(faults) < len(devices):
        lines.append("Set `device` to auto, or to part of a name above.")
    if word == "gpu" or not devices or word == "auto":
        lines.append(GPU_REMEDY)
    if word == "cpu" or (word != "gpu" and len(faults) == len(devices)):
        lines.append(cpu_remedy())
    return "\n".join(lines)
