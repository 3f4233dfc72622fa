"""EPICS broadcasts, so p4p runs only in a network namespace of its own, with these addresses."""

import importlib.util
import time

from tests.harness import TIMEOUT_S

LOOPBACK = {
    "EPICS_PVA_ADDR_LIST": "127.0.0.1",
    "EPICS_PVA_AUTO_ADDR_LIST": "NO",
    "EPICS_PVAS_INTF_ADDR_LIST": "127.0.0.1",
    "EPICS_PVAS_BEACON_ADDR_LIST": "127.0.0.1",
    "EPICS_PVAS_AUTO_BEACON_ADDR_LIST": "NO",
}
HAS_P4P = bool(importlib.util.find_spec("p4p"))
PREFIX = "BL:ING:"


class Pvs:
    """A p4p client. Make it only inside `own_network`."""

    def __init__(self):
        from p4p.client.thread import Context

        self.context = Context("pva", conf=LOOPBACK, useenv=False)

    def __getitem__(self, name):
        return self.context.get(PREFIX + name, timeout=TIMEOUT_S)

    def __setitem__(self, name, value):
        self.context.put(PREFIX + name, value, timeout=TIMEOUT_S)

    def until(self, name, condition):
        """The PV's first value that equals `condition`, or for which that is true."""
        meets = condition if callable(condition) else lambda value: value == condition
        deadline = time.monotonic() + TIMEOUT_S
        while not meets(value := self[name]):
            assert time.monotonic() < deadline, f"{name} stays {value!r}"
            time.sleep(0.05)
        return value

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.context.close()
