"""Gathers what a master file says of a series, from its start message, its preparation and the settings."""

import contextlib
from datetime import datetime
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ingestd.calibration.corrections import Calibration
from ingestd.config.files import Files, flag_of
from ingestd.errors import UserError
from ingestd.files.keeping.stored_form import stored_source
from ingestd.files.nxmx.experiment import describe_experiment
from ingestd.files.nxmx.master import Heading
from ingestd.formats.events import PACKED_BITS, FormatError
from ingestd.formats.host_decode import decode_chunk
from ingestd.pipeline.outcomes import Source
from ingestd.pipeline.reports import StartReport

_USERS_MASK_BIT = 1 << 8


def sample_of(start: StartReport, settings: Files) -> str:
    return (start.preparation and start.preparation.sample) or settings.sample


def peaks_analysis(start: StartReport, channel: str) -> str | None:
    """The one whose peaks go into the master: that of the flag, or else the first."""
    analyses = start.config.analyses_for(channel)
    names = [name for name, analysis in analyses.items() if analysis.settings.type == "peaks"]
    flag = flag_of(start.frames)
    return flag[0] if flag and flag[0] in names else next(iter(names), None)


def heading_for(start: StartReport, source: Source, opened_at: datetime, settings: Files) -> Heading:
    series, config, preparation, channel = start.series, start.config, start.preparation, source.channel
    # The names in other senders' metadata have no agreed units.
    has_known_names = series.key.family.follows_dectris or not config.is_live
    metadata = series.metadata if has_known_names else preparation.metadata if preparation else {}
    poni = next(iter(config.geometries(channel)), None)
    calibration = Calibration()
    with contextlib.suppress(UserError):  # such frames are dropped from analysis, and still kept
        calibration = config.calibration(channel, series.assembly)
    scan = series.prepared_scan or config.scan
    facts = {
        "series": series.key.number,
        "series_uid": series.uid,
        "channel": channel,
        "selection": start.frames,
        "scan_shape": np.array(scan.shape) if scan else None,
        "assembly": series.assembly and series.assembly.to_json(),
    }
    experiment = describe_experiment(metadata, channel, poni, settings)
    if source == stored_source(source, settings) and settings.pixels == "photons":
        facts["pixels"] = "photons"
        limits = np.iinfo(source.dtype_name)
        experiment.detector.update(
            saturation_value=(limits.max - 1, None), underload_value=(limits.min // 2, None)
        )
    elif (
        series.key.family.name == "sls"
        and (bits := series.metadata.get("bitmode", 0)) in PACKED_BITS.values()
    ):
        # They are stored in a wider type, in which their highest value would pass for a count.
        experiment.detector.update(saturation_value=(2**bits - 2, None))
    return Heading(
        source.shape,
        np.dtype(source.dtype_name),
        experiment,
        sample_of(start, settings),
        _mask(start, source, calibration),
        _flat(start, source, calibration),
        opened_at,
        series.expected,
        facts,
        series.metadata,
        peaks_analysis(start, channel) is not None,
        scan,
    )


def _mask(start: StartReport, source: Source, calibration: Calibration) -> NDArray[np.uint32] | None:
    mask, message = None, start.series.start
    if message and (bits := message.mask_for(source.channel)):
        mask = _table(start, "pixel_mask", source)
        if mask is None and bits.shape == source.shape:
            mask = bits.unpack().reshape(source.shape)
    if (users := calibration.masked) is not None and users.shape == source.shape:
        mask = users * np.uint32(_USERS_MASK_BIT) | (0 if mask is None else mask.astype(np.uint32))
    return None if mask is None else mask.astype(np.uint32, copy=False)


def _flat(start: StartReport, source: Source, calibration: Calibration) -> NDArray[Any] | None:
    if (flat := _table(start, "flatfield", source)) is not None:
        return flat
    if calibration.flat is None or calibration.flat.shape != source.shape:
        return None
    # pyFAI divides by its flat field, and DECTRIS multiplies.
    with np.errstate(over="ignore"):
        factors = np.divide(
            1, calibration.flat, out=np.zeros_like(calibration.flat), where=calibration.flat > 0
        )
    return np.asarray(factors)


def _table(start: StartReport, name: str, source: Source) -> NDArray[Any] | None:
    by_channel, message = start.tables.get(name, {}), start.series.start
    is_renamed = message and len(message.channels) == len(by_channel) == 1
    table = next(iter(by_channel.values())) if is_renamed else by_channel.get(source.channel)
    with contextlib.suppress(FormatError):
        if table and table.layout.shape == source.shape:
            return decode_chunk(memoryview(table.payload), table.layout)
    return None
