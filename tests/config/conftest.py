from collections.abc import Callable
from pathlib import Path

import pytest

from ingestd.analyses.registry import SETTINGS_BY_TYPE
from ingestd.config.load import load_config
from ingestd.config.schema import Config
from ingestd.errors import ConfigError


@pytest.fixture
def load(tmp_path: Path) -> Callable[[str | bytes], Config]:
    def load(content: str | bytes) -> Config:
        path = tmp_path / "ingestd.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_config(path, SETTINGS_BY_TYPE)

    return load


@pytest.fixture
def refusal(load: Callable[[str | bytes], Config], tmp_path: Path) -> Callable[[str | bytes], str]:
    """The message for a configuration that must be refused, without the temporary folder."""

    def refusal(content: str | bytes) -> str:
        with pytest.raises(ConfigError) as caught:
            load(content)
        return str(caught.value).replace(f"{tmp_path}/", "")

    return refusal
