"""Tells an analysis's failure, which costs only that analysis, from the device's, which ends the work."""

import traceback

import pyopencl as cl

from ingestd.device.context import BuildError
from ingestd.errors import DeviceError, UserError
from ingestd.util.logs import encodable


def is_fatal(error: Exception) -> bool:
    """Whether the device has hung or crashed. A program that does not compile has left it intact."""
    return isinstance(error, DeviceError) and not isinstance(error, BuildError)


def failure_cause(error: Exception) -> str:
    """One line on an exception from an analysis, with the place in the code. A fatal one is raised again."""
    if is_fatal(error):
        raise error
    if isinstance(error, UserError):
        return str(error)
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error} ({place.filename}:{place.lineno})"


def refusal_cause(error: Exception) -> str:
    """Why new settings could not be prepared."""
    if isinstance(error, MemoryError | cl.MemoryError):
        return f"there is not enough memory to hold the old and the new settings ({error}); restart instead"
    return encodable(str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}")
