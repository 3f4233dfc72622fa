"""The calibration of an assembled detector, from files of the assembled shape or files by port."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ingestd.calibration import jungfrau
from ingestd.calibration.assembly import Assembly
from ingestd.calibration.corrections import Calibration, Shape
from ingestd.calibration.images import read_image, read_mask
from ingestd.config.corrections import Corrections
from ingestd.errors import UserError

ASSEMBLED_CHANNEL = "0"

_Images = NDArray[Any] | dict[str, NDArray[Any]]
# What stands in for a file that a port lacks.
_BLANKS = {"mask": False, "dark": 0, "flat": 1, "jungfrau.pedestal": np.nan, "jungfrau.gain": np.nan}
_BAD_PIXELS = "the pixel mask in jungfrau.pedestal"


class AssembledFiles:
    """It reads the files at once. Where their pixels belong is known only when frames come."""

    def __init__(self, settings: Corrections) -> None:
        self._conversion = conversion = settings.jungfrau
        given: dict[str, tuple[Any, Callable[[Any], NDArray[Any] | None]]] = {
            "mask": (settings.mask, read_mask),
            "dark": (settings.dark, read_image),
            "flat": (settings.flat, read_image),
        }
        if conversion:
            pedestal, high_gain = conversion.pedestal, conversion.high_gain
            sources: dict[str, Any] = pedestal if isinstance(pedestal, dict) else {}
            sources = sources or dict.fromkeys(jungfrau.ports_in(pedestal) or [ASSEMBLED_CHANNEL], pedestal)
            sources = {port: jungfrau.select_port(one, port, high_gain) for port, one in sources.items()}
            given |= {
                "jungfrau.pedestal": (sources, partial(jungfrau.read_pedestal, high_gain=high_gain)),
                "jungfrau.gain": (
                    conversion.gain,
                    partial(jungfrau.read_gain, shape=None, high_gain=high_gain),
                ),
                _BAD_PIXELS: (sources, jungfrau.read_pixel_mask),
            }
        read = {key: _read(*entry) for key, entry in given.items()}
        self._images = {key: images for key, images in read.items() if images is not None}

    @property
    def ports(self) -> list[str]:
        """Those that have files of their own."""
        return sorted({port for one in self._images.values() if isinstance(one, dict) for port in one})

    @property
    def shapes(self) -> set[Shape]:
        """Each is that of a port, or of the assembled frame."""
        groups = (one.values() if isinstance(one, dict) else [one] for one in self._images.values())
        return {image.shape[-2:] for group in groups for image in group} - {(1, 1)}

    def calibration(self, assembly: Assembly) -> Calibration:
        """Raises UserError if a file has neither the ports' shape nor the assembled one."""
        calibration = Calibration(shapes={"the assembled detector": assembly.shape}, shares=assembly.shares)
        images = {key: self._placed(key, assembly, calibration.warnings) for key in self._images}
        calibration.exclude(assembly.masked)
        calibration.set_images(images.get("mask"), images.get("dark"), images.get("flat"))
        if assembly.shares is not None and _corrects_sizes(calibration, assembly.shares):
            calibration.warnings.append(
                "corrections.flat is about twice as high in the double pixels, which double_pixels: split "
                "has already divided, so they come out too dark. Set it to keep, or halve the flat there."
            )
        if self._conversion:
            pedestal, gain = images["jungfrau.pedestal"], images["jungfrau.gain"]
            calibration.set_conversion(self._conversion, pedestal, gain, images.get(_BAD_PIXELS))
            calibration.exclude(np.isnan(pedestal[0] + gain[0]))
        return calibration

    def _placed(self, key: str, assembly: Assembly, warnings: list[str]) -> NDArray[Any]:
        images, blank = self._images[key], _BLANKS.get(key, False)
        if isinstance(images, dict):
            lacking = [port.name for port in assembly.ports if port.name not in images]
            if lacking and key in _BLANKS:
                effect = (
                    "whose pixels are therefore invalid" if blank is np.nan else "and is not applied there"
                )
                warnings.append(
                    f"corrections.{key} has no file for port {', '.join(lacking)}, {effect}. Add one."
                )
            own = {port: _for_port(key, image, assembly) for port, image in images.items()}
            filled = np.full(next(iter(own.values())).shape, blank, bool if blank is False else np.float32)
            ports = np.stack([own.get(port.name, filled) for port in assembly.ports], axis=-3)
        elif images.shape[-2:] != assembly.shape:
            if key == "jungfrau.pedestal" and len(assembly.ports) > 1:
                warnings.append(
                    f"corrections.{key} has one port's pedestals, and all ports get them. "
                    "Take darks of the whole detector with `ingestd pedestal`."
                )
            ports = np.stack([_for_port(key, images, assembly)] * len(assembly.ports), axis=-3)
        elif key.startswith("jungfrau."):
            # A file need not have values in the places between the chips.
            ports = assembly.take_apart(images)
        else:
            return images
        placed, shares = assembly.place(ports, blank), assembly.shares
        if shares is not None and key == "dark":
            return np.asarray(placed / shares)
        return placed * shares if shares is not None and key == "jungfrau.gain" else placed


def _corrects_sizes(calibration: Calibration, shares: NDArray[np.uint8]) -> bool:
    """Whether the flat field has the size of the double pixels in it, as a flat exposure does."""
    if calibration.flat is None or calibration.masked is None:
        return False
    single, double = (calibration.flat[(shares == count) & ~calibration.masked] for count in (1, 2))
    return bool(single.size and double.size and np.median(double) > 1.5 * np.median(single))


def _read(setting: Any, read: Callable[[Any], NDArray[Any] | None]) -> _Images | None:
    setting = setting.get(ASSEMBLED_CHANNEL, setting) if isinstance(setting, dict) else setting
    if not isinstance(setting, dict):
        return None if setting is None else read(setting)
    return {port: image for port, source in setting.items() if (image := read(source)) is not None} or None


def _for_port(key: str, image: NDArray[Any], assembly: Assembly) -> NDArray[Any]:
    """Gains that were given as numbers have one row and column."""
    if (shape := image.shape[-2:]) not in (port_shape := assembly.module.port_shape, (1, 1)):
        raise UserError(
            "corrections.{} is {} x {}, but a port is {} x {} and the assembled frame {} x {}".format(
                key, *shape, *port_shape, *assembly.shape
            )
        )
    return np.broadcast_to(image, (*image.shape[:-2], *port_shape))
