"""An ophyd-async detector whose frames and results ingestd writes. It needs the extra `bluesky`."""

from importlib.util import find_spec

if not find_spec("ophyd_async"):
    raise ModuleNotFoundError(
        "ingestd.bluesky needs ophyd-async: run pip install '.[bluesky]' in ingestd's source folder",
        name="ophyd_async",
    )

from ingestd.bluesky.datasets import SeriesError
from ingestd.bluesky.device import Ingestd

__all__ = ["Ingestd", "SeriesError"]
