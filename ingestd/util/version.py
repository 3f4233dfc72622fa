"""The installed versions of ingestd, and of the library whose geometry decides its results."""

import functools


@functools.cache
def installed_version(package: str = "ingestd") -> str:
    # Imported here because it takes 30 ms, which `ingestd --help` should not wait for.
    from importlib.metadata import version

    return version(package)


def installed_versions() -> dict[str, str]:
    return {package: installed_version(package) for package in ("ingestd", "pyFAI")}
