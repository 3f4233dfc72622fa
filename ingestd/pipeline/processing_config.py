"""The settings and calibration data that decide what results are, read once and hashed."""

import contextlib
import functools
import hashlib
import itertools
import json
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from cachetools import LRUCache
from pydantic import BaseModel

from ingestd.analyses.base import Analysis
from ingestd.analyses.drift import DRIFT, Drift
from ingestd.analyses.gaps import GAPS, Gaps, may_count_gaps
from ingestd.analyses.python.analysis import PythonFunction
from ingestd.analyses.registry import analysis_class
from ingestd.calibration.assembled import ASSEMBLED_CHANNEL, AssembledFiles
from ingestd.calibration.assembly import Assembly
from ingestd.calibration.corrections import Calibration, Shape, check_shape, load_calibration
from ingestd.calibration.digest import file_digest
from ingestd.calibration.geometry import Geometry
from ingestd.calibration.jungfrau import ports_in
from ingestd.calibration.placing import likely_assembly
from ingestd.calibration.validity import MAX_FLAG_VALUES
from ingestd.config.endpoint import channel_names
from ingestd.config.fields import is_per_channel
from ingestd.config.files import NO_FRAMES
from ingestd.config.scan import Scan, makes_maps, own_scan
from ingestd.config.schema import BaseConfig
from ingestd.config.text import read_text
from ingestd.errors import ConfigError, UserError

# Stands for every channel that no setting names, so that they can share what is prepared.
OTHER_CHANNELS = ""
_CACHED_ASSEMBLIES = 2
_serials = itertools.count()


def nodes_of(value: Any) -> Iterator[Any]:
    """Everything in a tree of settings, in the order of its declaration."""
    yield value
    if isinstance(value, BaseModel):
        children = [getattr(value, name) for name in type(value).model_fields]
    elif isinstance(value, dict):
        children = list(value.values())
    else:
        children = list(value) if isinstance(value, list | tuple) else []
    for child in children:
        yield from nodes_of(child)


def _channels_in_maps(section: Any) -> Iterator[str]:
    """The channels that have a value of their own under one of a section's keys."""
    for name, field in type(section).model_fields.items() if isinstance(section, BaseModel) else ():
        if isinstance(value := getattr(section, name), dict) and is_per_channel(field.annotation):
            yield from value


def _check_frames(name: str, analysis: Analysis[Any], channel: str, shape: Shape) -> None:
    if geometry := analysis._geometry(channel):
        geometry.check_frames(f"analyses.{name}", shape)
    else:
        check_shape(f"analyses.{name}", analysis.frame_shape(channel) or shape, shape)


