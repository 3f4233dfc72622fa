"""The parts that need no Ray."""

import shutil
import socket
from pathlib import Path

import h5py
import numpy as np
import pytest

from ingestd.analyses.accumulate import Accumulate
from ingestd.analyses.registry import SETTINGS_BY_TYPE
from ingestd.analyses.stats import Stats
from ingestd.cluster.account import Outstanding
from ingestd.cluster.bundle import PackedConfig, UnpackedConfig, with_original_paths
from ingestd.cluster.gathering import Gathering
from ingestd.cluster.link import TOKEN_BYTES, Link, LinkClosedError
from ingestd.config.fields import AnalysisSettings
from ingestd.config.load import load_config
from ingestd.pipeline.outcomes import Label, Origin, Processed, Source, Summarised
from ingestd.pipeline.processing_config import nodes_of
from ingestd.results.encoding import Array
from ingestd.series.ledger import MAX_PAGES, PAGE_FRAMES, ChannelLedger
from ingestd.util.threads import Worker
from tests.harness import TIMEOUT_S
from tests.peers import InBackground

TOKEN = bytes(range(TOKEN_BYTES))
SOURCE, LABEL = Source("0", (1, 3), "<i2"), Label("total", "any", {})


def test_a_link_carries_large_and_small_arrays_and_admits_only_who_has_the_token():
    with socket.create_server(("127.0.0.1", 0)) as server:
        with socket.create_connection(server.getsockname()) as stranger:
            stranger.sendall(bytes(TOKEN_BYTES))
            assert Link.answer(server.accept()[0], TOKEN) is None
        worker = Link.dial(server.getsockname(), TOKEN)
        coordinator = Link.answer(server.accept()[0], TOKEN)
    arrays = [np.arange(size) for size in (0, 5, 3_000_000)] + [np.arange(90_000).reshape(300, 300).T[::2]]
    worker.send(arrays)
    with InBackground(coordinator.receive) as receiving:
        worker.flush(TIMEOUT_S)
        worker.close()
        coordinator.send(["too late"])
    for received, sent in zip(receiving.result, arrays, strict=True):
        np.testing.assert_array_equal(received, sent)
        assert received.flags.writeable
    for link in (coordinator, worker):
        with pytest.raises(LinkClosedError):
            link.receive()


def test_outstanding_frames_are_known_whatever_the_order_of_answers():
    random, held, expected = np.random.default_rng(0), Outstanding(), set()
    for batch in range(400):
        assigned = np.arange(10 * batch, 10 * batch + 10)
        held.assign(assigned)
        expected |= set(assigned.tolist())
        settled = random.choice(sorted(expected), len(expected) if batch % 150 == 0 else 9, replace=False)
        held.settle(settled)
        expected -= set(settled.tolist())
        assert sorted(held.remaining().tolist()) == sorted(expected)


@pytest.mark.parametrize("expected", [None, 10])
@pytest.mark.parametrize("count", [100, (MAX_PAGES + 3) * PAGE_FRAMES], ids=["recent", "folded into ranges"])
def test_forgotten_frames_are_missing_even_at_the_ends(count, expected):
    ledger = ChannelLedger(expected and count)
    ledger.admit(np.arange(count))
    ledger.forget(np.array([count - 1, 0, 8, 7]))
    report = ledger.report(*ledger.span)
    assert report["missing"] == [[0, 0], [7, 8], [count - 1, count - 1]]
    assert (report["received"], report["missing_count"], ledger.arrivals) == (count - 4, 4, count)
    assert not ledger.has_all_expected
    assert ledger.admit(np.array([count - 1, count - 2])) == [1]


def gather(analysis, processed, shares):
    gathering = Gathering(
        "uid", LABEL, SOURCE, analysis(AnalysisSettings(type="any")), merger := Worker("merge")
    )
    gathering.add_batch(
        Processed("uid", 0, Origin(processed), SOURCE, "counts", np.arange(processed), {}, [], [LABEL], 0)
    )
    for frames, *values in shares:
        arrays = [Array(str(index), np.array(one)) for index, one in enumerate(values)]
        gathering.add_share(Summarised("uid", 0, LABEL, SOURCE, arrays, frames, False))
    return merger.submit(lambda: gathering.finish(processed, has_failed=False)).result(30)


def test_a_pixel_that_one_worker_never_saw_valid_keeps_the_others_negative_maximum():
    first = 2, [-8, 0, 0], [-4, np.nan, np.nan], [-3, 0, 0], [2, 0, 0]
    second = 1, [0, -5, 0], [np.nan, -5, np.nan], [0, -5, 0], [0, 1, 0]
    [summary] = gather(Accumulate, 3, [first, second])
    assert (summary.frames, summary.partial, summary.lost_frames) == (3, False, 0)
    expected = [[-8, -5, 0], [-4, -5, np.nan], [-3, -5, 0], [2, 1, 0]]
    np.testing.assert_array_equal([array.values for array in summary.arrays], expected)


def test_shares_that_cannot_be_merged_are_published_apart_as_partial():
    summaries = gather(Stats, 5, [(2, [1]), (3, [2])])
    assert [(one.frames, one.partial, one.lost_frames) for one in summaries] == [(2, True, 0), (3, True, 0)]


def test_a_summary_that_lost_every_share_still_says_so():
    [summary] = gather(Accumulate, 5, [])
    assert (summary.arrays, summary.frames, summary.partial, summary.lost_frames) == ([], 0, True, 5)


@pytest.mark.parametrize(
    "corrections",
    [
        "jungfrau: {pedestal: 'swissfel.h5::/gains', gain: [41, -1.4, -0.1]}",
        "jungfrau: {pedestal: {a: swissfel.h5, b: linked.h5}, gain: linked.h5}, mask: virtual.h5",
        "dark: virtual.h5, flat: 'virtual.h5::/', mask: 'sub/../virtual.h5::/entry'",
    ],
)
def test_a_worker_gets_the_calibration_that_the_files_hold(tmp_path, corrections):
    folder, planes = tmp_path / "calibration", np.random.default_rng(0).uniform(1, 9, (3, 4, 5))
    (folder / "sub").mkdir(parents=True)
    with h5py.File(folder / "swissfel.h5", "w") as file:
        file["gains"], file["pixel_mask"] = planes, np.eye(4, 5)
    with h5py.File(folder / "linked.h5", "w") as file:
        file["gains"] = h5py.ExternalLink("swissfel.h5", "/gains")
    with h5py.File(folder / "virtual.h5", "w") as file:
        layout = h5py.VirtualLayout((4, 5), float)
        layout[:] = h5py.VirtualSource("swissfel.h5", "gains", planes.shape)[1]
        file.create_virtual_dataset("entry/image", layout)
    sockets = "input: {endpoints: 'ipc://@in'}\noutput: {publish: 'ipc://@out'}\n"
    (folder / "ingestd.yaml").write_text(f"{sockets}corrections: {{{corrections}}}")
    packed = PackedConfig(load_config(folder / "ingestd.yaml", SETTINGS_BY_TYPE))
    shutil.rmtree(folder)
    unpacked = UnpackedConfig(packed.bundle)

    for channel in packed.channels:
        expected, found = packed.calibration(channel), unpacked.calibration(channel)
        assert expected.masked.any()
        np.testing.assert_array_equal(found.masked, expected.masked)
        np.testing.assert_array_equal(found.maps(), expected.maps())
    files = [node for node in nodes_of(unpacked.corrections) if isinstance(node, Path)]
    assert files and all(with_original_paths(str(file)).startswith(f"{folder}/") for file in files)
