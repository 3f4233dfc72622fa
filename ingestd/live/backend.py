"""What a daemon asks of whatever processes its frames: one data path, or a cluster of them."""

from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ingestd.config.schema import Config
from ingestd.live.load import Reading
from ingestd.pipeline.outcomes import Origin
from ingestd.pipeline.processing_config import ProcessingConfig


class Backend(Protocol):
    @property
    def description(self) -> str:
        """What the daemon is ready on."""

    @property
    def stalled_s(self) -> float:
        """For how long it has made no progress, other than by being idle or held back."""

    @property
    def forward_queued_bytes(self) -> int: ...

    def start(self) -> None:
        """Begin to read the input. A failure goes to the supervisor."""

    async def stop(self, timeout_s: float) -> None:
        """Stop reading, finish what has come, and publish the ledgers."""

    def status(self) -> dict[str, Any]:
        """Its keys of the status document."""

    def reading(self) -> Reading: ...

    def make_recipe(self, config: Config) -> ProcessingConfig:
        """Reads files, so it belongs on a thread."""

    async def adopt(self, recipe: ProcessingConfig) -> None:
        """Prepare for a recipe, and then switch to it. Where this raises, the old one stays in force."""

    def want_previews(self, count: int) -> None: ...

    async def recall(self, origin: Origin, position: int) -> NDArray[np.float32] | None:
        """A binned frame of a batch, if that is still on its device."""
