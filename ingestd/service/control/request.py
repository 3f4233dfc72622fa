"""The body of `POST /series`."""

from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError

from ingestd.config.fields import Count, Section
from ingestd.config.given import GivenDict
from ingestd.config.messages import mistakes_in, report
from ingestd.config.name_template import check_template
from ingestd.errors import UserError
from ingestd.formats.events import FormatError
from ingestd.formats.headers import read_json

_Extent = Annotated[Count, Field(ge=1, lt=2**31)]


class RefusalError(UserError):
    """A request that changes nothing, and is answered with this HTTP status."""

    def __init__(self, status: int, cause: str) -> None:
        super().__init__(cause)
        self.status = status


class Scan(Section):
    shape: tuple[_Extent, _Extent]


class _KeptFrames(Section):
    frames: str | None = None


class _OutputChanges(Section):
    files: _KeptFrames = _KeptFrames()


class SettingsPatch(Section):
    """A merge patch, as in RFC 7396, on those keys of the configuration that one series may change."""

    analyses: dict[str, Any] = Field(default_factory=dict)
    corrections: dict[str, Any] = Field(default_factory=dict)
    output: _OutputChanges = _OutputChanges()


def _as_scan(given: Any) -> Any:
    return {"shape": given} if isinstance(given, list) else given


class SeriesRequest(Section):
    name: Annotated[str, AfterValidator(check_template)] | None = None
    sample: Annotated[str, Field(max_length=256)] | None = None
    metadata: dict[str, Any] = Field(default_factory=dict)
    scan: Annotated[Scan | None, BeforeValidator(_as_scan)] = None
    settings: SettingsPatch = SettingsPatch()
    keep: bool = False


def read_request(body: bytes) -> SeriesRequest:
    """Raises RefusalError."""
    try:
        if not isinstance(given := read_json(memoryview(body.strip() or b"{}")), dict):
            raise RefusalError(400, 'the body must be a JSON object, such as {"name": "run_1"}')
        document = GivenDict(given, "the request")
        return SeriesRequest.model_validate(document.value)
    except ValidationError as error:
        raise RefusalError(400, report(mistakes_in(error, document), document)) from None
    except FormatError as error:
        raise RefusalError(400, str(error).replace("a header", "the body")) from None
    except UserError as error:
        raise RefusalError(400, str(error)) from None
