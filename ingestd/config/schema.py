"""The sections of the configuration, and the rules between their keys."""

import itertools
import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    SerializeAsAny,
    field_validator,
    model_validator,
)

from ingestd.config.access import HttpSettings, OutputCurve
from ingestd.config.corrections import Corrections
from ingestd.config.detector import Detector
from ingestd.config.endpoint import Endpoint
from ingestd.config.epics import Epics
from ingestd.config.fields import (
    Address,
    Addresses,
    AnalysisSettings,
    Count,
    Duration,
    FilePath,
    Key,
    Section,
    SettingError,
    Size,
    size_between,
)
from ingestd.config.files import Files
from ingestd.config.given import dotted
from ingestd.config.http_address import HttpAddress
from ingestd.config.input import Input
from ingestd.config.names import check_name
from ingestd.config.quantities import GIB, KIB, MIB
from ingestd.config.scan import Scan, as_scan, check_map_size, own_scan
from ingestd.util.limits import SLOTS_PER_CONNECTION

VERSION = 1
MAX_WORKERS = 64
DEFAULT_ANALYSIS = "stats"


class Ring(Section):
    """The memory that messages are received into."""

    slots: Annotated[Count, Field(le=65536)] | None = None
    """Each connection needs 2. Left out, there are 4 for each connection, and at least 8. With `output.files`
    there are 8 for each, until that makes 32.
    """
    slot_size: Annotated[Size, size_between(64 * KIB, GIB)] = 64 * MIB
    """From 64 KiB to 1 GiB. A message part that is larger goes through ordinary memory, more slowly."""
    memory: Literal["auto", "pinned", "shared"] = "auto"
    """`pinned` slots are uploaded to the device. `shared` ones are read in place, by a device that shares the
    host's memory. `auto` takes `shared` where the device can, except with `when_full: drop`.
    """
    batch_size: Annotated[Size, size_between(KIB)] | None = None
    """The most decoded bytes in one launch. Left out, it is 80 MiB on a CPU, and on a GPU 1 GiB or a
    sixteenth of its memory, whichever is less.
    """


class Output(Section):
    """The sockets that the daemon binds, and the files that it writes.

    A daemon needs at least one of `publish`, `push`, `forward` and `files`.
    """

    publish: Address | None = None
    """The address of a PUB socket with results for any number of readers. It never holds the daemon up."""
    push: Address | None = None
    """The address of a PUSH socket with results, without loss, for one reader. It holds the input back."""
    forward: Addresses = Field(default_factory=list)
    """The address of a PUSH socket with every input message, byte for byte. It holds the input back. To keep
    the order of several input connections, list an address for each.
    """
    files: Files | None = None
    curve: OutputCurve | None = None
    queue_size: Annotated[Size, size_between(KIB)] = 256 * MIB
    """The bound on what waits for a reader, and on the results that wait for the disk."""


class ControlSettings(Section):
    """Where macros prepare series, wait for their files, and reload."""

    address: HttpAddress
    """`HOST:PORT`. A lone port is on loopback."""
    token_file: FilePath | None = None
    """A file with the secret that every request must carry. Any address but loopback needs one."""

    @model_validator(mode="after")
    def _check_token(self) -> Self:
        if not (self.token_file or self.address.endpoint.is_loopback):
            raise SettingError(
                f"anyone who reaches {self.address} could control the daemon; use 127.0.0.1, "
                "or write {address: ..., token_file: ...}"
            )
        return self


def _as_address_map(given: Any) -> Any:
    return {"address": given} if isinstance(given, str | int) else given


class Cluster(Section):
    """Several devices, on one host or many, as workers on Ray."""

    workers: Annotated[Count, Field(ge=1, le=MAX_WORKERS)]
    """How many workers to run, normally one for each device."""
    address: str | None = None
    """`HOST:PORT` of a running Ray cluster, or `auto` for the one that `ray start` has started here. Left
    out, the daemon starts one of its own on this host.
    """

    @field_validator("address")
    @classmethod
    def _check_address(cls, address: str | None) -> str | None:
        if address is None or (address := address.strip()).lower() in ("", "local"):
            return None
        if address.lower() == "auto":
            return "auto"
        if not re.fullmatch(r"[^\s/]+:\d{1,5}", address):
            raise ValueError(
                f"expected auto, or the HOST:PORT that `ray start --head` prints, not {address!r}"
            )
        return address


