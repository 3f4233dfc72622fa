"""The `input` section of a configuration, by itself."""

from pathlib import Path

from pydantic import ValidationError

from ingestd.config.document import Document
from ingestd.config.input import Input
from ingestd.config.messages import mistakes_in, report
from ingestd.errors import ConfigError


def load_input(path: Path) -> Input | None:
    """None if there is none. The other sections are not checked, since they name files still to be made."""
    document = Document(path)
    if not isinstance(document.value, dict):
        raise ConfigError(
            f"{path}: holds no settings; the least that works is\n"
            "  input: {endpoints: tcp://127.0.0.1:30001, socket: sub}"
        )
    if (section := document.value.get("input")) is None:
        return None
    try:
        return Input.model_validate(section, context={"folder": document.folder})
    except ValidationError as error:
        raise ConfigError(report(mistakes_in(error, document, under=("input",)), document)) from None
