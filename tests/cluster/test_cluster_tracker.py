"""The coordinator's books, with the workers played by the test."""

from types import SimpleNamespace

import numpy as np
import pytest

from ingestd.analyses.registry import SETTINGS_BY_TYPE
from ingestd.cluster import protocol
from ingestd.cluster.bundle import PackedConfig
from ingestd.cluster.cluster_tracker import ClusterTracker
from ingestd.cluster.member import Member
from ingestd.config.load import load_config
from ingestd.formats.dectris_v2 import FAMILY
from ingestd.formats.events import Codec, End, Frames, Kind, SeriesKey, Start, make_layout
from ingestd.output.publisher import Publisher
from ingestd.pipeline.outcomes import Label, Source, Summarised
from ingestd.results.encoding import Array
from ingestd.util.limits import MAX_CONCLUDING
from tests.harness import wait_until


class Played:
    def __init__(self, books, index):
        self.orders, self._books = [], books
        self.member = Member(protocol.Hello(index, "here", 0), SimpleNamespace(send=self.orders.extend))
        books.admit(self.member, 1)

    def say(self, *messages):
        for message in messages:
            self._books.hear(self.member, message)
            self._books.flush()

    def report(self, *events, elapsed_s=0):
        self.say(protocol.Report(elapsed_s, [(1, 1)], [(0, event) for event in events]))

    def told(self, kind):
        return [order for order in self.orders if isinstance(order, kind)]


@pytest.fixture
def cluster(tmp_path):
    (tmp_path / "ingestd.yaml").write_text(
        "input: {endpoints: 'ipc://in'}\noutput: {forward: 'ipc://out'}\nanalyses: {accumulate: }"
    )
    config = load_config(tmp_path / "ingestd.yaml", SETTINGS_BY_TYPE)
    results = Publisher(config.output, PackedConfig(config), may_discard=False, on_new_reader=None)
    books = ClusterTracker(config.input, 2, results, lambda: None)
    return books, results, Played(books, 0), Played(books, 1)


def key(number):
    return SeriesKey(FAMILY, number, f"series {number}")


def table(ticket, series, numbers):
    kind = Kind(key(series), "0", make_layout([2, 2], np.dtype("u1"), Codec.RAW))
    return protocol.Table(ticket, kind, Frames.of_columns(kind, numbers, 0.0, numbers, 4).rows)


def test_only_workers_that_are_ahead_wait_while_shares_pile_up(cluster):
    books, results, quick, slow = cluster
    arrays = [Array(name, np.ones((2, 2))) for name in ("sum", "mean", "max", "count")]
    share = Summarised(Label("accumulate", "accumulate", {}), Source("0", (2, 2), "|u1"), arrays, 0, False)
    for number in range(MAX_CONCLUDING):
        assert not any(hold.is_full for hold in quick.told(protocol.Hold))
        quick.report(Start(key(number), expected=0), End(key(number)))
        uid = quick.told(protocol.Close)[-1].series_uid
        quick.say(protocol.Share(uid, results.recipe.generation, share), protocol.Done(uid))
    assert quick.told(protocol.Hold)[-1].is_full
    assert not any(hold.is_full for hold in slow.told(protocol.Hold))

    slow.say(*(protocol.Done(order.series_uid) for order in slow.told(protocol.Close)))
    wait_until(lambda: books.flush() or books.is_settled, "the summaries")
    assert not quick.told(protocol.Hold)[-1].is_full


def test_frames_that_wait_for_their_start_when_their_worker_dies_are_missing(cluster):
    books, results, first, second = cluster
    second.report(table(0, 1, [1, 3]))
    books.lose(second.member)
    first.report(Start(key(1), expected=4), table(0, 1, [0, 2]), End(key(1)))
    [grant] = first.told(protocol.Grant)
    first.say(protocol.Dropped(grant.series_uid, "0", grant.rows["number"]))
    for _ in range(3):
        first.report(elapsed_s=0.4)
    first.say(protocol.Done(grant.series_uid))

    ledger = results.last_ledger
    assert (ledger["received"], ledger["dropped"], ledger["missing"]) == (2, 2, [[1, 1], [3, 3]])
    assert (books.lost_by[0], books.lost_by[1]) == (0, 2)


def test_no_timer_runs_while_one_workers_clock_stands(cluster):
    books, _, first, second = cluster
    first.report(Start(key(1), expected=4), End(key(1)))
    for _ in range(20):
        first.report(elapsed_s=0.2)
    assert len(books.tracker.open) == 1
    for _ in range(6):
        second.report(elapsed_s=0.2)
        first.report(elapsed_s=0.2)
    assert [order.reason for order in second.told(protocol.Close)] == ["end"]
