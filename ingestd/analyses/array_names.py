"""The names of the arrays in each analysis's results, known from its settings alone."""

from typing import Any

_ALWAYS = {
    "stats": ("sum", "max", "valid", "saturated"),
    "image": ("image",),
    "azimuthal": ("intensity", "sigma", "radial"),
    "peaks": ("count", "found", "hit", "overflow", "row", "column", "intensity", "snr"),
    "regions": ("sum",),
    "dpc": ("sum", "center_of_mass", "field"),
}


def result_array_names(settings: Any) -> set[str]:
    """Without `frame`, `time` and the frame fields. Empty for a plug-in, whose arrays only its code knows.

    Summaries hold no frame fields, so their arrays are left out.
    """
    names = set(_ALWAYS.get(settings.type, ()))
    if settings.type == "azimuthal" and settings.sectors:
        names.add("azimuth")
    elif settings.type == "regions" and settings.center_of_mass:
        names.add("center_of_mass")
    elif settings.type == "kernel":
        names.update(settings.outputs)
    return names
