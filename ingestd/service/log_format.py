"""Log lines for a terminal, for the journal, or as JSON."""

import json
import logging
import os
import sys
from datetime import UTC, datetime

_SYSLOG_PRIORITIES = {logging.DEBUG: 7, logging.INFO: 6, logging.WARNING: 4, logging.ERROR: 3}
_SYSLOG_CRITICAL = 2


def is_journal() -> bool:
    """Whether stderr is the journal.

    $JOURNAL_STREAM is compared with stderr itself, since a program with redirected stderr inherits it too.
    """
    try:
        facts = os.fstat(2)
    except OSError:
        return False
    return os.environ.get("JOURNAL_STREAM") == f"{facts.st_dev}:{facts.st_ino}"


def set_up_logging(*, as_json: bool) -> None:
    formatter = _Json() if as_json else logging.Formatter("%(asctime)s %(levelname)s %(message)s")
    if is_journal():
        formatter = _Journal(formatter if as_json else logging.Formatter())
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(formatter)
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.captureWarnings(True)
    logging.getLogger("ingestd").setLevel(logging.INFO)


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)


class _Journal(logging.Formatter):
    """Prefixes each line with its syslog priority, which the journal reads. The journal adds the time."""

    def __init__(self, inner: logging.Formatter) -> None:
        super().__init__()
        self._inner = inner

    def format(self, record: logging.LogRecord) -> str:
        priority = _SYSLOG_PRIORITIES.get(record.levelno, _SYSLOG_CRITICAL)
        return "\n".join(f"<{priority}>{line}" for line in self._inner.format(record).splitlines())
