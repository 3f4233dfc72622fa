"""The keys of the configuration's section `detector`."""

from typing import Annotated, Literal

from pydantic import Discriminator, Field, Tag, field_validator

from ingestd.config.fields import Count, Duration, Section, SettingError

MAX_PORTS = 256

Pixels = Annotated[Count, Field(le=65535)]


class Placement(Section):
    """Where one port's pixels lie in the assembled frame."""

    origin: tuple[Pixels, Pixels]
    """The first `[row, column]` that the port takes up after it is turned. Half a module takes up 257 rows,
    and an EIGER's port 515 columns.
    """
    rotate: Annotated[Count, Field(lt=360)] = 0
    """0, 90, 180 or 270 degrees, in the sense of NumPy's rot90."""

    @field_validator("rotate")
    @classmethod
    def _check_rotation(cls, degrees: int) -> int:
        if degrees % 90:
            raise ValueError("pixels are only moved, so it is 0, 90, 180 or 270")
        return degrees


Modules = Annotated[
    Annotated[Literal["auto"], Tag("<auto>")]
    | Annotated[list[Placement], Field(min_length=1, max_length=MAX_PORTS), Tag("<list>")],
    Discriminator(lambda value: "<list>" if isinstance(value, list | tuple) else "<auto>"),
]


class Detector(Section):
    """Joins the ports of a PSI detector into one frame."""

    modules: Modules
    """`auto`, which follows the headers, or a list with a place for each endpoint, or for each of
    slsFrameSynchronizer's `udpPorts`.
    """
    gaps: tuple[Pixels, Pixels] = (36, 8)
    """The rows and columns between modules, with `modules: auto`."""
    double_pixels: Literal["keep", "mask", "split"] = "keep"
    """What becomes of the large pixels on the inner edges of chips."""
    wait: Annotated[Duration, Field(gt=0)] = 0.5
    """How long a frame waits for a port before it is processed without it."""

    def check_input(self, format: str, port_count: int | None, *, in_cluster: bool) -> None:
        """Raises SettingError unless such an input can be assembled."""
        if in_cluster:
            raise SettingError(
                "a frame is assembled on one device, and a cluster deals the ports out among several; "
                "leave out cluster or detector",
                "detector",
            )
        if format not in ("auto", "sls"):
            raise SettingError(
                f"only the format sls has ports to assemble, and input.format is {format}", "detector"
            )
        if self.modules != "auto" and port_count not in (None, len(self.modules)):
            raise SettingError(
                f"has {len(self.modules)} entries for {port_count} endpoints; give one for each, in order",
                *("detector", "modules"),
            )
