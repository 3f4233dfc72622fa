"""What is sent, how the daemon is configured for it, and what the results must be."""

import functools
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import xpcs
from benchmarks.headers import (
    FRAME_FIELDS,
    StreamWithSpots,
    field_values,
    fields_appendix,
    hits_appendix,
    monitor_appendix,
    monitor_value,
)
from benchmarks.side_stream import side_values
from ingestd.formats.events import Codec, make_layout
from ingestd.formats.host_decode import decode_chunk
from ingestd.simulator.frames import bragg_spots, jungfrau_gains, jungfrau_pedestals, make_frames
from ingestd.simulator.geometry import module_gaps, poni_text
from ingestd.simulator.streams import FORMATS, EncodedFrames, make_stream

BINS = 1000


class _Source(NamedTuple):
    shape: tuple[int, int]
    pattern: str
    distinct_frames: int
    encoding: str = "bslz4"


_SIMULATED = {
    "4M": _Source((2162, 2068), "powder", 8),
    "4M crystal": _Source((2162, 2068), "crystal", 4),
    "16M": _Source((4362, 4148), "powder", 4),
    "module": _Source((512, 1024), "powder", 8),
    "96": _Source((96, 96), "stem", 64),
    "jungfrau": _Source((512, 1024), "jungfrau", 8, "none"),
    "strip": _Source((1, 1280), "powder", 64, "none"),
}
_REAL_SHAPES = {"real 4M": (2167, 2070), "real 16M": (4362, 4148)}
_ANNULI = {"bright": (0, 12), "inner": (12, 24), "outer": (24, 46)}


@functools.cache
def _folder():
    """Made on demand, since the helper processes are killed and would leave theirs behind."""
    return tempfile.TemporaryDirectory(prefix="ingestd-benchmark-")


def is_available(source):
    return source in _SIMULATED or bool(os.environ.get("INGESTD_SAMPLES"))


def _real_chunks(source):
    """The compressed frames of a sample capture."""
    samples = os.environ["INGESTD_SAMPLES"]
    if source == "real 4M":
        return [Path(samples, f"v1_eiger1_4m/streamfile_{n}").read_bytes() for n in (12, 16, 20)]
    image = Path(samples, "v2_eiger2_16m/image.cbor").read_bytes()
    return [image[image.index(b"bslz4") + 11 :]]


@functools.cache
def frames_of(source):
    if source in _REAL_SHAPES:
        layout = make_layout(_REAL_SHAPES[source], np.dtype("uint16"), Codec.BSLZ4)
        return np.stack([decode_chunk(memoryview(chunk), layout) for chunk in _real_chunks(source)])
    shape, pattern, count, _ = _SIMULATED[source]
    if pattern != "powder":
        return make_frames(pattern, shape, "uint16", count)
    with ThreadPoolExecutor() as pool:
        return np.concatenate(
            list(pool.map(lambda s: make_frames(pattern, shape, "uint16", 1, s), range(count)))
        )


@functools.cache
def encoded(source):
    frames = frames_of(source)
    if source in _REAL_SHAPES:
        return EncodedFrames(frames.shape[1:], frames.dtype, "bslz4", _real_chunks(source))
    return make_stream("dectris-v2", frames, _SIMULATED[source].encoding).frames


@functools.cache
def poni_file(shape):
    path = Path(_folder().name, "{}x{}.poni".format(*shape))
    path.write_text(poni_text(shape))
    return str(path)


@functools.cache
def _jungfrau_files(shape):
    files = {name: f"{_folder().name}/{name}.npy" for name in ("pedestal", "gain")}
    np.save(files["pedestal"], jungfrau_pedestals(shape))
    np.save(files["gain"], jungfrau_gains(shape))
    return files


@functools.cache
def expected_sums(source):
    frames = frames_of(source)
    if source != "jungfrau":
        return np.array([frame.sum(dtype=np.int64, where=frame != 65535) for frame in frames])
    pedestals, gains = jungfrau_pedestals(frames.shape[1:]), jungfrau_gains(frames.shape[1:])
    return np.nansum(jungfrau_energies(frames, pedestals, gains), axis=(1, 2))


