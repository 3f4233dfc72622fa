"""A step scan: many short series in a row, whose frames and masks differ from their neighbours'."""

import dataclasses

import numpy as np

from ingestd.simulator.streams import make_stream

_KINDS = 7


class StepScan:
    def __init__(self, format="dectris-v2", frames=1, *, masked=False, shape=(16, 16)):
        random = np.random.default_rng(0)
        pixels = random.integers(0, 100, (_KINDS, frames, *shape), np.uint16)
        masks = (random.random((_KINDS, *shape)) < 0.3) & masked
        self._streams = [
            make_stream(format, one, mask=mask if masked else None)
            for one, mask in zip(pixels, masks, strict=True)
        ]
        self._valid_pixels = pixels * ~masks[:, None]

    def messages(self, numbers):
        for number in numbers:
            yield from dataclasses.replace(self._streams[number % _KINDS], series=number).messages()

    def valid_pixels(self, number):
        return self._valid_pixels[number % _KINDS]

    def check(self, daemon, numbers):
        """Read as many series from a daemon with a `stats` analysis. Each must be whole and right."""
        seen = []
        for _ in numbers:
            outcome = daemon.next_outcome()
            seen.append(outcome.ledger["series"])
            pixels, stats = self.valid_pixels(seen[-1]), outcome.result("stats")
            assert outcome.counts("complete", "reason", "received") == (True, "end", len(pixels)), (
                outcome.ledger
            )
            assert stats["sum"].tolist() == pixels.sum(axis=(1, 2))[stats["frame"]].tolist()
            assert sorted(stats["frame"].tolist()) == list(range(len(pixels)))
            if "total" in daemon.config["analyses"]:
                np.testing.assert_array_equal(outcome.summary("total")["sum"], pixels.sum(axis=0))
        assert sorted(seen) == list(numbers)
