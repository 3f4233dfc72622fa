"""`ingestd export`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from ingestd.errors import UserError

_TEXT_SUFFIXES = (".xye", ".dat")
_IMAGE_SUFFIXES = (".edf", ".tif", ".tiff")


class NexusFormat(StrEnum):
    NXAZINT = "nxazint"
    NXCANSAS = "nxcansas"


def export(
    file: Annotated[Path, typer.Argument(help="A series' results, as a .nxs file.")],
    out: Annotated[
        Path, typer.Argument(help="The new file: .xye or .dat for I(q), .edf or .tif for the mean image.")
    ],
    format: Annotated[
        NexusFormat | None, typer.Option(case_sensitive=False, help="Write I(q) as this kind of HDF5 file.")
    ] = None,
    frames: Annotated[
        bool, typer.Option("--frames", help="Each frame's curve, not the average. Text gets a file each.")
    ] = False,
    analysis: Annotated[str | None, typer.Option(help="Its name, where several would do.")] = None,
    channel: Annotated[str | None, typer.Option(help="Its name, where there are several.")] = None,
    part: Annotated[
        int | None, typer.Option(min=0, help="From 0, where the settings changed within the series.")
    ] = None,
    unit: Annotated[
        str | None,
        typer.Option(help="q_nm^-1, q_A^-1, 2th_deg or 2th_rad. Left out: 2th_deg for .xye, else as saved."),
    ] = None,
    wavelength: Annotated[
        float | None, typer.Option(help="In angstroms, for a file that does not have it.")
    ] = None,
) -> None:
    """Write a saved series' I(q) or mean image in a format that other programs read.

    If one of the names is taken, no file is written. The series' warnings and losses are printed, and the
    exit status is still 0.
    """
    from ingestd.cli.progress import say
    from ingestd.files.export.axis import radial_axis
    from ingestd.files.export.image import write_image
    from ingestd.files.export.nxazint import write_nxazint
    from ingestd.files.export.nxcansas import Q_UNITS, write_nxcansas
    from ingestd.files.export.saved import Choice, open_series
    from ingestd.files.export.text import write_text
    from ingestd.util.logs import printable

    def warn(sentences: list[str]) -> None:
        for sentence in sentences:
            say(f"warning: {printable(sentence)}")

    suffix, choice = out.suffix.lower(), Choice(analysis, channel, part)
    _check_format(out, format)
    if suffix in _IMAGE_SUFFIXES and (frames or unit or wavelength is not None):
        raise UserError(f"{suffix} is for the mean image: leave out --frames, --unit and --wavelength")
    with open_series(file) as series:
        # These come first, since they may explain why there is nothing to export.
        warn(series.warnings)
        if suffix in _IMAGE_SUFFIXES:
            saved = series.mean_image(choice)
            written = write_image(saved, out)
        else:
            saved = series.curves(choice, per_frame=frames)
            usual = "2th_deg" if suffix == ".xye" else saved.unit
            if format is NexusFormat.NXCANSAS and usual not in Q_UNITS:
                usual = "q_A^-1"
            writers = {
                None: write_text,
                NexusFormat.NXAZINT: write_nxazint,
                NexusFormat.NXCANSAS: write_nxcansas,
            }
            written = writers[format](saved, radial_axis(saved, unit or usual, wavelength), out)
        warn(saved.own_warnings + written.warnings)
    say(f"Wrote {written.what}")


def _check_format(out: Path, format: NexusFormat | None) -> None:
    is_told_by_suffix = out.suffix.lower() in _TEXT_SUFFIXES + _IMAGE_SUFFIXES
    if format and (is_told_by_suffix or not out.name):
        raise UserError(f"--format {format} writes an HDF5 file: give it a name that ends in .h5, not {out}")
    if not (format or is_told_by_suffix):
        raise UserError(
            f"cannot tell the format of {out}: end its name in .xye, .dat, .edf or .tif, "
            "or add --format nxazint or --format nxcansas"
        )
