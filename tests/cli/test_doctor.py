import re
import shutil
import subprocess
import sys

import pytest

from ingestd.cli.doctor import doctor
from ingestd.device import choice
from ingestd.device.drivers import driver_problems
from ingestd.errors import DeviceError


def test_reports_a_working_device():
    result = subprocess.run([sys.executable, "-m", "ingestd", "doctor"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "kernel   built and ran" in result.stdout
    rates = re.search(r"([\d.]+) GB/s pinned, ([\d.]+) GB/s pageable", result.stdout)
    assert all(0 < float(rate) < 1000 for rate in rates.groups())
    assert "`device: auto` takes " in result.stdout


def test_fails_with_a_remedy_when_no_device_runs_a_kernel(monkeypatch, capsys):
    monkeypatch.setattr(choice, "probe_device", lambda device: "unknown target CPU 'generic'")
    with pytest.raises(DeviceError, match="pocl-opencl-icd"):
        doctor()
    assert "FAILED: unknown target CPU 'generic'" in capsys.readouterr().out


@pytest.fixture
def root(tmp_path, monkeypatch):
    """An empty machine."""
    for name in ("OCL_ICD_VENDORS", "OPENCL_VENDOR_PATH", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "dev").mkdir()
    (tmp_path / "etc/OpenCL/vendors").mkdir(parents=True)
    return tmp_path


def test_a_container_with_nvidia_s_driver_but_no_registration(root):
    (root / "dev/nvidiactl").touch()
    unregistered, no_uvm = driver_problems(root)
    assert "echo libnvidia-opencl.so.1 > /etc/OpenCL/vendors/nvidia.icd" in unregistered
    assert "nvidia-modprobe" in no_uvm


def test_a_registration_that_outlived_its_driver(root):
    (root / "etc/OpenCL/vendors/old.icd").write_text("libremoved-driver.so\n")
    (problem,) = driver_problems(root)
    assert "old.icd does not load" in problem
    assert "libremoved-driver.so: cannot open" in problem


@pytest.mark.skipif(not shutil.which("cc"), reason="there is no compiler")
def test_a_driver_that_crashes_is_named(root):
    source = "#include <stdlib.h>\n__attribute__((constructor)) static void load(void) { abort(); }"
    build = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", root / "crash.so"]
    subprocess.run(build, input=source, text=True, check=True)
    (root / "etc/OpenCL/vendors/crash.icd").write_text(f"{root}/crash.so\n")
    (problem,) = driver_problems(root)
    assert "crash.icd does not load (Aborted)" in problem


def test_a_variable_that_hides_the_drivers(root, monkeypatch):
    monkeypatch.setenv("OCL_ICD_VENDORS", "/opt/other")
    (problem,) = driver_problems(root)
    assert problem.startswith("OCL_ICD_VENDORS=/opt/other hides")
