"""The panels of summaries, growing or final: mean images, scan maps, average curves and g2."""

import itertools
import secrets
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ingestd.service.dashboard.buffer import Context, KeptSummary
from ingestd.service.dashboard.histories import curve_of
from ingestd.service.dashboard.images import Images, Stack
from ingestd.service.dashboard.panel import Panel

MAX_MAPS = 12
MAX_G2_REGIONS = 32

_Image = tuple[str, str | None, NDArray[Any]]
"""Its label, unit and values."""


def kinds_of(name: str, context: Context) -> list[str]:
    """The kinds of panel that an analysis's summary has."""
    settings = context.analyses[name]
    kinds = {"accumulate": ["mean"], "xpcs": ["g2"]}.get(settings["type"], [])
    kinds += ["average"] if settings["type"] == "azimuthal" and settings["average"] else []
    return kinds + (["maps"] if name in context.with_maps else [])


def summary_panel(kind: str, summary: KeptSummary, images: Images) -> tuple[Panel, tuple[str, Stack] | None]:
    """The panel, and the stack of any images that it names."""
    header: dict[str, Any] = {"frames": summary.frames, "is_final": summary.is_final}
    arrays: dict[str, NDArray[Any]] = {}
    own, offer = summary.arrays, None
    if not own:
        header["is_too_large"] = True
    elif kind == "average":
        more, arrays = curve_of(
            own["intensity"].values, own["intensity"].unit, own["radial"], own.get("azimuth")
        )
        header |= more
    elif kind == "g2":
        header |= _g2_header(summary)
        arrays = {name: own[name].values[:, :MAX_G2_REGIONS].T for name in ("g2", "sigma")}
    else:
        found = [("mean", own["mean"].unit, own["mean"].values)] if kind == "mean" else _maps(summary)
        shown = list(itertools.islice(found, MAX_MAPS))
        measured = own["measured"].values if kind == "maps" else None
        planes = [values for _, _, values in shown]
        stack = images.stack_of(planes, None if summary.carried else measured, summary.size_bytes)
        if summary.carried:
            measured = np.logical_or.reduce([~np.isnan(plane) for plane in planes])
        offer = secrets.token_hex(6), stack
        header |= {"stack": offer[0], "shape": stack.shape}
        header["images"] = [{"label": label, "unit": unit} for label, unit, _ in shown]
        if measured is not None:
            header["measured"] = float(np.count_nonzero(measured) / measured.size)
    return Panel(kind, summary.label.name, summary.context.series_number, summary.at, header, arrays), offer


def _g2_header(summary: KeptSummary) -> dict[str, Any]:
    own = summary.arrays
    radial = own.get("radial")
    return {
        "lags": own["lag"].values.tolist(),
        "labels": own["label"].values[:MAX_G2_REGIONS].tolist(),
        "radial": radial and radial.values[:MAX_G2_REGIONS].tolist(),
        "radial_unit": radial and radial.unit,
        "region_count": len(own["label"].values),
    }


def _maps(summary: KeptSummary) -> Iterator[_Image]:
    own, label = summary.arrays, summary.label
    if label.type_name == "dpc":
        yield "phase", own["phase"].unit, own["phase"].values
        for axis, name in enumerate("yx"):
            yield f"field {name}", own["field"].unit, own["field"].values[:, :, axis]
    elif label.type_name == "azimuthal":
        yield from ((name, own[name].unit, own[name].values) for name in label.header["maps"])
    else:
        regions, carried = list(enumerate(label.header["regions"])), summary.carried

        def map_of(name: str, region: int) -> NDArray[Any]:
            return carried.whole(own, name, region) if carried else np.asarray(own[name].values[region])

        yield from ((name, own["sum"].unit, map_of("sum", index)) for index, name in regions)
        if centers := own.get("center_of_mass"):
            for index, region in regions:
                values = map_of("center_of_mass", index)
                yield from (
                    (f"{region} CoM {name}", centers.unit, values[:, :, axis])
                    for axis, name in enumerate("yx")
                )
