"""Judges a dark run, and says in words what is wrong with it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ingestd.pedestal.darks import Darks, Stage
from ingestd.pedestal.maps import Bad, Maps, make_maps


class _Limits(NamedTuple):
    warning: float
    fatal: float


_FRAMES = _Limits(100, 10)
_DRIFT_ADU = _Limits(10, 100)
# One dead chip is a quarter of a port on two interfaces, and the rest of that port is still of use.
_BAD_SHARE = _Limits(0.01, 0.3)
_LIT_PIXELS_SHARE = 0.01
_FATAL_LIT_FRAMES_SHARE = 0.02

_MODES = {Stage.G0: "dynamic", Stage.HG0: "dynamic", Stage.G1: "forceswitchg1", Stage.G2: "forceswitchg2"}
_CAUSES = {
    Bad.WRONG_STAGE: "in the wrong stage",
    Bad.NO_NOISE: "without noise",
    Bad.NOISY: "noisy",
    Bad.NO_FRAMES: "without frames",
}


class Finding(NamedTuple):
    text: str
    is_fatal: bool = False


class PortReview(NamedTuple):
    darks: Darks
    maps: Maps | None
    findings: list[Finding]


@dataclass
class Review:
    ports: list[PortReview]
    warnings: list[str]
    """Those that are about no one port."""

    @property
    def is_usable(self) -> bool:
        return not any(finding.is_fatal for port in self.ports for finding in port.findings)

    @property
    def verdict(self) -> str:
        if not self.is_usable:
            return "The run is UNUSABLE."
        is_clean = not self.warnings and not any(port.findings for port in self.ports)
        return "The run is good." if is_clean else "The run is usable, with warnings."

    def summary(self) -> str:
        lines = [line for port in self.ports for line in _figures(port)]
        names: defaultdict[Finding, list[str]] = defaultdict(list)
        for port in self.ports:
            for finding in port.findings:
                names[finding].append(port.darks.name)
        lines += ["", *(f"Warning: {text}" for text in self.warnings)]
        # The worst come last, where the eye falls.
        for finding in sorted(names, key=lambda finding: finding.is_fatal):
            ports = f"port{'s' if len(names[finding]) > 1 else ''} {', '.join(names[finding])}"
            lines.append(f"{'ERROR' if finding.is_fatal else 'Warning'}: {ports}: {finding.text}")
        return "\n".join([*lines, self.verdict])


def review_run(ports: Iterable[Darks], warnings: list[str]) -> Review:
    reviews = []
    for darks in ports:
        maps = make_maps(darks)
        findings = [*_of_delivery(darks), *_of_headers(darks)]
        if maps is None:
            findings.append(
                Finding("no usable frame came; check the module, its receiver and the address", True)
            )
        else:
            findings += [*_of_stages(darks), *_of_light(darks), *_of_bad_pixels(maps)]
        reviews.append(PortReview(darks, maps, findings))
    return Review(reviews, warnings)


def _drift_adu(darks: Darks, stage: Stage) -> float:
    """How far the last quarter of a stage's frames lies above the first."""
    levels = darks.histories[stage].levels_adu
    quarter = max(len(levels) // 4, 1)
    return float(np.mean(levels[-quarter:]) - np.mean(levels[:quarter]))


def _figures(port: PortReview) -> Iterator[str]:
    darks, maps, _ = port
    if maps is None:
        yield f"Port {darks.name}: no frames"
        return
    causes = [
        f"{count} {text}"
        for bit, text in _CAUSES.items()
        if (count := np.count_nonzero(maps.mask & bit.value))
    ]
    rows, columns = maps.mask.shape
    yield (
        f"Port {darks.name}: {rows} x {columns}, {np.count_nonzero(maps.mask)} bad pixels"
        + (f" ({', '.join(causes)})" if causes else "")
    )
    for stage, pedestal, noise in zip(maps.stages, maps.pedestals, maps.noise, strict=True):
        line = f"  {stage.name:3} {darks.frames_in(stage):6} frames"
        if darks.frames_in(stage):
            line += f"   pedestal {np.median(pedestal):7.1f}   noise {np.median(noise):5.1f}"
            line += f"   drift {_drift_adu(darks, stage):+6.1f} ADU"
        yield line


def _of_delivery(darks: Darks) -> Iterator[Finding]:
    counts = {
        "lost frames: {}; a lower frame rate may help": darks.lost,
        "damaged frames, which are left out: {}": darks.damaged,
        "frames with lost packets, whose pixels are left out: {}": darks.frames_with_holes,
        "repeated frames, which count once: {}": darks.repeated,
        "frames in no one gain stage, which are left out: {}": darks.unsorted,
    }
    return (Finding(text.format(count)) for text, count in counts.items() if count)


def _of_headers(darks: Darks) -> Iterator[Finding]:
    if len(darks.places) > 1:
        places = " and ".join(map(str, sorted(darks.places)))
        yield Finding(
            f"it has frames of several modules, at (row, column) {places}; give each its own port", True
        )
    if darks.against_header:
        yield Finding(
            f"the pixels of {darks.against_header} frames are in another gain stage than their headers "
            "name, and were sorted by the pixels; check that the shutter was closed"
        )
    if len(darks.storage_cells) > 1:
        yield Finding(
            f"{len(darks.storage_cells)} storage cells were seen, and they share one pedestal: their "
            "mean. Each cell's own offset stays in its converted frames, and counts as noise here"
        )


def _of_stages(darks: Darks) -> Iterator[Finding]:
    for stage in darks.stages:
        if not (frames := darks.frames_in(stage)):
            yield Finding(f"{stage.name} is missing; take a dark series in gain mode {_MODES[stage]}", True)
            continue
        if frames < _FRAMES.warning:
            is_fatal = frames < _FRAMES.fatal
            need = f"at least {_FRAMES.fatal} are needed, and " if is_fatal else ""
            yield Finding(f"{stage.name} is short, with {frames} frames; {need}1000 are usual", is_fatal)
        if abs(drift := _drift_adu(darks, stage)) > _DRIFT_ADU.warning:
            yield Finding(
                f"{stage.name} drifted by {drift:+.0f} ADU during the run; let the temperature settle",
                abs(drift) > _DRIFT_ADU.fatal,
            )


def _of_light(darks: Darks) -> Iterator[Finding]:
    for stage, history in darks.histories.items():
        if lit := sum(share > _LIT_PIXELS_SHARE for share in history.lit_shares):
            frames = len(history.lit_shares)
            yield Finding(
                f"light fell on the detector in {lit} of {frames} {stage.name} frames; close the shutter",
                lit > _FATAL_LIT_FRAMES_SHARE * frames,
            )


def _of_bad_pixels(maps: Maps) -> Iterator[Finding]:
    if (share := np.count_nonzero(maps.mask) / maps.mask.size) > _BAD_SHARE.warning:
        yield Finding(
            f"{share:.1%} of the pixels are bad; the picture shows where", bool(share > _BAD_SHARE.fatal)
        )
