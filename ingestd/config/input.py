"""The keys of `input`, and the rules between them."""

from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    field_validator,
    model_validator,
)

from ingestd.config.certificates import Z85_KEY
from ingestd.config.fields import (
    Addresses,
    Count,
    Duration,
    Key,
    Section,
    SettingError,
    Size,
    as_list,
    size_between,
)
from ingestd.config.names import check_field_name, check_name
from ingestd.config.quantities import GIB, KIB
from ingestd.config.streams import SideStream

MAX_CONNECTIONS = 256
MAX_COPY_THREADS = 8
MAX_EVERY = 1_000_000


def _curve_key(key: str) -> str:
    if not Z85_KEY.fullmatch(key):
        raise ValueError(f"a CURVE key is 40 Z85 characters in quotes; this has {len(key)} characters")
    return key


CurveKey = Annotated[str, AfterValidator(_curve_key)]


class Curve(Section):
    """Keys for a sender that is a CURVE server. They need `transport: libzmq`.

    Each is 40 Z85 characters. Put it in single quotes, since Z85 includes `#`, `{` and `*`.
    """

    server_key: CurveKey
    """The sender's public key."""
    public_key: CurveKey
    """The daemon's public key."""
    secret_key: CurveKey = Field(repr=False)
    """The daemon's secret key."""


class Input(Section):
    """Where frames come from. `ingestd process` needs no input."""

    endpoints: Addresses
    """The sender's address, `tcp://HOST:PORT` or `ipc://PATH`, or a list of them."""
    socket: Literal["pull", "sub"] = "pull"
    """`pull` for a sender's PUSH socket, and `sub` for its PUB socket."""
    bind: bool = False
    """Listen on the endpoints instead of connecting to them."""
    connections: Annotated[Count, Field(ge=1, le=MAX_CONNECTIONS)] = 1
    """Connections to each endpoint. More than one needs `socket: pull` and `bind: false`."""
    format: Literal["auto", "dectris-v1", "dectris-v2", "array", "sls"] = "auto"
    """`auto` recognises each message's format. With a named one, other messages are unreadable."""
    transport: Literal["direct", "libzmq"] = "direct"
    """`direct` reads from the socket into the ring. `libzmq` copies each message once, and supports CURVE."""
    when_full: Literal["block", "drop"] = "block"
    """With a full ring, `block` holds the sender back. `drop` skips the analysis of frames, and counts them
    in the ledger.
    """
    max_message_size: Annotated[Size, size_between(KIB)] = GIB
    """Larger messages are skipped and counted. They are not forwarded."""
    start_wait: Duration = 2.0
    """With several connections, how long frames wait for their series' start message."""
    end_wait: Duration = 1.0
    """After an end message or a newer start, how long an idle series waits for its missing frames."""
    idle_timeout: Annotated[Duration, Field(gt=0)] = 5.0
    """The silence that closes a series in a format with no end message."""
    heartbeat_timeout: Duration = 10.0
    """The silence after which a connection is closed and made anew, or 0 for never. It applies to a sender
    that knows ZMTP's PING, and to any that stops in mid-message. Time during which the input is held back
    does not count. Other idle links, and all with `transport: libzmq`, rely on TCP's keepalive, which takes
    about 30 s.
    """
    every: Annotated[Count, Field(ge=1, le=MAX_EVERY)] = 1
    """The sender streams only every n-th frame, so the others do not count as missing."""
    frame_fields: dict[str, str] = Field(default_factory=dict)
    """Names for numbers in each frame's appendix, `user_data` or header, with their dotted paths, as in `{i0:
    monitor.counts}`. Each becomes an array in the results.
    """
    streams: dict[str, SideStream] = Field(default_factory=dict)
    """Other senders, by name, whose positions or monitors are joined to the frames."""
    copy_threads: Literal["auto"] | Annotated[Count, Field(le=MAX_COPY_THREADS)] = "auto"
    """How many threads copy one connection's bytes into the ring, with `transport: direct`. 1 leaves it to
    the receiving thread. So does 0, which also saves CPU time on a fast stream by launching batches every
    12 ms and not every 2. `auto` uses up to three, and only while one thread is the limit. It shares out the
    cores beyond three and one for each connection, or else keeps to `cpus`.
    """
    cpus: Annotated[list[Count], BeforeValidator(as_list), Field(min_length=1)] | None = None
    """The CPUs that receiving and copy threads take in turn, as in `[2, 3]`. Left out, they use any."""
    curve: Curve | None = None

    @property
    def is_dealt_out(self) -> bool:
        """Whether an endpoint goes to one worker of a cluster, since a second could not share its frames."""
        return self.socket == "sub" or self.bind

    @property
    def field_keys(self) -> dict[str, Key]:
        """The name of each field that frames have, with the key that gives it."""
        keys: dict[str, Key] = {name: ("input", "frame_fields", name) for name in self.frame_fields}
        for name, stream in self.streams.items():
            keys |= dict.fromkeys(stream.fields, ("input", "streams", name, "fields"))
        return keys

    @model_validator(mode="after")
    def _check_streams(self) -> Self:
        owners = dict.fromkeys(self.frame_fields, "input.frame_fields")
        for name, stream in self.streams.items():
            check_name(name, "streams", name)
            if stream.endpoint.bind_only:
                raise SettingError("cannot connect to *; name the sender's host", "streams", name, "endpoint")
            for field in stream.fields:
                check_field_name(field, *(key := ("streams", name, "fields")))
                if field == "series":
                    raise SettingError("`series` says which series a message is for; leave it out here", *key)
                if field in owners:
                    raise SettingError(f"{field!r} is already in {owners[field]}; name each field once", *key)
                owners[field] = f"input.streams.{name}"
        return self

    @field_validator("frame_fields")
    @classmethod
    def _check_frame_fields(cls, fields: dict[str, str]) -> dict[str, str]:
        for name, path in fields.items():
            check_field_name(name, name)
            if not all(path.split(".")):
                raise SettingError(f"{path!r} is not a path; write it as in monitor.counts", name)
        return fields

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if not self.endpoints:
            raise SettingError("name at least one address, as in tcp://127.0.0.1:31001", "endpoints")
        if self.connections > 1 and self.socket == "sub":
            raise SettingError(
                "each SUB connection would get every frame; leave connections at 1, or use socket: pull",
                "connections",
            )
        if self.connections > 1 and self.bind:
            raise SettingError(
                "with bind: true the senders make the connections; leave connections at 1", "connections"
            )
        if self.curve and self.transport != "libzmq":
            raise SettingError("the direct transport has no encryption; add transport: libzmq", "curve")
        for index, endpoint in enumerate(self.endpoints):
            if endpoint.bind_only and not self.bind:
                raise SettingError(
                    "cannot connect to *; name the sender's host, or add bind: true", "endpoints", index
                )
        return self