def jungfrau_energies(words, pedestals, gains):
    """In keV, and NaN where a word marks its pixel as saturated or invalid."""
    stage = np.minimum(words >> 14, 2)
    energy = ((words & 0x3FFF) - np.choose(stage, pedestals).astype(float)) / np.choose(stage, gains)
    return np.where(np.isin(words, [0xFFFF, 0xC000, 0x4000]), np.nan, energy)


@functools.cache
def expected_intensities(source):
    """From pyFAI's histogram engine, which shares no matrix with the daemon."""
    import pyFAI

    frames = frames_of(source)
    # One integrator for all frames, because most of the time goes into its geometry.
    integrator = pyFAI.load(poni_file(frames.shape[1:]))
    options = {"method": ("bbox", "histogram", "cython"), "dummy": 65535, "delta_dummy": 0.5}
    return np.array([integrator.integrate1d(frame, BINS, **options).intensity for frame in frames])


@functools.cache
def expected_regions(source):
    frames = np.where(frames_of(source) == 65535, 0, frames_of(source)).astype(np.int64)
    rows, columns = np.indices(frames.shape[1:])
    distance = np.hypot(rows - 48, columns - 48)
    inside = np.array([*((low <= distance) & (distance < high) for low, high in _ANNULI.values()), rows < 48])
    sums = np.einsum("fyx,ryx->fr", frames, inside)
    moments = np.einsum("fyx,ryx,ayx->fra", frames, inside, np.array([rows, columns]), optimize=True)
    return sums, moments / sums[..., None]


@functools.cache
def planted_spots(source, which):
    """Only even frames have any."""
    shape = _SIMULATED[source].shape
    spots = np.empty((0, 2)) if which % 2 else bragg_spots(shape, which)[:, :2]
    return spots[~module_gaps(shape)[tuple(np.rint(spots).astype(int).T)]]


