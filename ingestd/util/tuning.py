"""Process-wide settings that the data path's speed depends on."""

import contextlib
import ctypes
import gc
import sys

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_PR_SET_TIMERSLACK = 29


def collect_garbage_seldom() -> None:
    """Imports and the data path make many objects and few cycles. Each object would be inspected."""
    gc.set_threshold(20_000)


def tune_interpreter() -> None:
    """Call once start-up has made its long-lived objects, and before the data path's threads exist."""
    gc.freeze()
    collect_garbage_seldom()
    # A receiving thread that waits for the GIL is not reading, and by default it would wait up to 5 ms.
    sys.setswitchinterval(1e-4)
    libc = ctypes.CDLL(None)
    # Linux adds 50 us to every sleep, and the device is polled between sleeps not much longer.
    libc.prctl(_PR_SET_TIMERSLACK, ctypes.c_ulong(1000), 0, 0, 0)
    with contextlib.suppress(AttributeError):
        # Keep freed arrays for the next batch: fresh pages cost more than the work done on them.
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 64 << 20)
