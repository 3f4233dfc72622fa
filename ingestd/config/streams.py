"""The keys of `input.streams`, and the settings that name fields."""

from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from ingestd.config.fields import Address, Duration, Section, as_list


class SideStream(Section):
    """Positions or monitors from a sender other than the detector."""

    endpoint: Address
    """The sender's address. The daemon connects to it, and reconnects."""
    socket: Literal["pull", "sub"] = "pull"
    """`pull` for a sender's PUSH socket, and `sub` for its PUB socket."""
    fields: Annotated[list[str], BeforeValidator(as_list), Field(min_length=1)]
    """The keys of its messages that become arrays in the results. No other array may have their names."""
    wait: Duration = 2.0
    """How long a frame's results wait for its values."""


def stream_fields(streams: Mapping[str, SideStream]) -> list[str]:
    return [name for stream in streams.values() for name in stream.fields]


class UsesFields:
    """A mixin for an analysis's settings that name fields of the frames, which must then exist."""

    def _fields_used(self) -> dict[str, list[str]]:
        """By the key that names them."""
        raise NotImplementedError
