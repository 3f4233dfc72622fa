"""Takes a dark run from the configuration's endpoints, and decides when it is over."""

import threading
import time
from collections.abc import Callable
from functools import partial

import zmq

from ingestd.config.endpoint import channel_names
from ingestd.config.input import Input
from ingestd.pedestal.darks import Darks
from ingestd.pedestal.stream import DarkRun, DarkStream
from ingestd.util.zmq_sockets import attach

_POLL_MS = 100
# A detector is faster than NumPy, so frames queue up. This many, of all ports together, are about 4 GiB.
_QUEUED_MESSAGES = 4096


def listen(settings: Input, series: int | None, stop: threading.Event, say: Callable[[str], None]) -> DarkRun:
    """Receive until `stop` is set, or until each endpoint has ended `series` series.

    Without `series`, an endpoint is finished by the end of the series that brought its last gain stage.
    """
    run = DarkRun()

    def has_enough(stream: DarkStream) -> bool:
        return stream.series_ended >= series if series else stream.has_all_stages

    def report_end(stream: DarkStream) -> bool:
        say("\n".join(map(_progress, stream.ports)))
        return has_enough(stream)

    context = zmq.Context()
    try:
        streams = {
            _open(context, settings, str(endpoint)): DarkStream(
                run, str(endpoint), name, settings.format, settings.every
            )
            for endpoint, name in zip(settings.endpoints, channel_names(settings.endpoints), strict=True)
        }
        poller = zmq.Poller()
        for socket in streams:
            poller.register(socket, zmq.POLLIN)
        say(f"Waiting for dark frames on {' '.join(stream.origin for stream in streams.values())}")

        unfinished, heard_at = set(streams.values()), time.monotonic()
        while unfinished and not stop.is_set():
            for socket, _ in poller.poll(_POLL_MS):
                # A finished endpoint is still read, or a sender that waits for it would stall the others.
                parts = socket.recv_multipart(copy=False)
                if (stream := streams[socket]) not in unfinished:
                    continue
                if stream.read([part.buffer for part in parts], partial(report_end, stream)):
                    unfinished.remove(stream)
                heard_at = time.monotonic()
            # A dead port never ends its series, and a PUB socket may drop an end message.
            if time.monotonic() - heard_at > settings.idle_timeout and any(map(has_enough, streams.values())):
                break
    finally:
        context.destroy(linger=0)
    for stream in streams.values():
        stream.close()
    # Frames came in any order, and the result has that of the endpoints.
    names = [port.name for stream in streams.values() for port in stream.ports]
    run.ports = {name: run.ports[name] for name in [*names, *run.ports]}
    return run


def _open(context: zmq.Context[zmq.Socket[bytes]], settings: Input, endpoint: str) -> zmq.Socket[bytes]:
    socket = context.socket(zmq.SUB if settings.socket == "sub" else zmq.PULL)
    socket.set(zmq.RCVHWM, max(_QUEUED_MESSAGES // len(settings.endpoints), 1))
    if settings.socket == "sub":
        socket.subscribe(b"")
    if (curve := settings.curve) is not None:
        socket.curve_serverkey = curve.server_key.encode()
        socket.curve_publickey = curve.public_key.encode()
        socket.curve_secretkey = curve.secret_key.encode()
    attach(socket, endpoint, bind=settings.bind)
    return socket


def _progress(port: Darks) -> str:
    counts = ", ".join(f"{port.frames_in(stage)} of {stage.name}" for stage in port.stages)
    return f"Port {port.name} ended a series. Its frames so far: {counts}"
