"""Makes each acquisition of a detector one prepared series, and follows that to its files."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from ophyd_async.core import DetectorAcquireLogic, DetectorTrigger, TriggerInfo

from ingestd.bluesky.datasets import SeriesError, find_datasets
from ingestd.bluesky.documents import Documents
from ingestd.results.control import ControlError, Outcome, PreparedSeries

_PROGRESS_S = 0.2

logger = logging.getLogger(__name__)


class SeriesAcquisition(DetectorAcquireLogic):
    """Stands in for the detector's own acquire logic, and calls it."""

    def __init__(
        self, detector: DetectorAcquireLogic, prepare: Callable[[], Awaitable[PreparedSeries]], save_s: float
    ) -> None:
        self.documents: Documents | None = None
        self.is_step = False
        """Whether `trigger` starts it. A point that is triggered again then replaces the unread one."""
        self._detector = detector
        self._prepare = prepare
        self._save_s = save_s
        self._info = TriggerInfo()
        self._is_armed_ahead = False
        self._is_given_up = False
        self._preparing = asyncio.Lock()
        self._series: PreparedSeries | None = None
        self._following: asyncio.Task[Exception | None] | None = None

    async def expect(self, info: TriggerInfo) -> None:
        """Call it before the detector is prepared with `info`."""
        if not info.number_of_events:
            raise ValueError("ingestd must know how many frames a series has; number_of_events cannot be 0")
        if self._series:
            await self.ensure_stopped()
        self._info, self.is_step = info, False

    async def start_acquiring(self) -> None:
        # With external triggers, ophyd-async calls this from `prepare`, and again from the first `trigger`.
        is_first_trigger = self._is_armed_ahead and self._series
        self._is_armed_ahead = not self.is_step and self._info.trigger != DetectorTrigger.INTERNAL
        if not is_first_trigger:
            await self._begin_series()
        try:
            await self._detector.start_acquiring()
        except BaseException:
            # The preparation would otherwise go to somebody else's series.
            await self._abort()
            raise

    async def wait_for_idle(self) -> None:
        following = self._following
        if following is None or self._is_given_up:
            return
        if not (following.done() and following.result()):
            await self._detector.wait_for_idle()
        if not (await asyncio.wait([following], timeout=self._save_s))[0]:
            await self._abort()
            raise SeriesError(
                f"the series is not saved {self._save_s:g} s after its last frame: the detector has sent no "
                "end message, or the disk needs a longer save_timeout"
            )
        if error := following.result():
            raise error

    async def ensure_ready(self) -> None:
        await self._abort()
        await self._detector.ensure_ready()

    async def ensure_stopped(self) -> None:
        series = await self._take_series()
        try:
            await self._detector.ensure_stopped()
        finally:
            await _give_up(series)

    async def _begin_series(self) -> None:
        if self._following:  # a plan that resumes repeats a trigger that is still under way
            await asyncio.wait([self._following], timeout=self._save_s)
        await self._abort()
        documents = self.documents
        assert documents
        if self.is_step:
            documents.forget_uncollected()
        async with self._preparing:
            self._series = series = await self._prepare()
            self._is_given_up = False
        if series.ahead:
            await self._abort()
            raise SeriesError(
                f"{series.ahead} series that were prepared earlier have not begun, and would get the frames; "
                "withdraw each with `ingestd wait ID --abort`. The status has their ids under `prepared`"
            )
        before = await documents.collections_written_signal.get_value()
        self._following = asyncio.create_task(self._follow(series, documents, self._info, before))

    async def _abort(self) -> None:
        await _give_up(await self._take_series())

    async def _take_series(self) -> PreparedSeries | None:
        """From now on it gives no documents, and no error that would hide why its scan has stopped."""
        async with self._preparing:
            series, self._series, self._is_given_up = self._series, None, True
        return series

    async def _follow(
        self, series: PreparedSeries, documents: Documents, info: TriggerInfo, before: int
    ) -> Exception | None:
        """Show the progress, and then add the series to the documents. Returns why that was not possible."""
        count, wanted = info.number_of_collections, list(documents.keys.values())
        channels, shown = len({one.channel for one in wanted}), 0
        try:
            while not (outcome := await asyncio.to_thread(_outcome_soon, series)):
                if self._series is not series:
                    return None
                received = (await asyncio.to_thread(series.status))["received"] or 0
                # Each update starts ophyd-async's timeout anew, so there is none without a new frame.
                if (frames := min(count, received // channels)) > shown:
                    documents.show_progress(before + (shown := frames))
            if self._series is series:
                self._series = None
                for warning in outcome.warnings:
                    logger.warning("%s", warning)
                datasets = await asyncio.to_thread(find_datasets, outcome, wanted, count)
                documents.add(datasets, info.number_of_events)
        except Exception as error:
            return error
        finally:
            # ophyd-async calls `wait_for_idle`, which reports a failure, only once the count is reached.
            documents.show_progress(before + count)
        return None


def _outcome_soon(series: PreparedSeries) -> Outcome | None:
    try:
        return series.wait(_PROGRESS_S)
    except TimeoutError:
        return None


async def _give_up(series: PreparedSeries | None) -> None:
    if series:
        try:
            await asyncio.to_thread(series.abort)
        except ControlError as error:  # raising it would keep the plan's other devices staged
            logger.warning("the series %s could not be withdrawn: %s", series.id, error)
        logger.warning("the series %s was given up, and gives no documents; any frames are kept", series.id)
