"""A configuration as it was given, before it is checked."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ingestd.config.fields import Key
from ingestd.errors import ConfigError

MAX_DEPTH = 32


class Given:
    """`name` is what messages call it, and relative file names start at `folder`."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name = name
        self.folder = folder
        self.value: Any = None
        """Maps, lists and scalars."""
        self.lines: dict[Key, int] = {}
        """Every key in `value` with its line, which is 0 where there is no file."""
        self.check_allowed: Callable[[Path], None] | None = None
        """Raises ValueError for a file that these settings may not name."""


class GivenDict(Given):
    """A Python program's dict, converted to the values that the same settings in YAML would give."""

    def __init__(
        self, settings: Mapping[str, Any], name: str = "the configuration", folder: Path | None = None
    ) -> None:
        super().__init__(name, folder or Path.cwd())
        self.value = self._convert(settings, ())

    def _convert(self, value: Any, key: Key) -> Any:
        self.lines[key] = 0
        if len(key) > MAX_DEPTH:
            raise ConfigError(f"{self.name}: nested more than {MAX_DEPTH} levels deep; does it hold itself?")
        if getattr(value, "ndim", 0) > 1:
            raise ConfigError(
                f"{self.name}: {dotted(key)}: an image cannot be given as an array; "
                "save it with numpy.save, and name that file"
            )
        if hasattr(value, "tolist"):  # NumPy's scalars and arrays
            value = value.tolist()
        if isinstance(value, Mapping):
            return {str(name): self._convert(item, (*key, str(name))) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._convert(item, (*key, index)) for index, item in enumerate(value)]
        return os.fspath(value) if isinstance(value, os.PathLike) else value


def dotted(key: Key) -> str:
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in key).removeprefix(".")
