"""Who may read: `output.curve`, and `http` with its token."""

from pathlib import Path
from typing import Any

from pydantic import SerializerFunctionWrapHandler, field_validator, model_serializer

from ingestd.config.certificates import check_is_no_key, read_allow_list, read_secret_key
from ingestd.config.fields import FilePath, Section
from ingestd.config.files import FolderPath
from ingestd.config.http_address import HttpAddress
from ingestd.errors import ConfigError


class OutputCurve(Section):
    """Encrypts `publish`, `push` and `forward`, and admits only listed readers."""

    # These are paths, never keys, so that settings can be published and saved as they are.
    key: FilePath
    """The daemon's secret certificate, `NAME.key_secret`."""
    readers: FolderPath
    """A folder with each reader's public certificate, `NAME.key`."""

    @field_validator("key", mode="before")
    @classmethod
    def _check_is_file_name(cls, given: object) -> object:
        check_is_no_key(given)
        return given

    @field_validator("key")
    @classmethod
    def _check_key(cls, file: Path) -> Path:
        try:
            read_secret_key(file)
        except ConfigError as error:
            raise ValueError(str(error)) from None
        return file

    def warnings(self) -> list[str]:
        return [f"output.curve.readers: {problem}" for problem in read_allow_list(self.readers).problems]


class HttpSettings(Section):
    """Where the dashboard, `/metrics`, `/status` and `/healthz` are served."""

    address: HttpAddress
    """`HOST:PORT`. A lone port is on loopback, and `0.0.0.0:8560` is on every interface."""
    token_file: FilePath | None = None
    """A file with the secret that every request, except for `/healthz`, must then carry."""

    @model_serializer(mode="wrap")
    def _plain_without_token(self, as_map: SerializerFunctionWrapHandler) -> Any:
        """The `settings` of released results have `http` as HOST:PORT."""
        return as_map(self) if self.token_file else str(self.address)
