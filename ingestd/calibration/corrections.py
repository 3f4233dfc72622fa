"""One channel's calibration files. The kernels' side is pixel.cl."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ingestd.calibration import jungfrau
from ingestd.calibration.images import read_image, read_mask
from ingestd.config.corrections import Corrections, Jungfrau
from ingestd.config.fields import file_for, for_channel
from ingestd.errors import ConfigError, UserError

Shape = tuple[int, int]


def check_shape(what: str, shape: tuple[int, ...], frame_shape: Shape) -> None:
    """Raises UserError, with both shapes, unless they agree."""
    if tuple(shape) != frame_shape:
        hint = "; it is transposed" if tuple(shape) == frame_shape[::-1] else ""
        raise UserError(
            f"{what} is {shape[0]} x {shape[1]} but the frames are {frame_shape[0]} x {frame_shape[1]} "
            f"(rows x columns){hint}"
        )


@dataclass(eq=False)
class Calibration:
    """The contents of one channel's calibration files."""

    mask: NDArray[np.bool_] | None = None
    """The mask file alone."""
    masked: NDArray[np.bool_] | None = None
    """All masked pixels: `mask`, those with an unusable dark or flat, and a pedestal file's own mask."""
    dark: NDArray[np.float32] | None = None
    flat: NDArray[np.float32] | None = None
    pedestal: NDArray[np.float32] | None = None
    gain: NDArray[np.float32] | None = None
    high_gain: bool = False
    unit: str = "counts"
    shapes: dict[str, Shape] = field(default_factory=dict)
    """Each file's shape, keyed by the words that name the file in an error message."""
    shares: NDArray[np.uint8] | None = None
    """Among how many places each pixel is divided, where double pixels are split."""
    warnings: list[str] = field(default_factory=list)
    """For each series that it is applied to."""

    @property
    def shape(self) -> Shape | None:
        return next(iter(self.shapes.values()), None)

    def maps(self) -> NDArray[np.float32] | None:
        """The dark, flat, pedestals and gains that are present, joined in the order of pixel.cl."""
        present = [
            array.ravel() for array in (self.dark, self.flat, self.pedestal, self.gain) if array is not None
        ]
        return np.concatenate(present) if present else None

    def suits(self, high_gain: bool | None) -> bool:
        """Whether it is for the mode that the frames' headers give, if they give one."""
        return self.gain is None or high_gain in (None, self.high_gain)

    def check_frames(self, shape: Shape, dtype: np.dtype[Any], high_gain: bool | None = None) -> None:
        for what, file_shape in self.shapes.items():
            check_shape(what, file_shape, shape)
        if self.gain is not None and dtype != np.uint16:
            raise UserError(f"corrections.jungfrau needs raw uint16 frames, and these are {dtype.name}")
        if not self.suits(high_gain):
            raise UserError(
                f"their headers say that the JUNGFRAU is {'' if high_gain else 'not '}in high gain; set "
                f"corrections.jungfrau.high_gain to {str(high_gain).lower()}, with pedestals of that mode"
            )

    def _note_shape(self, what: str, shape: tuple[int, ...]) -> None:
        rows, columns = shape[-2:]
        for other, other_shape in self.shapes.items():
            if other_shape != (rows, columns):
                hint = "; one is transposed" if other_shape == (columns, rows) else ""
                raise ConfigError(
                    f"{what} is {rows} x {columns} but {other} is {other_shape[0]} x {other_shape[1]}{hint}"
                )
        self.shapes[what] = (rows, columns)

    def _read(
        self, key: str, path: Path | None, read: Callable[[Path], NDArray[Any]] = read_image
    ) -> NDArray[Any] | None:
        if path is None:
            return None
        image = read(path)
        self._note_shape(f"corrections.{key} ({path})", image.shape)
        return image

    def exclude(self, bad: NDArray[np.bool_]) -> None:
        self.masked = bad if self.masked is None else self.masked | bad

    def set_images(
        self, mask: NDArray[np.bool_] | None, dark: NDArray[Any] | None, flat: NDArray[Any] | None
    ) -> None:
        if mask is not None:
            self.mask = mask
            self.exclude(mask)
        with np.errstate(over="ignore"):
            if dark is not None:
                self.dark = dark.astype(np.float32)
                self.exclude(~np.isfinite(self.dark))
            if flat is not None:
                self.flat = flat.astype(np.float32)
                self.exclude(~(np.isfinite(self.flat) & (self.flat > 0)))

    def set_conversion(
        self,
        settings: Jungfrau,
        pedestal: NDArray[np.float32],
        gains: NDArray[np.float32],
        bad: NDArray[np.bool_] | None,
    ) -> None:
        self.pedestal = pedestal
        self.gain = (gains.astype(np.float64) * (settings.photon_energy or 1.0)).astype(np.float32)
        self.high_gain = settings.high_gain
        self.unit = "photons" if settings.photon_energy else "keV"
        if bad is not None:
            self.exclude(bad)


def load_calibration(settings: Corrections, channel: str) -> Calibration:
    calibration = Calibration()
    calibration.set_images(
        calibration._read("mask", file_for(settings.mask, channel), read_mask),
        calibration._read("dark", file_for(settings.dark, channel)),
        calibration._read("flat", file_for(settings.flat, channel)),
    )
    if (conversion := settings.jungfrau) is not None:
        pedestal: Any = for_channel(conversion.pedestal, channel)
        gain: Any = for_channel(conversion.gain, channel)
        if pedestal is None or gain is None:
            raise ConfigError(
                f"corrections.jungfrau has no {'gain' if pedestal else 'pedestal'} for this channel"
            )
        pedestal = jungfrau.select_port(pedestal, channel, conversion.high_gain)
        planes = jungfrau.read_pedestal(pedestal, conversion.high_gain)
        calibration._note_shape("corrections.jungfrau.pedestal", planes.shape)
        gains = jungfrau.read_gain(gain, planes.shape, conversion.high_gain)
        if (bad := jungfrau.read_pixel_mask(pedestal)) is not None:
            calibration._note_shape("the pixel mask in corrections.jungfrau.pedestal", bad.shape)
        calibration.set_conversion(conversion, planes, gains, bad)
    return calibration
