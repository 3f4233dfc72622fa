"""Time `peaks` and pyFAI's OpenCL peak finder on the same 4M frames, on the same device.

Also compares their lists on a real diffraction frame.
"""

import statistics
import time

import numpy as np
import pyopencl as cl
import pyopencl.array

from benchmarks.on_device import processing_for, shared_device, time_batches
from benchmarks.workloads import frames_of, planted_spots
from ingestd.formats.events import Codec, make_layout
from ingestd.pipeline.chains import ChainCache, FrameSpec
from ingestd.simulator.frames import make_frames
from ingestd.simulator.geometry import Geometry, module_gaps
from testbed.processing import Analyser

SHAPE = (2162, 2068)
DISTINCT_FRAMES = 4
INVALID = 65535
# The capture's header has no beam position. This is where the background's spread within rings is least.
REAL_CENTER = (1085.6, 1019.7)
MATCH_PIXELS = 2.0
# pyFAI is timed with each work-group size, and its best counts. On a CPU its default takes minutes a frame.
GPU_BLOCK_SIZES = (64, 256, None)
CPU_BLOCK_SIZE = 16
# The same rules as ours by default, as far as pyFAI has them. It has no threshold on a whole spot.
PYFAI_SETTINGS = {
    "error_model": "azimuthal",
    "cutoff_clip": 3.0,
    "cycle": 5,
    "noise": 1.0,
    "cutoff_peak": 3.0,
    "patch_size": 5,
    "connected": 3,
}


class Ours:
    def __init__(self, center, batch_bytes):
        self.device, self._batch_bytes = shared_device(), batch_bytes
        self._sections = {"analyses": {"spots": {"type": "peaks", "center": list(center)}}}
        self._processing = processing_for(self._sections)
        self._chains = ChainCache(self.device, self._processing, batch_bytes, {}, reserve=lambda *_: None)

    def find(self, frames):
        """For each frame, rows of (row, column, intensity, snr)."""
        result = Analyser(".", **self._sections).process(frames).result("spots")
        flat = np.column_stack([result[name] for name in ("row", "column", "intensity", "snr")])
        return np.split(flat, np.cumsum(result["count"])[:-1])

    def time(self, frames, count, repeats):
        """Frames a second in batches of `count`, on the device's clock, with the frames already there."""
        chain, validity = self._chains.get(FrameSpec("0", frames.shape[1:], frames.dtype), strict=True)
        feed, [step], queue = chain.feed, chain.steps, self.device.compute_queue
        count = min(count, step.max_rows)
        pixels, status = self.device.allocate(count * feed.stride_bytes), self.device.allocate(4 * count)
        for index in range(count):
            cl.enqueue_copy(queue, pixels, frames[index % len(frames)], dst_offset=index * feed.stride_bytes)
        batch = feed.batch(queue, np.arange(count), pixels, status, validity)
        batch.rows, ends = count, []
        for _ in range(repeats + 1):
            step.plan.enqueue(batch, step.buffers[0])
            ends.append(batch.last_event)
        queue.finish()
        return spread(count * 1e9 / np.diff([event.profile.end for event in ends])) | {"batch": count}

    def time_with_unpacking(self, frames, count, repeats):
        """The Processor's whole compute stage, which first copies each frame out of the uploaded bytes."""
        layout = make_layout(frames.shape[1:], frames.dtype, Codec.RAW)
        payloads = [frame.tobytes() for frame in frames]
        timings = time_batches(
            payloads, layout, self._processing, count, repeats, batch_bytes=self._batch_bytes
        )
        return spread([timing.frames / timing.seconds("compute") for timing in timings])


class PyFAI:
    def __init__(self, context, center, mask, block_size=None):
        from pyFAI.detectors import Detector
        from pyFAI.integrator.azimuthal import AzimuthalIntegrator
        from pyFAI.opencl.peak_finder import OCL_PeakFinder

        pixel_m = 75e-6
        poni1, poni2 = ((at + 0.5) * pixel_m for at in center)
        detector = Detector(pixel_m, pixel_m, max_shape=mask.shape)
        geometry = AzimuthalIntegrator(0.1, poni1, poni2, detector=detector, wavelength=1e-10)
        radius = geometry.array_from_unit(mask.shape, "center", "r_m", scale=False)
        rings = round(np.ptp(radius[~mask]) / pixel_m)
        matrix = geometry.setup_sparse_integrator(
            mask.shape, rings, mask=mask, unit="r_m", split="no", algo="CSR", scale=False
        )
        self.finder = OCL_PeakFinder(
            matrix.lut,
            mask.size,
            unit="r_m",
            bin_centers=matrix.bin_centers,
            radius=radius,
            mask=mask,
            ctx=context,
            block_size=block_size,
        )

    def find(self, frame, **changes):
        """Rows of (row, column, intensity)."""
        peaks = self.finder.peakfinder8(frame, **PYFAI_SETTINGS | changes)
        return np.column_stack([peaks["pos0"], peaks["pos1"], peaks["intensity"]])

    def time(self, frames, repeats, on_device):
        """Frames a second on the wall clock: each call waits for its list."""
        if on_device:
            frames = [pyopencl.array.to_device(self.finder.queue, frame) for frame in frames]
        rates = []
        for _ in range(repeats + 1):
            began = time.perf_counter()
            for frame in frames:
                self.finder.peakfinder8(frame, **PYFAI_SETTINGS)
            rates.append(len(frames) / (time.perf_counter() - began))
        return spread(rates[1:])


