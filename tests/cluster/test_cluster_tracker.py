"""The cluster's ledgers, with the workers played by the test."""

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
from ingestd.live.accounting import InputReport
from ingestd.output.publisher import Publisher
from ingestd.pipeline.outcomes import Dropped, Finished, Label, Origin, Processed, Source, Summarised
from ingestd.results.encoding import Array
from ingestd.series.decisions import Assigned, Closed, ConnectionState, Table
from ingestd.util.limits import MAX_SUMMARISING_SERIES
from tests.harness import wait_until


class Played:
    def __init__(self, tracker, index):
        self.orders, self._tracker = [], tracker
        self.member = Member(protocol.Hello(index, "here", 0), SimpleNamespace(send=self.orders.extend))
        tracker.admit(self.member, 1)

    def say(self, *messages):
        for message in messages:
            self._tracker.handle(self.member, message)
            self._tracker.flush()

    def report(self, *events, elapsed_s=0):
        self.say(InputReport(elapsed_s, [ConnectionState()], [(0, list(events))]))

    def told(self, kind):
        return [command for orders in self.orders for command in orders.commands if isinstance(command, kind)]


@pytest.fixture
def cluster(tmp_path):
    (tmp_path / "ingestd.yaml").write_text(
        "input: {endpoints: 'ipc://in'}\noutput: {forward: 'ipc://out'}\nanalyses: {accumulate: }"
    )
    config = load_config(tmp_path / "ingestd.yaml", SETTINGS_BY_TYPE)
    publisher = Publisher(config.output, may_discard=False, on_new_reader=None)
    tracker = ClusterTracker(config.input, PackedConfig(config), 2, publisher, lambda: None)
    return tracker, publisher, Played(tracker, 0), Played(tracker, 1)


def key(number):
    return SeriesKey(FAMILY, number, f"series {number}")


def table(token, series, numbers):
    kind = Kind(key(series), "0", make_layout([2, 2], np.dtype("u1"), Codec.RAW))
    return Table(token, Frames.of_columns(kind, numbers, 0.0, numbers, 4))


def test_only_workers_that_are_ahead_wait_while_shares_pile_up(cluster):
    tracker, _, quick, slow = cluster
    arrays = [Array(name, np.ones((2, 2))) for name in ("sum", "mean", "max", "count")]
    label, source = Label("accumulate", "accumulate", {}), Source("0", (2, 2), "|u1")
    config = tracker.accounts.config.serial
    for number in range(MAX_SUMMARISING_SERIES):
        assert not any(orders.is_full for orders in quick.orders)
        quick.report(Start(key(number), expected=1), table(number, number, [0]), End(key(number)))
        uid = quick.told(Closed)[-1].series_uid
        batch = Processed(uid, config, Origin(1), source, "counts", np.array([0]), {}, [], [label], 0.0)
        quick.say(batch, Summarised(uid, config, label, source, arrays, 1, False), Finished(uid))
    assert quick.orders[-1].is_full
    assert not any(orders.is_full for orders in slow.orders)

    slow.say(*(Finished(closed.series_uid) for closed in slow.told(Closed)))
    wait_until(lambda: tracker.flush() or tracker.statistics.is_settled, "the summaries")
    assert not quick.orders[-1].is_full


def test_frames_that_wait_for_their_start_when_their_worker_dies_are_missing(cluster):
    tracker, publisher, first, second = cluster
    second.report(table(0, 1, [1, 3]))
    tracker.lose(second.member)
    first.report(Start(key(1), expected=4), table(0, 1, [0, 2]), End(key(1)))
    [assigned] = first.told(Assigned)
    first.say(Dropped(assigned.series_uid, "0", assigned.rows["number"]))
    for _ in range(3):
        first.report(elapsed_s=0.4)
    first.say(Finished(assigned.series_uid))

    ledger = publisher.last_ledger
    assert (ledger["received"], ledger["dropped"], ledger["missing"]) == (2, 2, [[1, 1], [3, 3]])
    assert (tracker.statistics.lost_by[0], tracker.statistics.lost_by[1]) == (0, 2)


def test_no_timer_runs_while_one_workers_clock_stands(cluster):
    tracker, publisher, first, second = cluster
    first.report(Start(key(1), expected=4), End(key(1)))
    for _ in range(20):
        first.report(elapsed_s=0.2)
    assert tracker.statistics.open_series == 1
    for _ in range(6):
        second.report(elapsed_s=0.2)
        first.report(elapsed_s=0.2)
    [closed] = second.told(Closed)
    for worker in (first, second):
        worker.say(Finished(closed.series_uid))
    assert publisher.last_ledger["reason"] == "end"


@pytest.mark.parametrize("is_dealt_a_frame", [False, True])
def test_the_end_is_taken_for_lost_with_a_worker_unless_that_has_had_a_frame_since(cluster, is_dealt_a_frame):
    tracker, _, first, second = cluster
    first.report(Start(key(1), expected=3), table(0, 1, [0]))
    tracker.lose(second.member)
    again = Played(tracker, 1)
    (again if is_dealt_a_frame else first).report(table(1, 1, [1]))
    for _ in range(20):
        first.report(elapsed_s=0.4)
        again.report(elapsed_s=0.4)
    assert tracker.statistics.open_series == is_dealt_a_frame


def test_a_series_that_opens_in_the_backlog_that_a_worker_died_under_may_lack_frames(cluster):
    tracker, publisher, first, second = cluster
    first.say(InputReport(0, [ConnectionState(has_more=True)], []))
    tracker.lose(second.member)
    for number, is_complete in ((1, False), (2, True)):
        first.report(Start(key(number)), End(key(number)))
        for _ in range(4):
            first.report(elapsed_s=0.4)
        first.say(Finished(first.told(Closed)[-1].series_uid))
        assert (publisher.last_ledger["series"], publisher.last_ledger["complete"]) == (number, is_complete)
