"""The body of `POST /series`."""

from collections.abc import Sequence
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError

from ingestd.config.fields import Section, SettingError
from ingestd.config.given import GivenDict
from ingestd.config.load import no_such_field
from ingestd.config.messages import mistakes_in, report
from ingestd.config.name_template import check_template
from ingestd.config.scan import Scan, as_scan, check_map_size
from ingestd.config.schema import Config
from ingestd.errors import UserError
from ingestd.formats.events import FormatError
from ingestd.formats.headers import read_json
from ingestd.pipeline.processing_config import ProcessingConfig

SectionT = TypeVar("SectionT", bound=Section)


class RefusalError(UserError):
    """A request that changes nothing, and is answered with this HTTP status."""

    def __init__(self, status: int, cause: str) -> None:
        super().__init__(cause)
        self.status = status


class _KeptFrames(Section):
    frames: str | None = None


class _OutputChanges(Section):
    files: _KeptFrames = _KeptFrames()


class SettingsPatch(Section):
    """A merge patch, as in RFC 7396, on those keys of the configuration that one series may change."""

    analyses: dict[str, Any] = Field(default_factory=dict)
    corrections: dict[str, Any] = Field(default_factory=dict)
    output: _OutputChanges = _OutputChanges()


class SeriesRequest(Section):
    name: Annotated[str, AfterValidator(check_template)] | None = None
    sample: Annotated[str, Field(max_length=256)] | None = None
    metadata: dict[str, Any] = Field(default_factory=dict)
    scan: Annotated[dict[str, Any] | None, BeforeValidator(as_scan)] = None
    """Keys in the place of those of the configuration's `scan`."""
    settings: SettingsPatch = SettingsPatch()
    keep: bool = False


class _WholeScan(Section):
    scan: Scan


def prepared_scan(
    changes: Sequence[dict[str, Any]], running: Config, processing: ProcessingConfig
) -> Scan | None:
    """The configuration's scan with these changes, or None if there are none. Raises RefusalError."""
    if not changes:
        return None
    keys = running.scan.model_dump() if running.scan else {}
    for change in changes:
        keys |= change
    document = GivenDict({"scan": keys}, "the request")
    try:
        scan = _WholeScan.model_validate(document.value).scan
        for name, analysis in processing.analyses.items():
            check_map_size(scan, analysis.settings, f"the maps of analyses.{name}")
    except ValidationError as error:
        raise RefusalError(400, report(mistakes_in(error, document), document)) from None
    except SettingError as error:
        raise RefusalError(422, f"scan: {error}") from None
    for key, field in scan.fields.items():
        if field not in running.input.field_keys:
            raise RefusalError(422, f"scan.{key}: {no_such_field(field, running.input.field_keys)}")
    return scan


def read_request(body: bytes) -> SeriesRequest:
    """Raises RefusalError."""
    return read_object(body, SeriesRequest, '{"name": "run_1"}')


def read_object(body: bytes, model: type[SectionT], example: str) -> SectionT:
    try:
        if not isinstance(given := read_json(memoryview(body.strip() or b"{}")), dict):
            raise RefusalError(400, f"the body must be a JSON object, such as {example}")
        document = GivenDict(given, "the request")
        return model.model_validate(document.value)
    except ValidationError as error:
        raise RefusalError(400, report(mistakes_in(error, document), document)) from None
    except FormatError as error:
        raise RefusalError(400, str(error).replace("a header", "the body")) from None
    except UserError as error:
        raise RefusalError(400, str(error)) from None
