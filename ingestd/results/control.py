"""`ingestd.Control`: what a macro uses to prepare a series and to wait for its files."""

import http.client
import json
import logging
import math
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

from ingestd.config.given import GivenDict
from ingestd.config.http_address import HostAndPort
from ingestd.config.text import read_text
from ingestd.errors import ConfigError, UserError

MAX_WAIT_S = 60.0
_CONNECT_S = 10.0
# Preparing may build a matrix.
_ANSWER_S = 900.0

logger = logging.getLogger(__name__)


class ControlError(UserError):
    """The daemon has refused a request, or did not answer.

    Attributes
    ----------
    status
        The HTTP status of a refusal, or None.
    """

    def __init__(self, cause: str, status: int | None = None) -> None:
        super().__init__(cause)
        self.status = status


@dataclass(frozen=True)
class Outcome:
    """What became of a prepared series.

    Attributes
    ----------
    state
        `saved`, `aborted`, or `ended` where the daemon writes no files.
    ledger, warnings
        As in the `end` message. The ledger is None if the series was withdrawn before it began.
    saved
        The header of the `saved` message, or None.
    """

    state: str
    ledger: dict[str, Any] | None
    warnings: list[str]
    saved: dict[str, Any] | None

    @property
    def files(self) -> list[str]:
        """Their paths on the daemon's host."""
        return list(self.saved["files"]) if self.saved else []

    @property
    def complete(self) -> bool:
        """Whether every frame came, was analysed, and is on disk if it was to be."""
        return self.state != "aborted" and bool((self.saved or self.ledger or {}).get("complete"))


class Control:
    """A daemon's `control` address, as HOST:PORT. It holds no connection, and any thread may use it."""

    def __init__(self, address: str = "127.0.0.1:8561", token: str | None = None) -> None:
        try:
            self._address = HostAndPort.parse(address)
        except ValueError as error:
            raise ControlError(str(error)) from None
        self._headers = {"Content-Type": "application/json"}
        if token:
            self._headers["Authorization"] = f"Bearer {token.strip()}"

    def prepare(
        self,
        name: str | os.PathLike[str] | None = None,
        sample: str | None = None,
        *,
        metadata: Mapping[str, Any] | None = None,
        scan: Sequence[int] | Mapping[str, Any] | None = None,
        settings: Mapping[str, Any] | None = None,
        keep: bool = False,
    ) -> "PreparedSeries":
        """Say what the next series is. When this returns, the daemon is ready, and the detector can be armed.

        Parameters
        ----------
        name
            In the place of `output.files.name`.
        metadata
            Added to that of the start message.
        scan
            Its rows and columns, or keys of the configuration's `scan`, whose other keys then still hold.
        settings
            A merge patch on `analyses`, `corrections` and `output.files.frames`. None removes a key.
        keep
            Whether all this holds for later series too, until `abort` is called.
        """
        keys = {"name": name, "sample": sample, "metadata": metadata, "scan": scan, "settings": settings}
        answer = self._ask("POST", "/series", GivenDict(keys | {"keep": keep}, "the request").value)
        if answer["warning"]:
            logger.warning("warning: the daemon %s", answer["warning"])
        return PreparedSeries(self, answer["id"], answer["ahead"])

    def series(self, id: str) -> "PreparedSeries":
        """A series that another program has prepared."""
        return PreparedSeries(self, id, 0)

    def reload(self) -> dict[str, Any]:
        """Reload the configuration. Once it is in force, return `last_reload` of the status."""
        return self._ask("POST", "/reload")

    def _ask(self, method: str, path: str, content: Any = None) -> dict[str, Any]:
        where = self._address
        body = None if content is None else json.dumps(content, default=str)
        try:
            # Unlike urllib, http.client ignores http_proxy, which often cannot reach a beamline's hosts.
            with closing(
                http.client.HTTPConnection(where.host, where.port, timeout=_CONNECT_S)
            ) as connection:
                connection.request(method, path, body, self._headers)
                connection.sock.settimeout(_ANSWER_S)
                response = connection.getresponse()
                answer: dict[str, Any] = json.loads(response.read())
        except (OSError, http.client.HTTPException) as error:
            cause = getattr(error, "strerror", None) or "no answer"
            raise ControlError(
                f"cannot ask {where} ({cause.lower()}): is a daemon running with `control: {where}`?"
            ) from error
        except ValueError:
            raise ControlError(f"{where} is not a daemon's `control` address") from None
        if response.status != http.HTTPStatus.OK:
            raise ControlError(str(answer.get("error")), response.status)
        return answer


class PreparedSeries:
    """What `Control.prepare` returns.

    Attributes
    ----------
    id
        By which the daemon knows it.
    ahead
        How many series had been prepared before it and had not begun. They come first.
    """

    def __init__(self, control: Control, id: str, ahead: int) -> None:
        self.id = id
        self.ahead = ahead
        self._control = control
        self._path = f"/series/{quote(id, safe='')}"

    def status(self) -> dict[str, Any]:
        """Its `state` and progress, without waiting."""
        return self._control._ask("GET", self._path)

    def wait(self, timeout: float | None = None) -> Outcome:
        """Wait until its files are on disk. Raises TimeoutError after `timeout` seconds."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while True:
            left_s = max(0.0, deadline - time.monotonic())
            answer = self._control._ask("GET", f"{self._path}?wait={min(left_s, MAX_WAIT_S):.3f}")
            if answer["final"]:
                return Outcome(answer["state"], answer["ledger"], answer["warnings"] or [], answer["saved"])
            if left_s <= MAX_WAIT_S:
                raise TimeoutError(f"the series is still {answer['state']} after {timeout} s")

    def abort(self) -> None:
        """Withdraw it, or close it with the frames that have come. `wait` then gives its files."""
        try:
            self._control._ask("DELETE", self._path)
        except ControlError as error:
            if error.status != http.HTTPStatus.CONFLICT:  # it is over already
                raise


def read_token(file: Path) -> str:
    token = read_text(file).strip()
    if not (token and token.isascii() and token.isprintable()):
        raise ConfigError(f"{file} must hold the token: one line of ASCII, as from `openssl rand -hex 32`")
    return token
