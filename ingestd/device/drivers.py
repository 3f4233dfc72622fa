"""Finds reasons why a GPU is missing from the OpenCL devices, by looking at files and the environment."""

import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

_VENDORS = "etc/OpenCL/vendors"
_LOAD_DRIVER = "import ctypes, sys; ctypes.CDLL(open(sys.argv[1]).read().strip())"


def driver_problems(root: Path = Path("/")) -> list[str]:
    """A line for each problem found, with its remedy. `root` is the root of the file system to examine."""
    return [
        *_hidden_drivers(),
        *_broken_registrations(root),
        *_nvidia_problems(root),
        *_inaccessible_nodes(root),
    ]


def _hidden_drivers() -> Iterator[str]:
    for name in ("OCL_ICD_VENDORS", "OPENCL_VENDOR_PATH"):
        if value := os.environ.get(name):
            yield f"{name}={value} hides the drivers in /{_VENDORS}; unset it to use them."
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        yield "CUDA_VISIBLE_DEVICES hides every NVIDIA GPU; unset it."


def _broken_registrations(root: Path) -> Iterator[str]:
    for registration in sorted((root / _VENDORS).glob("*.icd")):
        # In a process of its own, since two drivers with different versions of LLVM crash one together.
        command = [sys.executable, "-I", "-c", _LOAD_DRIVER, str(registration)]
        loading = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if status := loading.returncode:
            cause = signal.strsignal(-status) if status < 0 else loading.stderr.strip().rpartition("\n")[2]
            yield f"The driver in {registration} does not load ({cause}); reinstall it, or remove that file."


def _nvidia_problems(root: Path) -> Iterator[str]:
    if not (root / "dev/nvidiactl").exists():
        return
    if not any((root / _VENDORS).glob("*nvidia*.icd")):
        yield (
            "NVIDIA's driver runs but is not registered with OpenCL. As root: "
            f"mkdir -p /{_VENDORS} && echo libnvidia-opencl.so.1 > /{_VENDORS}/nvidia.icd"
        )
    if not (root / "dev/nvidia-uvm").exists():
        yield "/dev/nvidia-uvm is missing, and OpenCL needs it. As root: nvidia-modprobe -u -c 0"


def _inaccessible_nodes(root: Path) -> Iterator[str]:
    for pattern in ("dev/nvidiactl", "dev/nvidia[0-9]*", "dev/kfd", "dev/dri/renderD*"):
        for node in sorted(root.glob(pattern)):
            if not os.access(node, os.R_OK | os.W_OK):
                yield f"This user may not open {node}; add the user to its group (often render or video)."
