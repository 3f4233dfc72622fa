"""Process-wide settings that the data path's speed depends on."""

import contextlib
import ctypes
import gc
import resource
import sys

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_PR_SET_TIMERSLACK = 29


def collect_garbage_seldom() -> None:
    """Run the garbage collector less often: imports and the data path make many objects but few cycles."""
    gc.set_threshold(20_000)


def tune_interpreter() -> None:
    """Tune the garbage collector, the GIL, sleeps and malloc for the data path.

    Call this once start-up has made its long-lived objects, and before the data path's threads exist.
    """
    gc.freeze()
    collect_garbage_seldom()
    # The outputs' and libzmq's threads move no bytes while they wait for the GIL, by default for up to 5 ms.
    sys.setswitchinterval(1e-4)
    libc = ctypes.CDLL(None)
    # By default Linux may add 50 us to every sleep, which is much for the short sleeps between polls of the
    # device.
    libc.prctl(_PR_SET_TIMERSLACK, ctypes.c_ulong(1000), 0, 0, 0)
    with contextlib.suppress(AttributeError):
        # Have malloc keep freed arrays for the next batch: faulting in fresh pages costs more than the work
        # done on them.
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 64 << 20)


def hand_over_the_gil_less_often() -> None:
    """After `tune_interpreter`, for a dozen threads that write files. Each handover leaves the GIL idle."""
    sys.setswitchinterval(5e-4)


def return_free_memory() -> None:
    """Give freed pages back to the system. With the settings above, the C library would keep them."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def allow_many_files() -> None:
    """A step scan with several channels can have more files open than the usual soft limit of 1024."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
