"""Pictures of a benchmark's results: `python -m benchmarks.charts RESULTS.json FOLDER`."""

import json
import statistics
import sys
from pathlib import Path

from matplotlib.figure import Figure

OURS, OTHERS = "#0b6e99", "#d9822b"
_PROGRAMS = [
    ("ingestd", "ingestd", OURS),
    ("best script", "pyzmq + silx + pyFAI on the GPU", OTHERS),
    ("plain script", "pyzmq + bitshuffle + pyFAI", OTHERS),
    ("libertem-dectris", "libertem-dectris + pyFAI", OTHERS),
]
_RATE_ROWS = [
    *(("peers", f"4: {label}", f"{text}, 4 connections", colour) for label, text, colour in _PROGRAMS),
    *(("peers", f"1: {label}", f"{text}, 1 connection", colour) for label, text, colour in _PROGRAMS),
    *(("cpu-azimuthal", *program) for program in _PROGRAMS),
]


def _axes(height, title, subtitle):
    figure = Figure(figsize=(9, height), dpi=110, layout="constrained")
    axes = figure.subplots()
    figure.suptitle(title, x=0.01, ha="left", fontweight="bold")
    figure.supxlabel(subtitle, x=0.01, ha="left", fontsize=9, color="0.35")
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(left=False)
    axes.invert_yaxis()
    return figure, axes


def _rates(report, path):
    found = [
        (report["cases"].get(case, {}).get(label), text, colour) for case, label, text, colour in _RATE_ROWS
    ]
    rows = [
        ([run["frames_per_s"] for run in runs], text, colour)
        for runs, text, colour in found
        if isinstance(runs, list)
    ]
    if not rows:
        return
    subtitle = f"{report['device']}, {report['host']}, loopback TCP. Median and range of the runs."
    figure, axes = _axes(1.4 + 0.34 * len(rows), "4M frames from the socket to I(q)", subtitle)
    for row, (rates, _, colour) in enumerate(rows):
        middle = statistics.median(rates)
        axes.barh(
            row, middle, color=colour, xerr=[[middle - min(rates)], [max(rates) - middle]], ecolor="0.25"
        )
        axes.annotate(f"{middle:,.0f}", (max(rates), row), (5, 0), textcoords="offset points", va="center")
    axes.set_yticks(range(len(rows)), [text for _, text, _ in rows])
    axes.set_xlabel("frames/s")
    axes.margins(x=0.1)
    figure.savefig(path)


def _timeline(report, path):
    if not (timeline := report["cases"].get("overlap", {}).get("timeline")):
        return
    subtitle = (
        f"OpenCL event times on {report['device']}: "
        f"numbered batches of {timeline['batch']} 4M frames, coloured by buffer set."
    )
    figure, axes = _axes(2.8, "Upload, compute and download overlap", subtitle)
    for row, spans in enumerate(timeline["spans_ms"].values()):
        for batch, (start, end) in enumerate(spans):
            axes.barh(row, end - start, 0.6, start, color=(OURS, OTHERS)[batch % 2], edgecolor="white")
            if row < 2:
                axes.text((start + end) / 2, row, batch + 1, ha="center", va="center", color="white")
            else:
                axes.annotate(batch + 1, (end, row), (3, 0), textcoords="offset points", va="center")
    axes.set_yticks(range(3), list(timeline["spans_ms"]))
    axes.set_xlabel("ms")
    figure.savefig(path)


def draw(report, folder):
    _rates(report, folder / "rates.png")
    _timeline(report, folder / "timeline.png")


if __name__ == "__main__":
    draw(json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2]))
