"""A dark run as a picture, with a row for each port."""

import io
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

from ingestd.pedestal.darks import Darks
from ingestd.pedestal.review import PortReview, Review

_COLUMNS = 6
_PANEL_INCHES = (3.3, 2.0)
_TITLE_INCHES = 0.5
_SHOWN_COLUMNS = 256
_LEAST_LEVEL_RANGE_ADU = 10


def draw(review: Review) -> bytes:
    """A PNG file's content."""
    rows = len(review.ports)
    height = rows * _PANEL_INCHES[1] + _TITLE_INCHES
    figure = Figure((_COLUMNS * _PANEL_INCHES[0], height))
    figure.suptitle(review.verdict, color="black" if review.is_usable else "red", y=1 - 0.1 / height)
    # Fixed margins, because a layout engine takes seconds for a large detector.
    margins = {"left": 0.03, "right": 0.99, "top": 1 - 0.7 / height, "bottom": 0.3 / height}
    grid = figure.subplots(
        rows, _COLUMNS, squeeze=False, gridspec_kw=margins | {"wspace": 0.25, "hspace": 0.45}
    )
    for panels, port in zip(grid, review.ports, strict=True):
        _draw_port(list(panels), port)
    content = io.BytesIO()
    figure.savefig(content, format="png", dpi=100)
    return content.getvalue()


def _draw_port(panels: list[Axes], port: PortReview) -> None:
    darks, maps, findings = port
    for panel in panels[:-1]:
        panel.set(xticks=[], yticks=[])
    panels[0].set_ylabel(
        f"Port {darks.name}", color="red" if any(one.is_fatal for one in findings) else "black"
    )
    if maps is None:
        panels[-1].set(xticks=[], yticks=[])
        for panel in panels:
            _say_missing(panel, "no frames")
        return
    for panel, stage, pedestal in zip(panels[:3], maps.stages, maps.pedestals, strict=False):
        if darks.frames_in(stage):
            _show(panel, pedestal, f"{stage.name} pedestal, ADU ({darks.frames_in(stage)} frames)")
        else:
            _say_missing(panel, f"no {stage.name} frames")
    if darks.frames_in(maps.stages[0]):
        _show(panels[3], maps.noise[0], f"{maps.stages[0].name} noise, ADU")
    else:
        _say_missing(panels[3], f"no {maps.stages[0].name} frames")
    # A block is marked if any of its pixels is bad, or single ones would vanish at this size.
    panels[4].imshow(_blocks(maps.mask != 0, np.maximum), cmap="Reds", vmin=0, vmax=1.3, aspect="auto")
    panels[4].set_title(f"{np.count_nonzero(maps.mask)} bad pixels", fontsize="medium")
    _plot_levels(panels[5], darks)


def _say_missing(panel: Axes, text: str) -> None:
    panel.text(0.5, 0.5, text, color="red", ha="center", va="center", transform=panel.transAxes)


def _blocks(image: NDArray[Any], combine: np.ufunc) -> NDArray[Any]:
    step = -(-image.shape[1] // _SHOWN_COLUMNS)
    for axis in (0, 1):
        image = combine.reduceat(image, np.arange(0, image.shape[axis], step), axis)
    return image


def _show(panel: Axes, image: NDArray[np.float64], title: str) -> None:
    means = _blocks(image, np.add) / _blocks(np.ones_like(image), np.add)
    low, high = np.percentile(means, [0.5, 99.5])
    shown = panel.imshow(means, vmin=low, vmax=high, aspect="auto")
    panel.figure.colorbar(shown, ax=panel, pad=0.02).ax.tick_params(labelsize="small")
    panel.set_title(title, fontsize="medium")


def _plot_levels(panel: Axes, darks: Darks) -> None:
    for stage, history in sorted(darks.histories.items()):
        panel.plot(history.levels_adu, color=f"C{stage.value}", label=stage.name, linewidth=1)
    low, high = panel.get_ylim()
    panel.set_ylim(min(low, -_LEAST_LEVEL_RANGE_ADU), max(high, _LEAST_LEVEL_RANGE_ADU))
    panel.set_title("Mean level by frame, ADU", fontsize="medium")
    panel.tick_params(labelsize="small")
    panel.legend(fontsize="small", ncols=4, loc="lower center", frameon=False)
