"""`epics`."""

import re

from pydantic import field_validator

from ingestd.config.fields import Section

_PREFIX = re.compile(r"[A-Za-z0-9_:;<>\[\]{}+.-]{1,128}")


class Epics(Section):
    """State, counters, results and the writer as PV Access PVs. It needs the extra `epics`."""

    prefix: str
    """What every PV's name begins with, as in "BL:ING:"."""
    writable: bool = False
    """Whether clients may write FileName, Sample and Capture, and so prepare series."""

    @field_validator("prefix")
    @classmethod
    def _check_prefix(cls, prefix: str) -> str:
        if not _PREFIX.fullmatch(prefix):
            raise ValueError(
                f"a prefix has 1 to 128 letters, digits and _-+:;.[]<>{{}}, as in 'BL:ING:', "
                f"not {prefix!r:.60}"
            )
        return prefix
