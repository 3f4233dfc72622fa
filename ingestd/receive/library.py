"""Loads the compiled core. core/core.c says what its functions do."""

import ctypes
import functools
from ctypes import c_bool, c_double, c_int, c_int64, c_void_p
from pathlib import Path
from typing import Any

from ingestd.errors import UserError

LIBRARY = Path(__file__).with_name("libcore.so")
_INTERFACE_VERSION = 4

# The result's type, and then those of the arguments.
_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "scanner_new": (c_void_p, c_int64, c_void_p, c_int64, c_void_p),
    "scanner_free": (None, c_void_p),
    "scanner_scan": (c_void_p, c_void_p, c_void_p, c_int64, c_void_p, c_void_p, c_int64, c_void_p, c_int64),
    "table_free": (None, c_void_p),
    "side_stream_read": (None, c_void_p, c_int64, c_int64, c_void_p, c_void_p, c_void_p, c_int64),
    "receiver_new": (c_void_p, c_int, c_int, c_void_p, c_int64, c_int64, c_int, c_bool),
    "receiver_run": (None, c_void_p, c_int, c_int, c_bool),
    "receiver_stop": (None, c_void_p),
    "receiver_wait": (None, c_void_p, c_double),
    "receiver_give_slot": (None, c_void_p, c_void_p, c_int64, c_bool),
    "receiver_take": (c_void_p, c_void_p, c_int64, c_bool, c_void_p),
    "receiver_free": (None, c_void_p),
}


@functools.cache
def library() -> ctypes.CDLL:
    """Its functions let go of the GIL. Raises UserError if it has not been built."""
    try:
        loaded = ctypes.CDLL(str(LIBRARY))
    except OSError as error:
        raise UserError(
            f"ingestd's compiled core cannot be loaded ({error}); install ingestd again"
        ) from None
    if c_int.in_dll(loaded, "interface_version").value != _INTERFACE_VERSION:
        raise UserError(f"{LIBRARY} was built from other source; install ingestd again")
    for name, (result, *arguments) in _FUNCTIONS.items():
        function = getattr(loaded, name)
        function.restype, function.argtypes = result, arguments
    return loaded