class BaseConfig(Section):
    """Every key of a configuration. Files and arrays are processed with this, and need no sockets."""

    version: Literal[1] = 1
    """The version of this file's format."""
    input: Input | None = None
    ring: Ring = Ring()
    device: str = "auto"
    """`auto` takes a GPU, a separate card before an integrated one, or else a CPU with a warning. `gpu` and
    `cpu` take that kind or fail. Other text takes the first device whose name, or whose driver's name,
    contains it. Among NVIDIA cards of one model, choose with `CUDA_VISIBLE_DEVICES`.
    """
    detector: Detector | None = None
    corrections: Corrections = Corrections()
    analyses: dict[str, SerializeAsAny[AnalysisSettings]] = Field(
        default_factory=lambda: {DEFAULT_ANALYSIS: AnalysisSettings(type=DEFAULT_ANALYSIS)}
    )
    """What is computed, as a map from a name to settings. A name takes up to 64 letters, digits, `_`, `-` and
    `.`, and starts with neither `-` nor `.`. Left out, `stats` runs.
    """
    scan: Annotated[Scan | None, BeforeValidator(as_scan)] = None
    """Where on the sample each frame was taken. `[rows, columns]` is short for a shape alone."""
    output: Output = Output()
    http: Annotated[HttpSettings | None, BeforeValidator(_as_address_map)] = None
    """`HOST:PORT` of the dashboard, `/metrics`, `/status` and `/healthz`, or a map. Left out,
    none is served.
    """
    control: Annotated[ControlSettings | None, BeforeValidator(_as_address_map)] = None
    """`HOST:PORT` at which macros prepare series, or a map. Left out, the daemon takes no requests."""
    epics: Epics | None = None
    reload: Literal["signal", "watch"] = "signal"
    """`signal` reloads `analyses`, `corrections` and `scan` on SIGHUP. `watch` also does so when this file
    changes, or one that it names or links to.
    """
    shutdown_timeout: Duration = 4.0
    """How long the daemon goes on processing and sending after SIGTERM or SIGINT."""
    device_timeout: Annotated[Duration, Field(gt=0)] = 30.0
    """A device that finishes nothing for this long has hung, and the daemon exits with status 1."""
    cluster: Cluster | None = None

    @property
    def prepares_series(self) -> bool:
        return bool(self.control or (self.epics and self.epics.writable))

    @model_validator(mode="before")
    @classmethod
    def _check_version(cls, given: Any) -> Any:
        # First of all, since another version's keys would only be reported as unknown.
        version = given.get("version") if isinstance(given, dict) else None
        if version is not None and str(version).strip() not in (f"{VERSION}", f"{VERSION}.0"):
            raise SettingError(
                f"this ingestd reads version {VERSION} of the configuration, not {version}; "
                f"upgrade ingestd, or write version: {VERSION}",
                "version",
            )
        return given

    @field_validator("device")
    @classmethod
    def _tidy_device(cls, device: str) -> str:
        device = device.strip() or "auto"
        return device.lower() if device.lower() in ("auto", "gpu", "cpu") else device

    @field_validator("analyses")
    @classmethod
    def _check_analysis_names(cls, analyses: dict[str, AnalysisSettings]) -> dict[str, AnalysisSettings]:
        for name in analyses:
            check_name(name)
        return analyses

    @model_validator(mode="after")
    def _check_map_sizes(self) -> Self:
        for name, analysis in self.analyses.items():
            if self.scan and not own_scan(analysis):
                check_map_size(self.scan, analysis, f"the maps of analyses.{name}")
        return self

    @model_validator(mode="after")
    def _check_photons(self) -> Self:
        jungfrau, files = self.corrections.jungfrau, self.output.files
        if files and files.pixels == "photons" and not (jungfrau and jungfrau.photon_energy):
            raise SettingError(
                "only a JUNGFRAU's frames are converted to photons; set corrections.jungfrau, "
                "with its photon_energy",
                *("output", "files", "pixels"),
            )
        return self


