"""Columns of position, intensity and error."""

from pathlib import Path

from ingestd.files.export.axis import Axis
from ingestd.files.export.destination import Written, check_free, new_file
from ingestd.files.export.points import Points
from ingestd.files.export.saved import Saved
from ingestd.util.version import installed_version

# Nine digits give a float32 back exactly.
_ROW = "%.9e %.8e %.8e\n"


def write_text(curves: Saved, axis: Axis, path: Path) -> Written:
    """Each frame's curve gets a file with its number added to the name."""
    points = Points(curves, axis)
    # All names are checked first, so that a refusal leaves no mixture of two exports.
    for block in curves.blocks():
        for frame in block.frames or ():
            check_free(_numbered(path, frame))
    # Rietveld programs do not agree on a mark for comments, so an .xye file has none.
    heading = _heading(curves, axis) if path.suffix.lower() != ".xye" else None
    names: list[Path] = []
    for number, table in points:
        own = path if number is None else _numbered(path, number)
        text = _ROW * len(table) % tuple(table.ravel().tolist())
        if heading:
            which = f"average of {curves.header('averaged')} frames" if number is None else f"frame {number}"
            text = f"# curve: {which}\n{heading}{text}"
        with new_file(own) as hidden:
            hidden.write_text(text, "ascii", "backslashreplace")
        names[1:] = [own]
    return Written(f"{' to '.join(map(str, names))}: {points.description}", points.warnings)


def _numbered(path: Path, frame: int) -> Path:
    return path.with_stem(f"{path.stem}_{frame:06}")


def _heading(curves: Saved, axis: Axis) -> str:
    settings, wavelength = curves.settings, axis.wavelength_angstrom
    background = settings.get("background")
    facts = {
        "source": curves.origin,
        "written by": f"ingestd {installed_version()}",
        "sample": curves.series.sample,
        "wavelength": wavelength and f"{wavelength:.7g} angstrom",
        "divided by": " * ".join(settings.get("normalize") or ()),
        "multiplied by": settings.get("scale") != 1 and settings.get("scale"),
        "subtracted": background and f"{background['scale']} * {background['file']}",
    }
    lines = [f"{name}: {value}" for name, value in facts.items() if value]
    lines += [f"warning: {warning}" for warning in curves.warnings]
    lines.append(f"columns: {axis.label}, intensity, standard error")
    return "".join(f"# {' '.join(line.split())}\n" for line in lines)
