"""A driver that does not know a command's times costs only that measurement."""

import numpy as np
import pyopencl as cl

import ingestd
from ingestd.device import queues
from ingestd.device.context import Device, device_times
from tests.harness import DEVICE


def test_a_command_has_no_times_until_it_is_over(cl_device):
    device = Device(cl_device)
    source, target, gate = device.allocate(64), device.allocate(64), cl.UserEvent(device.context)
    # A copy, since NVIDIA's driver runs a fill without waiting for the gate.
    event = cl.enqueue_copy(device.side_queue, target, source, wait_for=[gate])
    try:
        assert device_times(event, event) is None
    finally:
        gate.set_status(cl.command_execution_status.COMPLETE)
    device.wait(event)
    began, ended = device_times(event, event)
    assert 0 < began <= ended


def test_a_batch_without_times_still_gives_its_results(monkeypatch):
    monkeypatch.setattr(queues, "device_times", lambda *_: None)
    frames = np.arange(48, dtype=np.uint16).reshape(3, 4, 4)
    data = ingestd.process(frames, {"device": DEVICE, "analyses": {"stats": {}}})
    assert data.result("stats")["sum"].tolist() == frames.sum(axis=(1, 2)).tolist()
