"""The program of a function's process. It imports the user's text, and then answers each batch.

Its arguments are the descriptors of its socket and of a file for the stack at a crash, and its parent's id.
"""

import contextlib
import ctypes
import faulthandler
import linecache
import os
import re
import resource
import signal
import socket
import sys
import traceback
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ingestd.analyses.python import wire

SHOW_STACK = signal.SIGUSR1
"""Makes the process write where it is, and end."""
_MOST_PLACES = 8

_PR_SET_PDEATHSIG = 1
_NICENESS = 5
_MOST_ARRAYS = 256
_MESSAGE_LENGTH = 200
_ARRAY_NAME = re.compile(r"\w[\w.-]{0,62}", re.ASCII)


@dataclass(frozen=True)
class Batch:
    pixels: NDArray[Any]
    frame: NDArray[np.int64]
    fields: dict[str, NDArray[Any]]


class MistakeError(Exception):
    """The user's code has not raised, but is not as it should be."""


def main() -> None:
    descriptor, stack_file, parent = map(int, sys.argv[1:])
    del sys.argv[1:]
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL), 0, 0, 0)
    if os.getppid() != parent:
        return
    # Slurm sends SIGTERM to every process of a job, and the daemon still needs this one while it drains.
    signal.signal(signal.SIGTERM, lambda *_: None)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    faulthandler.enable(stack_file, all_threads=False)
    faulthandler.register(SHOW_STACK, stack_file, all_threads=False, chain=True)
    with socket.socket(fileno=descriptor) as connection, contextlib.suppress(EOFError, ConnectionError):
        connection.set_inheritable(False)
        _serve(connection)


def _serve(connection: socket.socket) -> None:
    code, _ = wire.receive(connection)
    _limit_resources(code["memory_bytes"])
    try:
        function = _load(Path(code["file"]), code["text"], code["name"])
    except BaseException as error:
        wire.send(connection, {"cause": _describe(error, code["file"])}, {})
        return
    wire.send(connection, {}, {})
    while True:
        _, fields = wire.receive(connection)
        taken, batch = set(fields), Batch(fields.pop(""), fields.pop("frame"), fields)
        count = len(batch.frame)
        try:
            header, arrays = {}, _checked(function(batch), count, taken)
        except BaseException as error:
            header, arrays = {"cause": _describe(error, code["file"])}, {}
        wire.send(connection, header, arrays)


def _limit_resources(memory_bytes: int) -> None:
    """When the host runs short of cores or memory, this process is the one to go without."""
    _, hard = resource.getrlimit(resource.RLIMIT_DATA)
    limit = memory_bytes if hard == resource.RLIM_INFINITY else min(memory_bytes, hard)
    # Not RLIMIT_AS, which also counts shared libraries and mapped files.
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    with contextlib.suppress(OSError):
        os.nice(_NICENESS)
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def _load(file: Path, text: str, name: str) -> Callable[[Batch], object]:
    """Run `text`, and not the file, which may have been edited since it was hashed."""
    module = ModuleType(f"_{file.stem}" if file.stem in sys.modules else file.stem)
    module.__file__ = str(file)
    sys.modules[module.__name__] = module
    sys.path.insert(0, str(file.parent))
    linecache.cache[str(file)] = len(text), None, text.splitlines(keepends=True), str(file)
    exec(compile(text, file, "exec"), vars(module))
    if not callable(function := getattr(module, name, None)):
        raise MistakeError(f"it has no function {name!r}; write one as def {name}(batch)")
    return function  # type: ignore[no-any-return]


def _checked(returned: object, count: int, taken: Collection[str]) -> wire.Arrays:
    if not isinstance(returned, Mapping) or not 0 < len(returned) <= _MOST_ARRAYS:
        raise MistakeError(
            f"it returned {returned!r:.40}; return a dict of 1 to {_MOST_ARRAYS} arrays, "
            "each with a row for each frame"
        )
    arrays = {}
    for name, given in returned.items():
        if not isinstance(name, str) or not _ARRAY_NAME.fullmatch(name):
            raise MistakeError(f"{name!r:.80} cannot name an array; use up to 63 letters, digits and _ . -")
        if name in taken:
            raise MistakeError(f"its results already have the field {name!r}; give the array another name")
        if np.ma.is_masked(given):
            raise MistakeError(f"the array {name!r} would lose its mask; return its .filled(np.nan)")
        try:
            values = np.asarray(given)
        except ValueError:
            raise MistakeError(f"the rows of {name!r} differ in length; pad them to one length") from None
        if values.dtype.kind not in "biufc":
            raise MistakeError(f"the array {name!r} holds {values.dtype.name}; return numbers or booleans")
        if values.shape[:1] != (count,) or not values.size:
            raise MistakeError(
                f"the array {name!r} has shape {values.shape} for {count} frames; give a row for each frame"
            )
        arrays[name] = values.astype(values.dtype.newbyteorder("="), copy=False)
    return arrays


def _describe(error: BaseException, file: str) -> str:
    """The exception and its traceback on one line, as warnings and the log need it."""
    if isinstance(error, MistakeError):
        return str(error)
    places = [
        f"{Path(place.filename).name}:{place.lineno} in {place.name}"
        + (f" `{place.line:.80}`" if place.filename == file and place.line else "")
        for place in reversed(traceback.extract_tb(error.__traceback__))
        if place.filename != __file__ and not place.filename.startswith("<frozen")
    ]
    kind = "MemoryError" if isinstance(error, MemoryError) else type(error).__name__
    # Unlike str(), this does not raise where the exception's own __str__ does.
    message = str(traceback.TracebackException(type(error), error, None))
    text = f"{kind}: {' '.join(message.split())}"[:_MESSAGE_LENGTH]
    return text + trace_of(places) + ("; use less, or raise `memory`" if kind == "MemoryError" else "")


def trace_of(places: list[str]) -> str:
    """`places` begin with the innermost. Of a long list, both ends are kept."""
    if len(places) > _MOST_PLACES:
        places = [*places[: _MOST_PLACES // 2], "...", *places[-_MOST_PLACES // 2 :]]
    return f" (at {', from '.join(places)})" if places else ""


if __name__ == "__main__":
    main()
