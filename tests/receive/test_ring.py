import numpy as np
import pytest

from ingestd.receive.ring import Ring


def ring_of(slots):
    return Ring([np.zeros(16, np.uint8) for _ in range(slots)])


def test_a_slot_is_free_when_its_last_hold_ends():
    ring = ring_of(2)
    slot = ring.join().take(0)
    slot.hold(forward=True)
    slot.release()
    assert (ring.slots_in_use, ring.forwarding) == (1, True)
    slot.release(forward=True)
    assert (ring.slots_in_use, ring.forwarding) == (0, False)
    for misuse in (slot.hold, slot.release):
        with pytest.raises(RuntimeError):
            misuse()


def test_one_connection_cannot_take_the_slots_of_another():
    ring = ring_of(7)
    greedy, modest = ring.join(), ring.join()
    taken = list(iter(lambda: greedy.take(0), None))
    assert (len(taken), ring.holding_back) == (5, True)
    assert all(modest.take(0) for _ in range(2))
    taken[2].release()
    assert greedy.take(0) is taken[2]
    assert not ring.holding_back


def test_a_connection_without_two_slots_is_refused():
    ring = ring_of(5)
    first, _ = ring.join(), ring.join()
    assert ring.join() is None
    first.leave()
    assert ring.join() is not None


def test_a_connection_has_one_oversized_message_at_a_time():
    claim = ring_of(2).join()
    overflow = claim.take_overflow(4096, 0)
    assert claim.take_overflow(4096, 0) is None
    overflow.release()
    assert claim.take_overflow(8192, 0).array.size == 8192


def test_oversized_messages_of_senders_that_have_left_still_count():
    ring, held = ring_of(4), []
    for _ in range(3):
        claim = ring.join()
        held.append(claim.take_overflow(4096, 0))
        claim.leave()
    assert [slot is not None for slot in held] == [True, True, False]
