"""The PV Access server, and its table of PVs.

A PV is kept open only while it has a client, so one that nobody reads costs nothing. A client of a closed PV
waits for the next update. Gets and monitors are then answered by p4p's compiled threads, without the GIL.
"""

import time
from collections.abc import Callable, Mapping
from typing import Any

from p4p.server import Server, StaticProvider
from p4p.server.raw import SharedPV

from ingestd.errors import UserError
from ingestd.service.epics.reading import Reading, normative

# A put does take the GIL. Pausing the server's thread for each bounds what a client in a loop can cost.
_PUT_PAUSE_S = 0.02

Source = Callable[[], Reading | None]
"""Called only for a PV that has a client. With None, the PV stays as it is."""


class _Pv:
    """It is also its p4p handler, whose methods run on the server's thread."""

    def __init__(self, name: str, on_client: Callable[[], None], on_put: Callable[[str, Any], None]) -> None:
        self.has_client = False
        self.shared = SharedPV(handler=self)
        self._name = name
        self._on_client = on_client
        self._on_put = on_put
        self._type: str | None = None
        self._revision: object = None

    def show(self, reading: Reading) -> None:
        if self._type and reading.revision == self._revision:
            return
        kind, value = normative(reading)
        if kind == self._type:
            self.shared.post(value)
        else:
            # An open PV cannot change its type. Its clients connect again by themselves.
            self.close()
            self.shared.open(value)
        self._type, self._revision = kind, reading.revision

    def close(self) -> None:
        if self._type:
            self._type = None
            self.shared.close()

    def onFirstConnect(self, _: Any) -> None:
        self.has_client = True
        self._on_client()

    def onLastDisconnect(self, _: Any) -> None:
        self.has_client = False

    def put(self, _: Any, operation: Any) -> None:
        time.sleep(_PUT_PAUSE_S)
        self._on_put(self._name, operation)

    def rpc(self, _: Any, operation: Any) -> None:
        time.sleep(_PUT_PAUSE_S)
        operation.done(error="ingestd's PVs take no RPC")


class PvServer:
    """The constructor binds as EPICS's environment variables say, or raises UserError."""

    def __init__(
        self, prefix: str, on_client: Callable[[], None], on_put: Callable[[str, Any], None]
    ) -> None:
        """Both are called on the server's thread. `on_put` gets a PV's name and p4p's operation."""
        self._prefix = prefix
        self._on_client = on_client
        self._on_put = on_put
        self._pvs: dict[str, _Pv] = {}
        self._provider = StaticProvider("ingestd")
        try:
            self._server = Server(providers=[self._provider])
        except RuntimeError as error:
            raise UserError(
                f"epics: cannot serve PV Access ({error}); check EPICS_PVAS_INTF_ADDR_LIST and the other "
                "EPICS_PVA variables of the daemon's environment"
            ) from error

    @property
    def addresses(self) -> str:
        return str(self._server.conf()["EPICS_PVAS_INTF_ADDR_LIST"])

    def update(self, sources: Mapping[str, Source]) -> None:
        """Make these the PVs, by their names after the prefix, and post what has changed, in this order."""
        for name in self._pvs.keys() - sources.keys():
            self._provider.remove(self._prefix + name)
            self._pvs.pop(name).close()
        for name, source in sources.items():
            if (pv := self._pvs.get(name)) is None:
                pv = self._pvs[name] = _Pv(name, self._on_client, self._on_put)
                self._provider.add(self._prefix + name, pv.shared)
            if not pv.has_client:
                pv.close()
            elif reading := source():
                pv.show(reading)

    def stop(self) -> None:
        self._server.stop()
