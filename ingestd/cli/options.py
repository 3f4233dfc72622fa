"""Options that several tools share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

DETECTOR_ENDPOINT = "tcp://127.0.0.1:31001"
RESULTS_ENDPOINT = "tcp://127.0.0.1:5560"


class SendingSocket(StrEnum):
    PUSH = "push"
    PUB = "pub"


class ReceivingSocket(StrEnum):
    PULL = "pull"
    SUB = "sub"


SendEndpoint = Annotated[str, typer.Argument(help="Where to send: tcp://HOST:PORT or ipc://PATH.")]
Bind = Annotated[bool, typer.Option("--bind/--connect", help="Bind the endpoint, or connect to it.")]
Receivers = Annotated[int, typer.Option(min=1, help="Connections to wait for before sending.")]

ResultsEndpoint = Annotated[str, typer.Argument(help="The daemon's output.publish or output.push.")]
ResultsSocket = Annotated[ReceivingSocket, typer.Option(help="sub for output.publish, pull for output.push.")]
Key = Annotated[
    Path | None, typer.Option(envvar="INGESTD_KEY", help="For output.curve: this reader's NAME.key_secret.")
]
ServerKey = Annotated[
    Path | None, typer.Option(envvar="INGESTD_SERVER_KEY", help="For output.curve: the daemon's NAME.key.")
]
TokenFile = Annotated[
    Path | None, typer.Option(envvar="INGESTD_TOKEN_FILE", help="A file with the daemon's token.")
]
Topics = Annotated[
    list[str] | None,
    typer.Option("--topic", help="Only topics that begin so, such as result/iq/. May be repeated."),
]
