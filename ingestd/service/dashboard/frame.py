"""The panel of the latest frame, with the peaks found in it and the outlines of the regions."""

from typing import Any

import numpy as np

from ingestd.analyses.preview import bin_size
from ingestd.service.dashboard.buffer import Picture
from ingestd.service.dashboard.panel import Panel

_MAX_REGIONS = 256


def frame_panel(picture: Picture) -> Panel:
    sample = picture.sample
    arrays = {"image": picture.image}
    peaks: list[dict[str, Any]] = []
    regions: list[dict[str, Any]] = []
    for name, (columns, own) in sample.results.items():
        settings = sample.settings["analyses"][name]
        if settings["type"] == "regions":
            regions += [
                {"name": key, "rect": region["rect"], "annulus": region["annulus"]}
                for key, region in settings["regions"].items()
                if region["rect"] or region["annulus"]
            ]
        elif settings["type"] == "peaks":
            values = {array.name: array.values for array in own}
            row = int(np.flatnonzero(columns[0].values == picture.frame)[-1])
            first = int(values["count"][:row].sum())
            listed = slice(first, first + int(values["count"][row]))
            arrays[f"peaks {name}"] = np.column_stack([values["row"][listed], values["column"][listed]])
            peaks.append({"name": name, "found": values["found"].item(row), "hit": values["hit"].item(row)})
    header = {
        "frame": str(picture.frame),
        "shape": sample.shape,
        "bin": bin_size(sample.shape),
        "unit": sample.unit,
        "peaks": peaks,
        "regions": regions[:_MAX_REGIONS],
    }
    return Panel("frame", "", sample, header, arrays)