def spread(rates):
    return {
        name: round(float(pick(rates)), 1)
        for name, pick in (("median", statistics.median), ("min", min), ("max", max))
    }


def nearest(these, those):
    """For each of `these`, the index of the nearest of `those`, and whether that is a match."""
    distances = np.linalg.norm(these[:, None, :2] - those[None, :, :2], axis=2)
    return distances.argmin(axis=1), distances.min(axis=1) <= MATCH_PIXELS


def against_planted(found, planted):
    return {"listed": len(found), "planted_found": int(nearest(planted, found)[1].sum())}


def compare_speed(batch_bytes):
    center = tuple(at - 0.5 for at in Geometry(SHAPE).beam_center)
    frames, gaps = make_frames("crystal", SHAPE, np.uint16, DISTINCT_FRAMES), module_gaps(SHAPE)
    planted = planted_spots("4M crystal", 0)

    ours = Ours(center, batch_bytes)
    count, repeats = (64, 20) if ours.device.is_gpu else (DISTINCT_FRAMES, 2)
    report = {"planted": len(planted)}
    report["ingestd"] = against_planted(ours.find(frames)[0], planted) | {
        "frames_per_s": ours.time(frames, count, repeats),
        "frames_per_s_singly": ours.time(frames, 1, repeats),
        "frames_per_s_with_unpacking": ours.time_with_unpacking(frames, count, min(repeats, 4)),
    }

    trials, timed = [], frames if ours.device.is_gpu else frames[:1]
    for block_size in GPU_BLOCK_SIZES if ours.device.is_gpu else (CPU_BLOCK_SIZE,):
        try:
            theirs = PyFAI(ours.device.context, center, gaps, block_size)
            trial = against_planted(theirs.find(frames[0]), planted) | {
                "block_size": block_size,
                "frames_per_s": theirs.time(timed, min(repeats, 8), on_device=True),
                "frames_per_s_with_upload": theirs.time(timed, min(repeats, 8), on_device=False),
            }
        except cl.Error as error:
            print(f"pyFAI does not run with block_size={block_size}: {error}", flush=True)
            continue
        trials.append(trial)
    report["pyfai"] = max(trials, key=lambda trial: trial["frames_per_s"]["median"])
    rates = [report[name]["frames_per_s"]["median"] for name in ("ingestd", "pyfai")]
    return report | {"times_pyfai": round(rates[0] / rates[1], 1)}


def compare_lists(batch_bytes):
    frame = frames_of("real 4M")[0]
    ours = Ours(REAL_CENTER, batch_bytes)
    [our_list] = ours.find(frame[None])
    theirs = PyFAI(
        ours.device.context, REAL_CENTER, frame == INVALID, 256 if ours.device.is_gpu else CPU_BLOCK_SIZE
    )
    report = {"ingestd": len(our_list)}
    if ours.device.is_gpu:
        report["ingestd_frames_per_s"] = ours.time(frame[None], 64, 10)
    for connected in (2, 3, 4):
        their_list = theirs.find(frame, connected=connected)
        partner, shared = nearest(our_list, their_list)
        pairs = our_list[shared], their_list[partner[shared]]
        apart = np.linalg.norm(pairs[0][:, :2] - pairs[1][:, :2], axis=1)
        bright, known = our_list[:, 3] >= 10, nearest(their_list, our_list)[1]
        report[f"connected_{connected}"] = {
            "pyfai": len(their_list),
            "ours_in_pyfai": int(shared.sum()),
            "pyfai_in_ours": int(known.sum()),
            "ours_above_snr_10": int(bright.sum()),
            "ours_above_snr_10_in_pyfai": int(shared[bright].sum()),
            "pyfai_only_median_intensity": round(float(np.median(their_list[~known, 2])), 1),
            "median_distance_pixels": round(float(np.median(apart)), 3),
            "median_intensity_ratio": round(float(np.median(pairs[0][:, 2] / pairs[1][:, 2])), 3),
        }
    return report


def batch_bytes_for(device):
    return (576 if device.is_gpu else 40) << 20
