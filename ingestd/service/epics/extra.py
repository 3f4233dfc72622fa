"""The one module of this folder that may be imported before p4p is known to be there."""

from importlib.util import find_spec

from ingestd.config.schema import Config
from ingestd.errors import ConfigError


def check_p4p(config: Config) -> None:
    """Raise ConfigError if the configuration needs p4p, and it is not installed."""
    if config.epics and not find_spec("p4p"):
        raise ConfigError("`epics` needs p4p: run pip install '.[epics]' in ingestd's source folder")
