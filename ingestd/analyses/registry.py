"""Analysis types by name: the built-in ones, and those of installed packages."""

from collections.abc import Iterator
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from ingestd.analyses.array_names import result_array_names
from ingestd.analyses.base import Analysis
from ingestd.analyses.drift import DRIFT
from ingestd.config.fields import AnalysisSettings
from ingestd.config.load import SettingsByType
from ingestd.errors import ConfigError

ENTRY_POINT_GROUP = "ingestd.analyses"

_BUILT_IN = {
    "stats": "ingestd.analyses.stats:Stats",
    "image": "ingestd.analyses.image:Image",
    "azimuthal": "ingestd.analyses.azimuthal:Azimuthal",
    "peaks": "ingestd.analyses.peaks:Peaks",
    "regions": "ingestd.analyses.regions:Regions",
    "dpc": "ingestd.analyses.dpc:Dpc",
    "accumulate": "ingestd.analyses.accumulate:Accumulate",
    "xpcs": "ingestd.analyses.xpcs.analysis:Xpcs",
    "kernel": "ingestd.analyses.kernel:UserKernel",
    "python": "ingestd.analyses.python.analysis:PythonFunction",
}


class _SettingsByType(SettingsByType):
    """Maps type names to settings classes. It imports on look-up, so an unused plug-in is never loaded."""

    def __getitem__(self, type_name: str) -> type[AnalysisSettings]:
        return analysis_class(type_name).Settings

    def __iter__(self) -> Iterator[str]:
        # Looking for plug-ins reads a file of each installed package, so the built-in types come first.
        yield from sorted(_BUILT_IN)
        yield from sorted(entry_points(group=ENTRY_POINT_GROUP).names - _BUILT_IN.keys())

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def reserved_names(self, settings: AnalysisSettings) -> set[str]:
        names = result_array_names(settings)
        # Release 0.1.0 had no such array, so configurations may have a field of this name. The field wins.
        return names - {"saturated"} if settings.type == "stats" else names


SETTINGS_BY_TYPE = _SettingsByType()


def is_plug_in(type_name: str) -> bool:
    return type_name not in _BUILT_IN and type_name != DRIFT


def runs_users_kernels(type_name: str) -> bool:
    return type_name == "kernel" or is_plug_in(type_name)


def runs_users_code(type_name: str) -> bool:
    return type_name == "python" or runs_users_kernels(type_name)


def analysis_class(type_name: str) -> type[Analysis[Any]]:
    """Import an analysis type's class, or raise KeyError. A plug-in cannot replace a built-in type."""
    if type_name in _BUILT_IN:
        entry = EntryPoint(type_name, _BUILT_IN[type_name], ENTRY_POINT_GROUP)
    else:
        entry = entry_points(group=ENTRY_POINT_GROUP)[type_name]
    try:
        found = entry.load()
    except Exception as error:
        raise ConfigError(f"analysis type '{type_name}' ({entry.value}) does not load: {error}") from error
    if not (isinstance(found, type) and issubclass(found, Analysis)):
        raise ConfigError(f"analysis type '{type_name}' ({entry.value}) is not a subclass of Analysis")
    return found
