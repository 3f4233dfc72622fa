"""Fields of stored frames, whose values the caller of `ingestd.process` gives."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ingestd.config.load import SettingsByType
from ingestd.config.names import check_field_name
from ingestd.config.schema import BaseConfig
from ingestd.errors import UserError
from ingestd.pipeline.processing_config import ProcessingConfig
from ingestd.series.series import Series


class ConfigWithFields(ProcessingConfig):
    """The given fields take the place of those of `input` with the same names. Raises UserError."""

    def __init__(
        self, config: BaseConfig, fields: Mapping[str, ArrayLike], settings_by_type: SettingsByType
    ) -> None:
        self.values = {name: _numbers(name, values) for name, values in fields.items()}
        if len(lengths := {len(values) for values in self.values.values()}) > 1:
            raise UserError(
                f"fields: each needs a value for each frame, but they have {sorted(lengths)} values"
            )
        self._is_numbered = "frame" in self.values
        frames = self.values.pop("frame", np.arange(lengths.pop(), dtype=float))
        self._frames, self._rows = np.unique(frames, return_index=True)
        if len(self._frames) < len(frames):
            raise UserError("fields: `frame` has a number twice; give each frame's values once")
        for name in self.values:
            try:
                check_field_name(name)
            except (ValueError, TypeError) as error:
                raise UserError(f"fields: {name!r}: {error}") from None
            if any(name in settings_by_type.reserved_names(one) for one in config.analyses.values()):
                raise UserError(f"fields: an analysis has an array {name!r} too; choose another name")
        if given := config.input:
            others = {name: path for name, path in given.frame_fields.items() if name not in self.values}
            streams = {
                key: stream.model_copy(update={"fields": left})
                for key, stream in given.streams.items()
                if (left := [name for name in stream.fields if name not in self.values])
            }
            given = given.model_copy(update={"frame_fields": others, "streams": streams})
        super().__init__(config.model_copy(update={"input": given}), is_live=False)

    def check_count(self, frame_count: int | None) -> None:
        if not self._is_numbered and frame_count is None:
            raise UserError(
                "fields: the file has only some frames of its series; add `frame` with their numbers"
            )
        if not self._is_numbered and len(self._frames) != frame_count:
            raise UserError(
                f"fields: there are {len(self._frames)} values for {frame_count} frames; give one for each, "
                "or add `frame` with their numbers"
            )

    def look_up(self, series: Series, frames: NDArray[np.int64]) -> dict[str, NDArray[np.float64]]:
        places = self._frames.searchsorted(frames).clip(max=len(self._frames) - 1)
        if not (is_given := self._frames[places] == frames).all():
            series.warn(
                "fields", "`fields` has no values for some frames, so they have NaN. Check its `frame`."
            )
        rows = self._rows[places]
        return {name: np.where(is_given, values[rows], np.nan) for name, values in self.values.items()}


def _numbers(name: str, given: ArrayLike) -> NDArray[np.float64]:
    try:
        values = np.asarray(given, np.float64)
    except (TypeError, ValueError):
        values = np.empty(0)
    if values.ndim != 1 or not len(values):
        raise UserError(f"fields: {name!r} must be a list or array with a number for each frame")
    return values
