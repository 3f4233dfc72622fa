"""What a reader's choice of topics means."""

import logging
from collections.abc import Iterable

from ingestd.results.messages import KINDS, Start

# An analysis could have these names before they were topics.
_NEWER_KINDS = ("saved", "progress")

logger = logging.getLogger(__name__)


class Topics:
    """Each choice is a prefix of topics, or an analysis's name, which stands for its results and summaries.

    A choice that can match nothing would leave its reader waiting in silence, so it gets a warning.

    Attributes
    ----------
    prefixes
        Those of the topics that the reader is given.
    subscriptions
        Those of the topics to ask the daemon for. A start message tells whether a name is right.
    """

    def __init__(self, choices: str | Iterable[str] | None) -> None:
        prefixes = [""] if choices is None else [choices] if isinstance(choices, str) else list(choices)
        self._names: list[str] = []
        # The choice itself stays among the prefixes, since a later daemon may have such a topic.
        for choice in list(prefixes):
            if "/" in (name := choice.removesuffix("/")):
                if _matches_no_kind(choice):
                    logger.warning(
                        "no topic of this ingestd begins with %r: give an analysis's name, or one of "
                        "start, result/NAME/, summary/NAME/, progress/NAME/, end, saved and status",
                        choice,
                    )
            elif name and (name not in KINDS or name in _NEWER_KINDS):
                # A name such as `sum` is the beginning of a topic too, and then stands for both.
                prefixes += [f"result/{name}/", f"summary/{name}/"]
                self._names += [name] if _matches_no_kind(choice) else []
        self.prefixes = tuple(prefixes)
        self.subscriptions = (*prefixes, "start") if self._names else self.prefixes

    def check_names(self, start: Start) -> None:
        """Warn, once for each, of names that the daemon's analyses do not have."""
        if running := start.settings.get("analyses"):
            for name in [name for name in self._names if name not in running]:
                self._names.remove(name)
                logger.warning("the daemon has no topic or analysis %r, only %s", name, ", ".join(running))


def _matches_no_kind(choice: str) -> bool:
    return not any(kind.startswith(choice) or choice.startswith(f"{kind}/") for kind in KINDS)
