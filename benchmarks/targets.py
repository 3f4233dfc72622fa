"""The speeds that ingestd is meant to reach on a GPU, and whether a case's figures do."""

from typing import NamedTuple

from benchmarks.bench import baseline_of, median
from benchmarks.yardsticks import BARE, LIMIT, READER, WRITEV, WRITEV_BY_LANE

# The most important come first, in case time runs out. `sustained` takes minutes, so it is left out.
# A group's daemons start together, which saves seconds for each. They must all fit on the GPU,
# so there are at most eight, with a baseline's. `latency` is last in its group, when no other daemon is left.
QUICK_GROUPS = (
    ("4m", "latency"),
    ("4m-4", "4m-2", "jungfrau-4"),
    ("96", "96-3", "96-fields", "96-fields-3"),
    ("copy-threads", "spots"),
    ("files", "files-4", "files-96", "files-hits"),
    ("jungfrau-4m", "96-stream"),
    ("xpcs", "average", "average-4"),
    ("16m-4", "strips", "prepare"),
    ("control-room", "jungfrau-photons"),
)
_UNITS = {
    "frames_per_s": "frames/s",
    "whole_frames_per_s": "whole frames/s",
    "latency_p50_ms": "ms (median)",
    "latency_p99_ms": "ms (99th percentile)",
    "cpu_s_per_gb": "CPU s/GB",
    "share_of_a_core": "of a core",
    "of_set_rate": "of the set rate",
}


def _number(value):
    return f"{value:,.0f}" if value >= 1000 else f"{value:.3g}"


def _with_range(runs, key):
    values = [run[key] for run in runs]
    spread = f" ({_number(min(values))}-{_number(max(values))})" if len(values) > 1 else ""
    return _number(median(runs, key)) + spread


class Target(NamedTuple):
    """A bound on the median of one figure or, with `yardsticks`, on its ratio to the lowest of theirs.

    A figure that reaches `enough` meets the target whatever its ratio is.
    """

    label: str
    yardsticks: tuple[str, ...] = ()
    key: str = "frames_per_s"
    least: float | None = None
    most: float | None = None
    enough: float | None = None

    def verdict(self, figures):
        """`met`, `MISSED` or `not judged`, and a line with the figures behind that."""
        if self.label not in figures:
            return "not judged", f"{self.label} was not measured"
        value = median(figures[self.label], self.key)
        text = f"{self.label}: {_with_range(figures[self.label], self.key)} {_UNITS[self.key]}"
        if absent := [label for label in self.yardsticks if label not in figures]:
            return "not judged", f"{text}; {absent[0]} was not measured"
        for label in self.yardsticks:
            text += f"; {label}: {_with_range(figures[label], self.key)}"
        if self.yardsticks:
            value /= min(median(figures[label], self.key) for label in self.yardsticks)
            text += f"; ratio {value:.3f}"
        if self.least is None and self.most is None:
            return "no target", text
        if self.least is None:
            return "met" if value <= self.most else "MISSED", f"{text}, at most {_number(self.most)}"
        is_met, text = value >= self.least, f"{text}, at least {_number(self.least)}"
        if self.enough is not None:
            is_met |= median(figures[self.label], self.key) >= self.enough
            text += f" or {_number(self.enough)} {_UNITS[self.key]}"
        return "met" if is_met else "MISSED", text


_ONE_CONNECTION = [Target("ingestd", (LIMIT,), least=0.85), Target("ingestd", ("libzmq",), least=1.15)]
_LARGE_FRAMES = Target("ingestd", (LIMIT,), least=0.75)
_FORWARDING = Target("forwarding", ("ingestd", READER), least=0.85)
_WRITING = [Target("with files", ("ingestd", plain), least=0.8) for plain in (WRITEV, WRITEV_BY_LANE)]
_AVERAGING = Target("normalised and averaged", ("ingestd",), least=0.95)

TARGETS = {
    "sustained": _ONE_CONNECTION,
    "4m": [*_ONE_CONNECTION, _FORWARDING],
    "4m-2": [_LARGE_FRAMES],
    "4m-4": [_LARGE_FRAMES, _FORWARDING],
    "16m-4": [_LARGE_FRAMES],
    "jungfrau-4": [_LARGE_FRAMES],
    "96": [Target("ingestd", (BARE,), least=0.65)],
    "96-3": [Target("ingestd", (BARE,), least=0.65)],
    "96-fields": [Target("ingestd", (BARE,), least=0.5)],
    "96-fields-3": [Target("ingestd", (BARE,), least=0.5)],
    "96-stream": [Target("with a side stream", ("ingestd",), least=0.8)],
    "jungfrau-4m": [
        Target("assembled", ("stats by port",), least=0.85),
        *(Target(label, key="whole_frames_per_s") for label in ("assembled", "with track")),
    ],
    "jungfrau-photons": [Target("ingestd", key="whole_frames_per_s")],
    "average": [_AVERAGING],
    "average-4": [_AVERAGING],
    "xpcs": [
        Target("stats and xpcs", ("stats",), least=0.75, enough=20_000),
        Target("stats and xpcs", ("scikit-beam",)),
    ],
    "files": _WRITING,
    "files-4": _WRITING,
    "files-96": [Target("with files", least=300_000)],
    "files-hits": [Target("with files", ("ingestd",), least=0.9)],
    "control-room": [Target(f"with a dashboard{more}", ("ingestd",)) for more in ("", " and files")],
    "prepare": [Target(label, key="latency_p50_ms", most=10) for label in ("name", "settings")],
    "strips": [Target("ingestd", least=400_000)],
    "spots": [Target(f"{source}, spots", (source,), least=0.9) for source in ("4M", "module")],
    "latency": [
        Target("500 frames/s", key="latency_p50_ms", most=0.75),
        Target("500 frames/s", key="latency_p99_ms", most=1.3),
        Target("70% of the top rate", key="latency_p99_ms", most=5),
        Target("70% of the top rate", key="of_set_rate", least=0.98),
    ],
    "copy-threads": [
        Target("copy_threads: 0", (baseline_of("copy_threads: 0"),), "cpu_s_per_gb", most=1),
        Target("copy_threads: auto", ("copy_threads: 0",), "cpu_s_per_gb"),
        Target("copy_threads: auto", ("copy_threads: 0",)),
        Target("copy_threads: 6", ("copy_threads: auto",)),
        Target("idle", key="share_of_a_core", most=0.01),
    ],
}


def targets_for(case, figures):
    """The case's own, and for each daemon that took turns with a baseline, to be no slower than that."""
    targets = list(TARGETS.get(case, []))
    for label, runs in figures.items():
        if baseline_of(label) in figures:
            bound = {"key": "latency_p50_ms", "most": 1} if "latency_p50_ms" in runs[0] else {"least": 1}
            targets.append(Target(label, (baseline_of(label),), **bound))
    return targets
