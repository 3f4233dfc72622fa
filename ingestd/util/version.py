"""The installed version of ingestd."""

import functools


@functools.cache
def installed_version() -> str:
    # Imported here because it takes 30 ms, which `ingestd --help` should not wait for.
    from importlib.metadata import version

    return version("ingestd")
