"""Serves the part of an image that a page has in view, binned to what its screen can show."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from cachetools import LRUCache, TTLCache
from numpy.typing import NDArray

from ingestd.pipeline.previews import MAX_SIDE, Binned, Window
from ingestd.util.limits import DASHBOARD_SUMMARY_BYTES
from ingestd.util.threads import Worker

# Binning may take this share of the time of the device, or of a core, after a burst.
SHARE, BURST_S = 0.05, 0.25
_FORGET_AFTER_S = 10.0
_CACHED_WINDOWS = 4
_STRIP_PIXELS = 1 << 20


class Stack(NamedTuple):
    """Images of one shape, such as the maps of an analysis."""

    shape: tuple[int, ...]
    image_count: int
    size_bytes: int
    """The host memory that it keeps from being freed."""
    bin: Callable[[int, Window], Awaitable[Binned | None]]


class Images:
    """A stack can be fetched for as long as some page's requests name it, and a little longer."""

    def __init__(self) -> None:
        self._stacks: TTLCache[str, Stack] = TTLCache(
            DASHBOARD_SUMMARY_BYTES, _FORGET_AFTER_S, getsizeof=lambda stack: stack.size_bytes
        )
        self._windows: LRUCache[tuple[str, int, Window], NDArray[np.float32]] = LRUCache(_CACHED_WINDOWS)
        self._turn = asyncio.Lock()
        self._paid_until = 0.0
        self._worker = Worker("http-bin")

    @property
    def is_over_budget(self) -> bool:
        return self._paid_until - BURST_S / SHARE > time.monotonic()

    def offer(self, name: str, stack: Stack) -> None:
        self._stacks[name] = stack

    def keep(self, name: str) -> None:
        if stack := self._stacks.get(name):
            self._stacks[name] = stack

    def forget_old(self) -> None:
        self._stacks.expire()

    def stack_of(
        self, images: list[NDArray[Any]], measured: NDArray[np.bool_] | None, size_bytes: int
    ) -> Stack:
        """`measured` says where the images have a value, since those of integers cannot have NaN."""

        async def bin_on_host(index: int, window: Window) -> Binned:
            return await asyncio.wrap_future(
                self._worker.submit(partial(_bin, images[index], measured, window))
            )

        return Stack(images[0].shape, len(images), size_bytes, bin_on_host)

    async def fetch(self, query: Mapping[str, str]) -> NDArray[np.float32] | None:
        """None if the image is gone. Raises ValueError for a window that it does not have."""
        if not all(query.get(key, "").isdecimal() for key in ("index", *Window._fields)):
            raise ValueError(f"give stack, and as whole numbers index, {', '.join(Window._fields)}")
        name, index = query.get("stack", ""), int(query["index"])
        window = Window(*(int(query[key]) for key in Window._fields))
        if (stack := self._stacks.get(name)) is None:
            return None
        _check(window, index, stack)
        async with self._turn:
            if (image := self._windows.get(key := (name, index, window))) is not None:
                return image
            await asyncio.sleep(self._paid_until - BURST_S / SHARE - time.monotonic())
            if (binned := await stack.bin(index, window)) is None:
                return None
            self._paid_until = max(self._paid_until, time.monotonic()) + binned.cost_s / SHARE
            self._windows[key] = binned.image
            return binned.image


def _check(window: Window, index: int, stack: Stack) -> None:
    spans = zip((window.top, window.left), (window.rows, window.columns), stack.shape, strict=True)
    fits = all(
        1 <= count <= MAX_SIDE and first + (count - 1) * window.bin < size for first, count, size in spans
    )
    if not (fits and 1 <= window.bin <= max(stack.shape) and index < stack.image_count):
        raise ValueError(f"the window must lie in the image, and have at most {MAX_SIDE} bins a side")


def _bin(image: NDArray[Any], measured: NDArray[np.bool_] | None, window: Window) -> Binned:
    """The mean of the numbers in each square. It goes strip by strip, so that it needs little memory."""
    began, size = time.thread_time(), window.bin
    columns = slice(window.left, window.left + window.columns * size)
    means = np.empty((window.rows, window.columns), np.float32)
    step = max(1, _STRIP_PIXELS // (window.columns * size * size))
    with np.errstate(invalid="ignore", over="ignore"):
        for row in range(0, window.rows, step):
            rows = slice(window.top + row * size, window.top + min(row + step, window.rows) * size)
            is_known = ~np.isnan(strip := image[rows, columns])
            if measured is not None:
                is_known &= measured[rows, columns]
            means[row : row + step] = _sums(np.where(is_known, strip, 0), size) / _sums(is_known, size)
    return Binned(means, time.thread_time() - began)


def _sums(values: NDArray[Any], size: int) -> NDArray[np.float64]:
    for axis in (1, 0):
        values = np.add.reduceat(values, np.arange(0, values.shape[axis], size), axis, np.float64)
    return values