class ProcessingConfig:
    """Raises ConfigError for a file that cannot be used."""

    _runs_functions = True
    """Whether `python` analyses get their processes here, which is wherever the ledgers are kept."""

    def __init__(
        self, config: BaseConfig, previous: "ProcessingConfig | None" = None, *, is_live: bool = True
    ) -> None:
        """`previous` is the one in force, which this one is to replace."""
        self.serial = next(_serials)
        """Rises with each reading of the configuration."""
        self.is_live = is_live
        self.corrections = config.corrections
        self.detector = config.detector
        conversion = config.corrections.jungfrau
        self.tracks_pedestals = bool(conversion and conversion.track)
        self.kept_frames = config.output.files.frames if config.output.files else NO_FRAMES
        self.keeps_series_apart = bool(config.output.files or config.prepares_series)
        """Taking a new series for duplicates of the last would lose its frames, or its preparation."""
        self.frame_fields = config.input.frame_fields if config.input else {}
        self.field_names = list(self.frame_fields)
        self.streams = config.input.streams if config.input else {}
        self.settings = config.model_dump(mode="json", exclude={"input": {"curve"} if config.input else True})
        if len(self.corrections.invalid_values) > MAX_FLAG_VALUES:
            raise ConfigError(f"corrections.invalid_values takes at most {MAX_FLAG_VALUES}; use valid_range")

        # With `detector`, the corrections' maps are by port, and ports are no channels.
        nodes = list(nodes_of([None if self.detector else config.corrections, *config.analyses.values()]))
        maps = [node for node in nodes if isinstance(node, dict)]
        listed = {channel for settings in config.analyses.values() for channel in settings.channels or ()}
        ports = channel_names(config.input.endpoints) if config.input and config.input.socket == "sub" else []
        calibrated_ports = ports_in(conversion.pedestal) if conversion else []
        if not self.detector:
            listed.update(calibrated_ports or (ports if self.tracks_pedestals and is_live else ()))
        self._mentioned = listed.union(*maps)
        self.channels = sorted(listed.union(*map(_channels_in_maps, nodes))) or [OTHER_CHANNELS]
        """The channels to be ready for: those that the settings name."""

        self.analyses: dict[str, Analysis[Any]] = {}
        for name, settings in config.analyses.items():
            try:
                self.analyses[name] = analysis_class(settings.type)(settings)
            except UserError as error:
                raise ConfigError(f"analyses.{name}: {error}") from error
        self.from_stream = {name for analysis in self.analyses.values() for name in analysis._from_stream()}
        geometries = [getattr(settings, "poni", None) for settings in config.analyses.values()]
        files = {node for node in nodes_of(geometries) if isinstance(node, Path)}
        self.poni_texts = {str(file): read_text(file) for file in sorted(files)}
        self._file_digest = functools.cache(file_digest)
        self.scan = config.scan
        self._scans = {
            name: own_scan(settings) or config.scan
            for name, settings in config.analyses.items()
            if makes_maps(settings)
        }
        self.name = self._hash_of(config, list(self.analyses), config.scan)
        self.analysis_hashes = {
            name: self._hash_of(config, [name], self._scans.get(name)) for name in self.analyses
        }
        """Each covers all that the results of that one analysis depend on."""
        self.has_previews = bool(config.http or config.epics) and is_live
        self.analysis_hashes[GAPS] = self.name
        self.analysis_hashes[DRIFT] = self._hash([self.corrections.model_dump()])
        self.unchanged_since: dict[str, int] = {
            name: previous.unchanged_since[name]
            if previous and previous.analysis_hashes.get(name) == own
            else self.serial
            for name, own in self.analysis_hashes.items()
        }
        """For each analysis, the serial number of the first configuration since which it has not changed."""
        in_maps = (key for node in nodes_of(self.corrections) if isinstance(node, dict) for key in node)
        self._calibrated_apart = {*in_maps, *calibrated_ports}
        self._calibrations: dict[str, Calibration] = {}
        self._assembled: LRUCache[Assembly, Calibration] = LRUCache(_CACHED_ASSEMBLIES)
        self._assembled_lock = threading.Lock()
        self._files_of_ports = AssembledFiles(self.corrections) if self.detector else None
        self._assembly_warnings: list[str] = []
        self.likely_assembly = self._guess_assembly(ports) if is_live else None
        """What the ports will probably form, to get ready for. Frames never go by it."""
        # Without a guess, nothing tells whether a file is for a port or for the whole detector.
        is_unknown = self._files_of_ports and self._files_of_ports.shapes and not self.likely_assembly
        self.shapes = {channel: self._common_shape(channel) for channel in self.channels if not is_unknown}
        """The frame shape that each channel's files imply, if they do."""
        # Read now, while the files still match the hash. JUNGFRAU maps for named channels have no default.
        with contextlib.suppress(ConfigError):
            self.calibration(OTHER_CHANNELS, self.likely_assembly)
        for name, analysis in self.analyses.items():
            if self._runs_functions and isinstance(analysis, PythonFunction):
                analysis.start(name)

    @property
    def description(self) -> dict[str, Any]:
        """What results and saved files say of these settings."""
        return {"config": self.name, "settings": self.settings, "poni": self.poni_texts}

    def scan_for(self, name: str, prepared: Scan | None) -> Scan | None:
        """What an analysis makes its maps over, if it makes any, in a series that was prepared so."""
        return prepared or self._scans[name] if name in self._scans else None

    def channel_class(self, channel: str) -> str:
        has_own_drift = self.tracks_pedestals and not self.detector
        return channel if has_own_drift or channel in self._mentioned else OTHER_CHANNELS

    def analyses_for(self, channel: str) -> dict[str, Analysis[Any]]:
        return {
            name: analysis
            for name, analysis in self.analyses.items()
            if analysis.settings.channels is None or channel in analysis.settings.channels
        }

    def analyses_to_run(self, channel: str, dtype: np.dtype[Any]) -> dict[str, Analysis[Any]]:
        """`analyses_for`, with pedestal tracking, and the check for gaps where they could enter a result."""
        analyses = self.analyses_for(channel)
        if (conversion := self.corrections.jungfrau) and conversion.track:
            analyses = {DRIFT: Drift(conversion)} | analyses
        if any(
            may_count_gaps(one, channel, dtype) for name, one in analyses.items() if name in self.analyses
        ):
            analyses[GAPS] = Gaps()
        return analyses

    def geometries(self, channel: str) -> list[Geometry]:
        return [found for one in self.analyses_for(channel).values() if (found := one._geometry(channel))]

    @property
    def warnings(self) -> list[str]:
        """What will make every series' results suspect."""
        texts = (text for name in self.channels for one in self.geometries(name) for text in one.warnings)
        return list(dict.fromkeys([*self._assembly_warnings, *texts]))

    def calibration(self, channel: str, assembly: Assembly | None = None) -> Calibration:
        if assembly:
            return self._calibrate_assembled(assembly)
        if self._files_of_ports and self._files_of_ports.ports:
            raise ConfigError(
                "the corrections are by port, and these frames do not say where each port lies; give files "
                "of the assembled shape or, for one port's frames, leave out detector"
            )
        key = channel if channel in self._calibrated_apart else OTHER_CHANNELS
        if key not in self._calibrations:
            self._calibrations[key] = load_calibration(self.corrections, key)
        return self._calibrations[key]

    def omissions(self, channel: str) -> list[str]:
        """The corrections that have files for other channels and none for this one."""
        if self.detector:
            return []
        given = {key: getattr(self.corrections, key) for key in ("mask", "dark", "flat")}
        return [key for key, value in given.items() if isinstance(value, dict) and channel not in value]

    def hash_with(self, part: BaseModel) -> str:
        """A hash of the corrections and a part of an analysis's settings. It reads no file again."""
        return self._hash([self.corrections.model_dump(), part.model_dump()])

    def misfit(
        self, channel: str, shape: Shape, dtype: np.dtype[Any], assembly: Assembly | None
    ) -> UserError | None:
        """Why its files do not fit such frames, if they do not. This needs no device."""
        try:
            self.calibration(channel, assembly).check_frames(shape, dtype)
            for name, analysis in self.analyses_for(channel).items():
                _check_frames(name, analysis, channel, shape)
        except UserError as error:
            return error
        return None

    def _calibrate_assembled(self, assembly: Assembly) -> Calibration:
        # A cache around this method would refer back to the settings, and keep them in memory after a reload.
        with self._assembled_lock:
            if assembly not in self._assembled:
                # Stored frames may be assembled though the configuration has no `detector`.
                files = self._files_of_ports or AssembledFiles(self.corrections)
                self._assembled[assembly] = files.calibration(assembly)
            return self._assembled[assembly]

    def _guess_assembly(self, ports: list[str]) -> Assembly | None:
        if not (self.detector and (files := self._files_of_ports)):
            return None
        finds_peaks = any(one.settings.type == "peaks" for one in self.analyses.values())
        if finds_peaks and self.detector.double_pixels == "keep" and not self.corrections.flat:
            self._assembly_warnings.append(
                "double pixels get twice the signal, so `peaks` may take them for spots; "
                "set detector.double_pixels to mask or split"
            )
        shapes = {one.frame_shape(ASSEMBLED_CHANNEL) for one in self.analyses.values()}
        ports, frame_shapes = ports or files.ports, set(filter(None, shapes))
        found = likely_assembly(self.detector, ports, files.shapes, frame_shapes)
        if ports and not found and (known := files.shapes | frame_shapes):
            listed = " and ".join(f"{rows} x {columns}" for rows, columns in sorted(known))
            self._assembly_warnings.append(
                f"the files are {listed}, which {len(ports)} ports of a JUNGFRAU or an EIGER do not form "
                "under `detector`; unless the detector is another, its frames will be dropped"
            )
        return found

    def _common_shape(self, channel: str) -> Shape | None:
        where = f"channel {channel}: " if channel else ""
        try:
            shape = self.calibration(channel, self.likely_assembly).shape
            # A geometry may allow binned frames, so the other files have the first say.
            analyses = sorted(
                self.analyses_for(channel).items(), key=lambda one: bool(one[1]._geometry(channel))
            )
            for name, analysis in analyses:
                if shape := shape or analysis.frame_shape(channel):
                    _check_frames(name, analysis, channel, shape)
        except UserError as error:
            raise ConfigError(where + str(error).replace("the frames are", "the other files are")) from error
        return shape

    def _hash_of(self, config: BaseConfig, names: list[str], scan: Scan | None) -> str:
        analyses = {name: config.analyses[name].model_dump() for name in names}
        referenced = [file for name in names for file in self.analyses[name]._referenced_files()]
        sources: list[Any] = [stream.fields for stream in self.streams.values()]
        sources += [self.detector.model_dump(exclude={"wait"})] if self.detector else []
        sources += [scan.model_dump()] if scan else []
        return self._hash([self.corrections.model_dump(), analyses, self.frame_fields, referenced, *sources])

    def _hash(self, settings: list[Any]) -> str:
        """Files count by their content, so that a copy of the configuration elsewhere has the same hashes."""
        text = json.dumps(
            settings,
            default=lambda value: self._file_digest(value) if isinstance(value, Path) else str(value),
        )
        return hashlib.sha256(text.encode()).hexdigest()[:12]
