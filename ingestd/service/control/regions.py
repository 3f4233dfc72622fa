"""The body of `POST /page/regions`, with which the dashboard moves a region."""

from typing import Any

from ingestd.analyses.regions import Annulus, Rect, Region, RegionsSettings
from ingestd.config.fields import Section
from ingestd.config.schema import Config
from ingestd.service.control.request import RefusalError, read_object


class RegionMove(Section):
    analysis: str
    region: str
    rect: Rect | None = None
    annulus: Annulus | None = None

    def __str__(self) -> str:
        return f"analyses.{self.analysis}.regions.{self.region}: {self._shape}".replace("'", "")

    @property
    def _shape(self) -> dict[str, Any]:
        return self.model_dump(mode="json", include={"rect", "annulus"}, exclude_none=True)

    def applied_to(self, config: Config, given: dict[str, Any]) -> tuple[Config, dict[str, Any]]:
        """The configuration, and the same as it was written, with the region moved. Raises RefusalError."""
        settings = config.analyses.get(self.analysis)
        if not isinstance(settings, RegionsSettings) or self.region not in settings.regions:
            raise RefusalError(
                404, f"there is no region {self.region!r:.80} in an analysis {self.analysis!r:.80}"
            )
        if settings.regions[self.region].weights is not None:
            raise RefusalError(409, "a region of weights cannot be moved; edit its file")
        regions = settings.regions | {self.region: Region(rect=self.rect, annulus=self.annulus)}
        analyses = config.analyses | {self.analysis: settings.model_copy(update={"regions": regions})}
        written = given["analyses"][self.analysis]
        written = written | {"regions": written["regions"] | {self.region: self._shape}}
        given = given | {"analyses": given["analyses"] | {self.analysis: written}}
        return config.model_copy(update={"analyses": analyses}), given


def read_move(body: bytes) -> RegionMove:
    """Raises RefusalError."""
    move = read_object(body, RegionMove, '{"analysis": "roi", "region": "box", "rect": ...}')
    if (move.rect is None) == (move.annulus is None):
        raise RefusalError(400, "give exactly one of rect and annulus")
    return move
