"""Writes a stored series' frames and results as a daemon's `output.files` would."""

from pathlib import Path
from typing import Any

from ingestd.analyses.registry import SETTINGS_BY_TYPE
from ingestd.config.files import NO_FRAMES, Files, check_frames
from ingestd.config.load import flag_mistake
from ingestd.config.schema import BaseConfig
from ingestd.errors import ConfigError
from ingestd.files.frames.source import FrameSource
from ingestd.files.keeping.keeper import Keeper
from ingestd.files.keeping.writer import FrameWriter
from ingestd.files.processing.saving import WritingError
from ingestd.pipeline.accounts import Accounts, Named
from ingestd.pipeline.preparation import Preparation
from ingestd.results.messages import End, SeriesMessage
from ingestd.util.threads import Wakeup

_PAUSE_S = 0.05


def files_for(config: BaseConfig, folder: Path, frames: str | None) -> Files | None:
    """The configuration's `output.files`, with this folder and `frames`. None if no frames are kept."""
    files = config.output.files
    try:
        frames = check_frames(frames or (files.frames if files else NO_FRAMES))
        if cause := flag_mistake(frames, config, SETTINGS_BY_TYPE):
            raise ValueError(cause)
    except ValueError as error:
        raise ConfigError(f"--frames: {error}") from None
    changes = {"folder": folder.absolute(), "frames": frames}
    return None if frames == NO_FRAMES else (files or Files(folder=folder)).model_copy(update=changes)


class Keeping:
    """For one series, whose files are named after `stem`."""

    end: End

    def __init__(self, settings: Files, source: FrameSource, stem: str, queue_bytes: int) -> None:
        self._wakeup = Wakeup()
        self._saved: dict[str, Any] = {}
        self._has_ended = False
        every = None if source.listed and not source.listed.is_whole else 1
        self.keeper = Keeper(settings, every, queue_bytes, self._saved.update)
        self.keeper.wake = self._wakeup.wake
        self.writer = FrameWriter(settings, self._wakeup.wake, gets_all_frames=bool(every))
        name = stem.replace("{", "{{").replace("}", "}}")
        self.preparation = Preparation("", name, frames=settings.frames)

    def add(self, message: SeriesMessage) -> None:
        if isinstance(message, End):
            self.end, self._has_ended = message, True

    def exchange(self, accounts: Accounts | None) -> None:
        """Pass on what the keeper and the writer have for each other."""
        while self.keeper.notices:
            notice = self.keeper.notices.popleft()
            if accounts:
                accounts.take_notice(notice)
            elif isinstance(notice, Named):
                self.writer.name(notice)
        for outcome in self.writer.take_outcomes():
            self.keeper.record(outcome)

    def finish(self) -> None:
        """Wait for the disk. If the series has not ended, its files are left incomplete."""
        if not self._has_ended:
            self.writer.close_all()
        while self.writer.unfinished or (self._has_ended and not self.keeper.is_settled):
            self._wakeup.wait(_PAUSE_S)
            if self._has_ended:
                self.exchange(None)
            else:
                self.writer.take_outcomes()
        self.writer.shut_down()
        self.keeper.shut_down()

    def saved_files(self) -> list[Path]:
        """The results first. Raises WritingError if not all is on disk."""
        if self._saved["error"]:
            raise WritingError(f"{self._saved['error']}: make room there, or choose another folder")
        return list(map(Path, self._saved["files"]))
