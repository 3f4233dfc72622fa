"""Scan maps as they fill, read from the summary that gathers them."""

import numpy as np

from ingestd.analyses.base import Summary
from ingestd.analyses.scan_maps import ScanMaps
from ingestd.service.dashboard.buffer import Sample
from ingestd.service.dashboard.panel import Panel

MAX_SIDE = 256
MAX_MAPS = 12


def maps_panel(name: str, sample: Sample, gathered: Summary) -> Panel:
    """The engine may be adding to the maps, so the newest positions can be wrong until the next refresh."""
    assert isinstance(gathered, ScanMaps)
    scan, regions = gathered.scan, list(sample.settings["analyses"][name]["regions"])
    step = -(-max(scan) // MAX_SIDE)
    measured = gathered.measured.reshape(scan)[::step, ::step].copy()
    sums, *centers = (
        one.values.reshape(*scan, *one.values.shape[1:])[::step, ::step] for one in gathered.maps
    )
    maps = [(region, sample.unit, sums[:, :, index]) for index, region in enumerate(regions[:MAX_MAPS])]
    maps += [
        (f"{region} CoM {axis}", "pixels", center[:, :, index, along])
        for center in centers
        for index, region in enumerate(regions[:MAX_MAPS])
        for along, axis in enumerate("yx")
    ]
    del maps[MAX_MAPS:]
    header = {
        "scan": scan,
        "step": step,
        "measured": float(measured.mean()),
        "maps": [{"label": label, "unit": unit} for label, unit, _ in maps],
    }
    images = np.where(measured, np.stack([values for _, _, values in maps]), np.nan)
    return Panel("maps", name, sample, header, {"images": images})
