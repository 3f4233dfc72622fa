"""Image headers that differ from one frame to the next by more than their counters."""

import functools

import cbor2
import numpy as np

from ingestd.simulator.streams.dectris_v2 import DectrisV2Stream

FRAME_FIELDS = {"i0": "monitor.counts", "x": "position"}
_SPOT_LISTS = 61
_MAP_HEAD = 3  # the offset of a message's map, after CBOR's self-described tag


def field_values(frame):
    """Of one frame number or an array of them. The values' lengths as text vary, as a monitor's do."""
    return {"i0": frame * 7919 % 20_011, "x": frame % 512 / 8}


def fields_appendix(frame):
    return b'{"monitor":{"counts":%d},"position":%r}' % tuple(field_values(frame).values())


@functools.cache
def _encoded_spots(which):
    random = np.random.default_rng(which)
    values = random.random((random.integers(800, 1200), 3)).tolist()
    spots = [{"x": x, "y": y, "I": intensity, "indexed": False} for x, y, intensity in values]
    return cbor2.dumps("spots") + cbor2.dumps(spots)


class StreamWithSpots(DectrisV2Stream):
    """Each image lists 800 to 1,200 spots ahead of its pixels, as Jungfraujoch's do."""

    def image_head(self, frame_number):
        head = bytearray(super().image_head(frame_number))
        # A map of fewer than 24 entries has their number in its first byte.
        head[_MAP_HEAD] += 1
        return bytes(head) + _encoded_spots(frame_number % _SPOT_LISTS)


def hits_appendix(frame):
    """One frame in twenty is a hit."""
    return {"hit": int(frame % 20 == 0)}


def monitor_value(frame):
    """Of one frame number or an array of them."""
    return 0.5 + frame % 7 / 4


def monitor_appendix(frame):
    return {"i0": monitor_value(frame)}