@dataclass(frozen=True)
class Workload:
    """`header` is `plain`, `fields` for two `frame_fields`, `hits` for a flag, `spots` for a list, or
    `monitor` for an i0, by which I(q) is then normalised and averaged.
    """

    source: str
    analyses: tuple[str, ...] = ("stats", "azimuthal")
    connections: int = 1
    format: str = "dectris-v2"
    header: str = "plain"
    side_stream: bool = False

    def but(self, **changes):
        return replace(self, **changes)

    @property
    def shape(self):
        return _REAL_SHAPES.get(self.source) or _SIMULATED[self.source].shape

    @property
    def payload_bytes(self):
        return float(np.mean([len(payload) for payload in encoded(self.source).payloads]))

    @property
    def ports(self):
        """slsReceiver has a socket for each connection, and every one of them sends every frame."""
        return self.connections if self.format == "sls" else 1

    @property
    def parts_of_a_frame(self):
        """How many of the frames sent make one frame of the results."""
        return 1

    def series_maker(self):
        """A function from a number of frames to a `Stream`. Unlike a stream, it can go to another process."""
        kind = StreamWithSpots if self.header == "spots" else FORMATS[self.format]
        appendix = {"fields": fields_appendix, "hits": hits_appendix, "monitor": monitor_appendix}.get(
            self.header
        )
        return functools.partial(kind, encoded(self.source), appendix=appendix)

    def sections(self, addresses):
        """The daemon's configuration."""
        regions = {
            name: {"annulus": {"center": [48, 48], "inner": low, "outer": high}}
            for name, (low, high) in _ANNULI.items()
        } | {"half": {"rect": {"rows": [0, 48], "columns": [0, 96]}}}
        known = {
            "stats": {"type": "stats"},
            "azimuthal": {"type": "azimuthal", "poni": poni_file(self.shape), "bins": BINS, "split": "bbox"},
            "peaks": {"type": "peaks", "poni": poni_file(self.shape)},
            "regions": {"type": "regions", "center_of_mass": True, "regions": regions},
        }
        if "xpcs" in self.analyses:
            known["xpcs"] = xpcs.settings(self.shape)
        sections = {"analyses": {name: known[name] for name in self.analyses}}
        if self.format == "sls":
            sections["input"] = {"endpoints": addresses, "socket": "sub"}
        else:
            sections["input"] = {"endpoints": addresses, "connections": self.connections}
        if self.header == "fields":
            sections["input"]["frame_fields"] = FRAME_FIELDS
        if self.header == "hits":
            sections["input"]["frame_fields"] = {"hit": "hit"}
        if self.header == "monitor":
            sections["input"]["frame_fields"] = {"i0": "user_data.i0"}
            sections["analyses"]["azimuthal"] |= {"normalize": "i0", "average": True}
        if self.source == "jungfrau":
            sections["corrections"] = {"jungfrau": _jungfrau_files(self.shape)}
        return sections

    def cache_expected_results(self):
        expected = {"stats": expected_sums, "azimuthal": expected_intensities, "regions": expected_regions}
        for name in expected.keys() & self.analyses:
            expected[name](self.source)

    def check(self, name, arrays, port=0):
        """Raises unless a result message is right. `port` counts the sender's sockets."""
        if self.side_stream:
            for field, values in side_values(arrays["frame"]).items():
                np.testing.assert_array_equal(arrays[field], values)
        if self.header == "fields":
            for field, values in field_values(arrays["frame"]).items():
                np.testing.assert_array_equal(arrays[field], values)
        which = arrays["frame"] % len(frames_of(self.source))
        if name == "stats":
            tolerance = 1e-5 if self.source == "jungfrau" else 0
            np.testing.assert_allclose(arrays["sum"], expected_sums(self.source)[which], rtol=tolerance)
        elif name == "regions":
            sums, centres = expected_regions(self.source)
            np.testing.assert_array_equal(arrays["sum"], sums[which])
            np.testing.assert_allclose(arrays["center_of_mass"], centres[which], rtol=1e-5)
        elif name == "peaks":
            self._check_peaks(arrays, which)
        elif self.header == "monitor":
            self.check_intensities(arrays["intensity"] * monitor_value(arrays["frame"])[:, None], which)
        else:
            self.check_intensities(arrays["intensity"], which)

    def check_summaries(self, summaries, count):
        """`summaries` has each one's arrays by name, for a series of `count` frames."""
        if "xpcs" in self.analyses:
            xpcs.check_summary(summaries["xpcs"], frames_of(self.source), count)
        if self.header == "monitor":
            # All frames have the same valid pixels, so summing their curves is summing their signals.
            curves, frames = expected_intensities(self.source), np.arange(count)
            total = np.bincount(frames % len(curves), minlength=len(curves)) @ curves.astype(float)
            expected = np.where(curves[0] == 65535, np.nan, total / monitor_value(frames).sum())
            np.testing.assert_allclose(summaries["azimuthal"]["intensity"], expected, rtol=1e-4)

    def kept_frames(self, count):
        return list(range(0, count, 20 if self.header == "hits" else 1))

    def check_kept(self, frame, image):
        frames = frames_of(self.source)
        np.testing.assert_array_equal(image, frames[frame % len(frames)])

    def _check_peaks(self, arrays, which):
        lists = np.split(np.column_stack([arrays["row"], arrays["column"]]), np.cumsum(arrays["count"])[:-1])
        for frame in set(which.tolist()):
            first, *others = (lists[row] for row in np.flatnonzero(which == frame))
            assert all(np.array_equal(other, first) for other in others)
            planted = planted_spots(self.source, frame)
            found = (np.linalg.norm(planted[:, None] - first, axis=2) < 2).any(axis=1).sum()
            assert found >= 0.95 * len(planted) and len(first) <= found + 5, (found, len(planted), len(first))

    def check_intensities(self, intensities, which):
        expected = expected_intensities(self.source)[which]
        # pyFAI puts its `dummy` value into an empty bin.
        wrong = ~(np.abs(intensities - expected) <= 1e-4 * np.abs(expected) + 1e-7) & (expected != 65535)
        assert not wrong.any(), f"{wrong.sum()} bins differ from pyFAI's"
