"""A driver that does not know a command's times costs only that measurement."""

import numpy as np
import pyopencl as cl

import ingestd
from ingestd.device import queues
from ingestd.device.context import Device, device_times, has_finished
from tests.harness import DEVICE

SPIN = "kernel void spin(global uint *x, uint rounds) { for (uint i = 0; i < rounds; i++) *x = *x * *x + i; }"


def test_a_command_has_no_times_until_it_is_over(cl_device):
    device = Device(cl_device)
    kernel, buffer = cl.Kernel(device.build(SPIN, {}), "spin"), device.allocate(4)
    # A user event would be simpler, but NVIDIA's driver makes up times for a command that waits for one.
    for power in range(20, 32):
        event = kernel(device.side_queue, (1,), None, buffer, np.uint32(1 << power))
        early_times, was_over = device_times(event, event), has_finished(event)
        device.wait(event)
        if not was_over:
            break
    assert (was_over, early_times) == (False, None)
    began, ended = device_times(event, event)
    assert 0 < began < ended


def test_a_batch_without_times_still_gives_its_results(monkeypatch):
    monkeypatch.setattr(queues, "device_times", lambda *_: None)
    frames = np.arange(48, dtype=np.uint16).reshape(3, 4, 4)
    data = ingestd.process(frames, {"device": DEVICE, "analyses": {"stats": {}}})
    assert data.result("stats")["sum"].tolist() == frames.sum(axis=(1, 2)).tolist()
