"""What a client has said about series that are still to open."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

from ingestd.config.scan import Scan
from ingestd.pipeline.processing_config import ProcessingConfig


@dataclass(eq=False)
class Preparation:
    """What is None is as the configuration has it."""

    id: str
    name: str | None = None
    sample: str | None = None
    metadata: dict[str, Any] = field(default_factory=dict)
    scan: Scan | None = None
    frames: str | None = None
    config: ProcessingConfig | None = None
    """Settings that every Processor has prepared. A reload does not change them under an open series."""
    keep: bool = False
    series_uid: str | None = None
    """That of the first series that took it."""

    def describe(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "name": self.name,
            "sample": self.sample,
            "scan": self.scan and self.scan.model_dump(),
            "frames": self.frames,
        }


class Preparations:
    """Each goes to one series, in the order in which they were made. A kept one also goes to later ones."""

    def __init__(self) -> None:
        self._waiting: deque[Preparation] = deque()
        self._kept: Preparation | None = None

    def add(self, preparation: Preparation) -> None:
        self._waiting.append(preparation)

    def take(self) -> Preparation | None:
        taken = self._waiting.popleft() if self._waiting else self._kept
        if taken and taken.keep:
            self._kept = taken
        return taken

    def withdraw(self, preparation: Preparation) -> bool:
        """Returns whether no series has taken it."""
        if self._kept is preparation:
            self._kept = None
        if is_waiting := preparation in self._waiting:
            self._waiting.remove(preparation)
        return is_waiting