class Config(BaseConfig):
    """An ingestd configuration."""

    input: Input

    def for_worker(self, index: int) -> Self:
        """What one worker of the cluster runs. Without a cluster, this is all there is."""
        if self.cluster is None:
            return self
        workers, given, forward = self.cluster.workers, self.input, self.output.forward
        shares = [
            given.endpoints[each::workers] if given.is_dealt_out else given.endpoints
            for each in range(workers)
        ]
        counts = [len(endpoints) * given.connections for endpoints in shares]
        first = sum(counts[:index])
        forward = [forward[index]] if len(forward) == workers else forward[first : first + counts[index]]
        cpus = given.cpus and [
            given.cpus[(first + each) % len(given.cpus)] for each in range(len(given.cpus))
        ]
        return self.model_copy(
            update={
                "input": given.model_copy(update={"endpoints": shares[index], "cpus": cpus}),
                "output": self.output.model_copy(update={"forward": forward}),
                "cluster": None,
            }
        )

    @property
    def connection_count(self) -> int:
        return len(self.input.endpoints) * self.input.connections

    @property
    def slot_count(self) -> int:
        if self.ring.slots is not None:
            return self.ring.slots
        usual = 2 * SLOTS_PER_CONNECTION * self.connection_count
        # Frames stay in the ring until they are written, which takes longer than their upload.
        return max(8, usual, min(2 * usual, 32) if self.output.files else 0)

    def warnings(self) -> list[str]:
        """What is allowed, but often not what was meant."""
        warnings, worker = [], self.for_worker(0)
        if len(worker.output.forward) == 1 and worker.connection_count > 1:
            warnings.append(
                f"{worker.connection_count} input connections share one output.forward address, so its "
                "reader can get images before their start message or after their end; "
                "list one address for each connection to keep each one's order"
            )
        if self.input.format == "sls" and self.input.socket == "pull":
            warnings.append(
                "input.format is sls and input.socket is pull, which gets nothing from slsReceiver's PUB "
                "sockets; set socket: sub. (For slsFrameSynchronizer pull is right; leave format out to "
                "silence this)"
            )
        if curve := self.output.curve:
            warnings += curve.warnings()
            if self.http and not (self.http.token_file or self.http.address.endpoint.is_loopback):
                warnings.append(
                    f"output.curve does not cover http, so anyone who reaches {self.http.address} sees "
                    "frames and results; write http: {address: ..., token_file: ...}"
                )
            if self.epics:
                warnings.append("output.curve does not cover epics, so any PV Access client sees results")
        if self.control and self.control.token_file and self.epics and self.epics.writable:
            warnings.append(
                "control.token_file does not cover epics.writable, so any PV Access client can prepare series"
            )
        for key, endpoint, _ in self._addresses():
            if folder := endpoint.missing_folder:
                warnings.append(
                    f"{key[0]}.{key[1]}: the folder {folder} of {endpoint} does not exist on this host; "
                    "check the path, or make it (systemd makes /run/ingestd/NAME when the service starts)"
                )
        return warnings

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        largest = self.for_worker(0)
        output, connections = self.output, largest.connection_count
        if not (output.publish or output.push or output.forward or output.files):
            raise SettingError(
                "needs at least one of publish, push and forward, or files, as in publish: tcp://127.0.0.1:5560",
                "output",
            )
        if largest.slot_count < SLOTS_PER_CONNECTION * connections:
            raise SettingError(
                f"each connection needs {SLOTS_PER_CONNECTION} slots, so {self.slot_count} is too few; "
                f"set {SLOTS_PER_CONNECTION * connections} or more, or leave it out",
                "ring",
                "slots",
            )
        if self.detector:
            self.detector.check_input(self.input.format, self._port_count, in_cluster=bool(self.cluster))
        for name, analysis in self.analyses.items():
            if analysis.type == "xpcs" and self.input.every > 1:
                raise SettingError("needs every frame; leave out input.every", "analyses", name)
        if self.cluster:
            self._check_workers(self.cluster.workers)
        elif len(output.forward) not in (0, 1, connections):
            raise SettingError(
                f"lists {len(output.forward)} addresses, but the input's connections number {connections}; "
                "give one address, or one for each connection",
                "output",
                "forward",
            )
        self._check_addresses_differ()
        return self

    @property
    def _port_count(self) -> int | None:
        """slsFrameSynchronizer's one endpoint does not show how many ports there are."""
        return len(self.input.endpoints) if self.input.socket == "sub" else None

    def _check_workers(self, workers: int) -> None:
        for name, analysis in self.analyses.items():
            if reason := analysis._needs_one_device():
                raise SettingError(f"cannot run in a cluster, since {reason}", "analyses", name)
        given, listed = self.input, len(self.output.forward)
        if given.is_dealt_out and len(given.endpoints) < workers:
            setting = "bind: true" if given.bind else "socket: sub"
            raise SettingError(
                f"with {setting} an endpoint goes to one worker, and there are {len(given.endpoints)}; "
                "lower workers",
                "cluster",
                "workers",
            )
        connections = self.connection_count * (1 if given.is_dealt_out else workers)
        if listed not in (0, workers, connections):
            others = f", or one for each of their {connections} connections" if connections != workers else ""
            raise SettingError(
                f"each worker forwards on an address of its own, so list {workers}{others}, not {listed}",
                "output",
                "forward",
            )

    def _addresses(self) -> Iterator[tuple[Key, Endpoint, bool]]:
        """Each address with its key, and whether the daemon binds it."""
        for index, endpoint in enumerate(self.input.endpoints):
            yield ("input", "endpoints", index), endpoint, self.input.bind
        for name, stream in self.input.streams.items():
            yield ("input", "streams", name, "endpoint"), stream.endpoint, False
        for name, lone in (("publish", self.output.publish), ("push", self.output.push)):
            if lone:
                yield ("output", name), lone, True
        for index, endpoint in enumerate(self.output.forward):
            yield ("output", "forward", index), endpoint, True
        if self.http:
            yield ("http",), self.http.address.endpoint, True
        if self.control:
            yield ("control",), self.control.address.endpoint, True

    def _check_addresses_differ(self) -> None:
        for (first_key, first, first_bound), (key, second, _) in itertools.combinations(self._addresses(), 2):
            # Binding every interface takes the port from all local addresses, but not from a remote sender.
            overlap = (first.is_every_interface or second.is_every_interface) and (
                first_bound or first.is_loopback
            )
            if first == second or (overlap and first.port == second.port):
                remedy = "give each socket its own"
                if key[1:2] == ("endpoints",) and not first_bound:
                    remedy = "for several connections to one sender, set input.connections"
                raise SettingError(f"{first} is already in {dotted(first_key[:2])}; {remedy}", *key)
