"""`ingestd doctor`: what this machine's OpenCL devices can do, and how to mend what is wrong."""

from typing import TYPE_CHECKING

from ingestd.errors import DeviceError

if TYPE_CHECKING:
    import pyopencl as cl

# What 100 Gbit/s Ethernet delivers. A slower bus, not the network, would limit the daemon.
_EXPECTED_UPLOAD_BYTES_PER_S = 12.5e9


def doctor() -> None:
    """List the OpenCL devices, run a kernel on each, measure uploads, and say how to mend what is wrong.

    The exit status is 1 if no device works.
    """
    from ingestd.device.loader import prepare_opencl_environment

    prepare_opencl_environment()

    from ingestd.device.choice import GPU_REMEDY, cpu_remedy, describe_device, device_kind, list_devices
    from ingestd.device.drivers import driver_problems

    working = [device for device in list_devices() if _examine(device)]
    if not any(device_kind(device) == "gpu" for device in working):
        print("No GPU works here.")
        for advice in driver_problems() or [GPU_REMEDY]:
            print(f"  {advice}")
    if not working:
        raise DeviceError(f"no working OpenCL device. {cpu_remedy()}")
    print(f"`device: auto` takes {describe_device(working[0])}.")


def _examine(device: "cl.Device") -> bool:
    """Print one device's report. Returns whether it runs kernels."""
    from ingestd.config.quantities import format_size
    from ingestd.device.choice import describe_device, probe_device

    print(describe_device(device))
    print(f"  driver   {device.driver_version}, {device.version.strip()}")
    print(
        f"  memory   {format_size(device.global_mem_size)}, "
        f"{format_size(device.max_mem_alloc_size)} in one buffer, {format_size(device.local_mem_size)} local",
        flush=True,  # a broken driver may crash the process in the probe below
    )
    if fault := probe_device(device):
        print(f"  kernel   FAILED: {fault}\n           Update or reinstall this driver.\n")
        return False
    print("  kernel   built and ran")
    print(f"  upload   {_describe_upload(device)}\n")
    return True


def _describe_upload(device: "cl.Device") -> str:
    import pyopencl as cl

    from ingestd.device.bandwidth import measure_upload
    from ingestd.device.choice import device_kind

    try:
        rates = measure_upload(device)
    except cl.Error as error:
        return (
            f"FAILED: {error}\n"
            "           Check that the device has free memory, and raise the locked-memory limit (ulimit -l)."
        )
    text = f"{rates.pinned_bytes_per_s / 1e9:.1f} GB/s pinned, "
    text += f"{rates.pageable_bytes_per_s / 1e9:.1f} GB/s pageable"
    if device_kind(device) == "gpu" and rates.pinned_bytes_per_s < _EXPECTED_UPLOAD_BYTES_PER_S:
        text += "\n           Less than a 100 Gbit/s link delivers. Is the card idle, and in a x16 slot?"
    return text
