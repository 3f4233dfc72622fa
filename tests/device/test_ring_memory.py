"""Which kind of memory the ring gets, and how much of it there is."""

import pytest

from ingestd.device.context import Device
from ingestd.device.memory import supports_shared_ring
from ingestd.device.ring_memory import allocate_ring, available_bytes
from ingestd.errors import DeviceError

GIB = 1 << 30
V1_UNLIMITED = 9223372036854771712
V2 = "0::/slurm/job/step\n"
V1 = "5:cpu,cpuacct:/other\n4:memory:/slurm/job\n1:name=systemd:/other\n0::/\n"


def test_auto_is_shared_wherever_the_device_supports_it(cl_device):
    device = Device(cl_device)
    expected = "shared" if supports_shared_ring(cl_device, 2 << 20) else "pinned"
    assert allocate_ring(device, "auto", 2, 1 << 20).kind == expected
    assert allocate_ring(device, "pinned", 2, 1 << 20).kind == "pinned"


def test_a_ring_larger_than_the_memory_is_refused(cl_device):
    with pytest.raises(DeviceError, match=r"MiB of memory are available; lower ring\.slots"):
        allocate_ring(Device(cl_device), "auto", 1 << 20, GIB)


@pytest.mark.parametrize(
    ("membership", "limits", "expected_gib"),
    [
        pytest.param(None, {}, 16, id="no cgroups"),
        pytest.param(V2, {"slurm/job/step/memory.max": "max"}, 16, id="v2 without a limit"),
        pytest.param(V2, {"slurm/job/step/memory.max": 32 * GIB}, 16, id="v2 above the host's memory"),
        pytest.param(V2, {"slurm/job/step/memory.max": 2 * GIB}, 2, id="v2 leaf"),
        pytest.param(
            V2,
            {
                "slurm/job/step/memory.max": "max",
                "slurm/job/memory.max": 4 * GIB,
                "slurm/memory.max": 3 * GIB,
                "other/memory.max": GIB,
            },
            3,
            id="v2 ancestors",
        ),
        pytest.param("0::/\n", {"memory.max": GIB}, 1, id="v2 container"),
        pytest.param("0::/a:b.scope\n", {"a:b.scope/memory.max": GIB}, 1, id="a colon in the name"),
        pytest.param(V1, {"memory/slurm/job/memory.limit_in_bytes": 2 * GIB}, 2, id="v1 leaf"),
        pytest.param(
            V1,
            {
                "memory/slurm/job/memory.limit_in_bytes": V1_UNLIMITED,
                "memory/slurm/memory.limit_in_bytes": 3 * GIB,
                "memory/other/memory.limit_in_bytes": GIB,
            },
            3,
            id="v1 ancestors",
        ),
        pytest.param("4:memory:/docker/abc\n", {"memory/memory.limit_in_bytes": GIB}, 1, id="v1 container"),
    ],
)
def test_the_lowest_limit_counts(tmp_path, membership, limits, expected_gib):
    files = {f"sys/fs/cgroup/{name}": f"{limit}\n" for name, limit in limits.items()}
    files["proc/meminfo"] = f"MemTotal:       {64 << 20} kB\nMemAvailable:   {16 << 20} kB\n"
    if membership:
        files["proc/self/cgroup"] = membership
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert available_bytes(tmp_path) == expected_gib * GIB
