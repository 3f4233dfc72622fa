"""The keys of a `python` analysis."""

from typing import Annotated

from pydantic import BeforeValidator, Field, WithJsonSchema

from ingestd.analyses.image import ImageSettings
from ingestd.config.fields import Count, Duration, FilePath, Section, Size, size_between
from ingestd.config.quantities import MIB

_Positive = Annotated[Count, Field(ge=1)]


class Function(Section):
    file: FilePath
    name: str


def _split(written: object) -> object:
    # A map is the form in which results record the settings.
    if isinstance(written, dict | Function):
        return written
    file, _, name = str(written).rpartition(":")
    if not isinstance(written, str) or not file.strip() or not name.strip().isidentifier():
        raise ValueError(f'expected a file and a function in it, as in "mine.py:analyse", not {written!r}')
    return {"file": file, "name": name.strip()}


class PythonSettings(ImageSettings):
    function: Annotated[Function, BeforeValidator(_split), WithJsonSchema({"type": "string"})]
    """A file and a function in it, as in `mine.py:analyse`. The file can import installed packages, and
    modules in its own folder.
    """
    frame_shape: tuple[_Positive, _Positive] | None = None
    """The only `[rows, columns]` that the function is written for, before binning. Frames of another shape
    are dropped.
    """
    timeout: Annotated[Duration, Field(gt=0, le=86400)] = 10.0
    """The most seconds that a call may take. Batches are divided by the measured speed, so this need only
    allow for one frame.
    """
    memory: Annotated[Size, size_between(256 * MIB, 2**50)] = 4096 * MIB
    """The most that its process may allocate."""
