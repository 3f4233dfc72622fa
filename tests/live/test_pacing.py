"""How the engine waits, for streams of several rates."""

import numpy as np
import pytest

from ingestd.live.pacing import AWAKE_S, ROUND_S, SPIN_S, Pacing, WaitMode
from ingestd.receive.ring import Ring

WORK_S = 0.001


def after_a_stream(interval_s, messages, *, may_spin=True, slots_held=0, is_behind=False):
    """Returns the pacing, and when its last intake was."""
    ring = Ring([np.zeros(1, np.uint8)] * 8)
    claim = ring.join("receive")
    assert all(claim.take(0) for _ in range(slots_held))
    pacing = Pacing(ring, ROUND_S, may_spin=may_spin)
    for turn in range(1, 5):
        pacing.note_intake(messages, messages, now := 100 + turn * interval_s, is_behind=is_behind)
    return pacing, now


def test_close_frames_keep_the_engine_awake_but_not_once_they_stop():
    pacing, now = after_a_stream(0.002, 1)
    assert pacing.for_input(now + WORK_S, 1) == (WaitMode.SPIN, pytest.approx(AWAKE_S - WORK_S))
    assert pacing.for_input(now + AWAKE_S, 1) == (WaitMode.SLEEP_UNTIL_WOKEN, 1)


def test_rare_frames_are_spun_for_only_while_the_device_should_be_done_soon():
    pacing, now = after_a_stream(0.1, 1)
    assert pacing.for_input(now, 1) == (WaitMode.SLEEP_UNTIL_WOKEN, 1)
    assert pacing.for_batch(now, now).mode is WaitMode.SPIN
    assert pacing.for_batch(now + 2 * SPIN_S, now).mode is WaitMode.SLEEP_UNTIL_WOKEN


def test_nothing_spins_beside_a_device_that_needs_the_cores():
    pacing, now = after_a_stream(0.002, 1, may_spin=False)
    assert pacing.for_input(now, 1).mode is pacing.for_batch(now, now).mode is WaitMode.SLEEP_UNTIL_WOKEN


def test_on_a_fast_stream_the_engine_sleeps_until_its_next_round():
    pacing, now = after_a_stream(0.002, 100)
    assert pacing.next_intake_at == now + ROUND_S
    assert pacing.for_input(now, 1).mode is pacing.for_batch(now, now).mode is WaitMode.SLEEP


@pytest.mark.parametrize("pressure", [{"slots_held": 7}, {"is_behind": True}])
def test_no_round_is_put_off_under_pressure(pressure):
    pacing, now = after_a_stream(0.002, 100, **pressure)
    assert pacing.next_intake_at <= now
