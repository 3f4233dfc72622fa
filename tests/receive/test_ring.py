import numpy as np
import pytest

from ingestd.receive.ring import Ring


def ring_of(slots):
    return Ring([np.zeros(16, np.uint8) for _ in range(slots)])


def test_a_slot_is_free_when_its_last_lease_is_released():
    ring = ring_of(2)
    first = ring.join("receive").take(0)
    slot = first.slot
    others = [slot.lease("forward"), slot.lease("device"), slot.lease("device")]
    first.release()
    others.pop().release()
    assert (ring.slots_in_use, slot.holders) == (1, {"forward", "device"})
    assert ring.has_holders_besides(frozenset({"device"}))
    assert not ring.has_holders_besides(frozenset({"device", "forward"}))
    with pytest.raises(RuntimeError, match="receive has released this lease before"):
        first.release()
    for lease in others:
        lease.release()
    assert (ring.slots_in_use, slot.holders) == (0, set())
    with pytest.raises(RuntimeError):
        slot.lease("device")


def test_one_connection_cannot_take_the_slots_of_another():
    ring = ring_of(7)
    greedy, modest = ring.join("receive"), ring.join("receive")
    taken = list(iter(lambda: greedy.take(0), None))
    assert (len(taken), ring.holding_back) == (5, True)
    assert all(modest.take(0) for _ in range(2))
    assert ring.is_full
    taken[2].release()
    assert (ring.is_full, ring.holding_back) == (False, True)
    assert greedy.take(0).slot is taken[2].slot
    assert not ring.holding_back


def test_a_connection_without_two_slots_is_refused():
    ring = ring_of(5)
    first, _ = ring.join("receive"), ring.join("receive")
    assert ring.join("receive") is None
    first.leave()
    assert ring.join("receive") is not None


def test_a_connection_has_one_oversized_message_at_a_time():
    claim = ring_of(2).join("receive")
    overflow = claim.take_overflow(4096, 0)
    assert claim.take_overflow(4096, 0) is None
    overflow.release()
    assert claim.take_overflow(8192, 0).slot.array.size == 8192


def test_oversized_messages_of_senders_that_have_left_still_count():
    ring, held = ring_of(4), []
    for _ in range(3):
        claim = ring.join("receive")
        held.append(claim.take_overflow(4096, 0))
        claim.leave()
    assert [slot is not None for slot in held] == [True, True, False]
