"""Real devices where one is enough; described ones for the choice among several."""

import os
import subprocess
import sys
from dataclasses import dataclass
from types import SimpleNamespace

import pyopencl as cl
import pytest

from ingestd.device import choice
from ingestd.device.loader import use_gpus_of_hip
from ingestd.errors import DeviceError


@dataclass(eq=False)
class Described:
    name: str
    type: int
    host_unified_memory: bool = False
    fault: str | None = None
    platform = SimpleNamespace(name="Driver")


CPU = Described("Xeon", cl.device_type.CPU, host_unified_memory=True)
INTEGRATED = Described("Iris", cl.device_type.GPU, host_unified_memory=True)
CARD = Described("NVIDIA H200", cl.device_type.GPU)
BROKEN = Described("Radeon", cl.device_type.GPU, fault="build failed")


@pytest.fixture
def install(monkeypatch):
    """Make the loader list one platform for each list of devices."""

    def install(*drivers):
        platforms = [SimpleNamespace(name="Driver", version="3.0", get_devices=each.copy) for each in drivers]
        monkeypatch.setattr(cl, "get_platforms", lambda: platforms)
        monkeypatch.setattr(choice, "probe_device", lambda device: device.fault)

    return install


def test_a_real_device_is_found_by_part_of_its_name():
    device = choice.choose_device("auto")
    assert choice.choose_device(device.name.strip()[1:].swapcase()).name == device.name


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("kernel void probe(global uint *squares) { undeclared; }", "undeclared"),
        ("kernel void probe(global uint *squares) { squares[get_global_id(0)] = 1; }", "wrong results"),
    ],
)
@pytest.mark.filterwarnings("ignore")  # PyOpenCL warns where it saves a source that failed
def test_a_real_device_whose_kernel_fails_is_not_chosen(monkeypatch, source, words):
    monkeypatch.setattr(choice, "_PROBE_SOURCE", source)
    with pytest.raises(DeviceError, match=f"does not work: .*{words}"):
        choice.choose_device("auto")


@pytest.mark.parametrize(
    ("wanted", "expected"),
    [("auto", CARD), ("GPU", CARD), ("cpu", CPU), ("iris", INTEGRATED), ("h200", CARD)],
)
def test_choice_among_several(install, caplog, wanted, expected):
    install([CPU], [INTEGRATED], [CARD])
    assert choice.choose_device(wanted) is expected
    assert not caplog.records


def test_auto_falls_back_to_a_cpu_and_says_why(install, caplog):
    install([BROKEN], [CPU])
    assert choice.choose_device("auto") is CPU
    assert "Radeon (gpu, Driver) does not work: build failed" in caplog.text
    assert "no working GPU" in caplog.text


@pytest.mark.parametrize(
    ("wanted", "words"), [("gpu", "/etc/OpenCL/vendors"), ("H100", "part of a name above")]
)
def test_every_other_value_finds_its_device_or_fails(install, wanted, words):
    install([BROKEN], [CPU])
    with pytest.raises(DeviceError, match=rf"(?s)Xeon \(cpu, Driver\) does not match.*{words}"):
        choice.choose_device(wanted)


def test_no_driver_at_all(install):
    install()
    with pytest.raises(DeviceError, match="pocl-opencl-icd"):
        choice.choose_device("auto")


def test_a_driver_listed_twice_counts_once_but_twin_cards_both_count(install):
    twins = [CARD, Described(CARD.name, CARD.type)]
    install(twins, twins)
    assert choice.list_devices() == twins


@pytest.mark.parametrize("variable", ["XDG_CACHE_HOME", "POCL_CACHE_DIR", "HOME"])
def test_an_unwritable_cache_folder_costs_only_a_warning(tmp_path, variable):
    (tmp_path / "file").touch()  # not even root can make a folder under a file
    environment = {name: value for name, value in os.environ.items() if name != "XDG_CACHE_HOME"}
    result = subprocess.run(
        [sys.executable, "-c", "from ingestd.device.choice import choose_device; choose_device('auto')"],
        env=environment | {variable: str(tmp_path / "file" / "cache")},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert "is not writable" in result.stderr


def test_the_cpu_extra_s_runtime_is_added_to_other_drivers(tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/libintelocl.so").touch()
    program = (
        f"import os, sys; from ingestd.device import loader; sys.prefix = {str(tmp_path)!r}\n"
        "loader.prepare_opencl_environment(); print(os.environ['OCL_ICD_FILENAMES'])"
    )
    environment = os.environ | {"OCL_ICD_FILENAMES": "libother.so"}
    listed = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert listed == f"libother.so:{tmp_path}/lib/libintelocl.so\n"


@pytest.mark.parametrize(("assigned", "ordinal"), [(["2"], "2"), (["1", "3"], "1,3"), ([], "0,1,2,3")])
def test_opencl_is_given_the_amd_gpus_that_ray_assigns(monkeypatch, assigned, ordinal):
    from ray._private.accelerators import AMDGPUAcceleratorManager

    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "0,1,2,3")
    monkeypatch.setenv("GPU_DEVICE_ORDINAL", "0,1,2,3")  # as a batch system leaves them
    AMDGPUAcceleratorManager.set_current_process_visible_accelerator_ids(assigned)
    use_gpus_of_hip()
    assert os.environ["GPU_DEVICE_ORDINAL"] == ordinal
