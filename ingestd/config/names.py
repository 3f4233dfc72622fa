"""Which names analyses, streams and fields may have."""

import re

from ingestd.config.fields import SettingError

_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}")


def check_name(name: str, *key: str | int) -> None:
    if not _NAME.fullmatch(name):
        raise SettingError(
            "a name goes into topics and HDF5 files, so it takes up to 64 letters, digits, _, - and . "
            "and starts with neither - nor .",
            *(key or [name]),
        )


def check_field_name(name: str, *key: str | int) -> None:
    check_name(name, *key)
    if name in ("frame", "time"):
        raise SettingError(f"every result already has an array {name!r}; choose another name", *key)
