"""Edits to a running daemon's configuration and files."""

import itertools
import os
import shutil
import signal
import threading
from pathlib import Path

import h5py
import numpy as np
import pytest
import yaml

from ingestd.simulator.streams import make_stream
from tests.commands import Command
from tests.harness import Daemon
from tests.soak import resident_mib

SHAPE = (33, 47)
FRAMES = np.random.default_rng(0).poisson(3, (7, *SHAPE)).astype(np.uint16)
NO_MASK = np.zeros(SHAPE, bool)
STATS = {"stats": {"type": "stats"}}
TOTAL = {"total": {"type": "accumulate"}}
KERNEL = "kernel void mark(BATCH, global uint *marks) { marks[get_global_id(1)] = %s; }"
OWN = {"own": {"type": "kernel", "file": "own.cl", "outputs": {"marks": {}}}}


def mask_of_rows(count):
    mask = NO_MASK.copy()
    mask[:count] = True
    return mask


def unmasked(numbers, mask):
    return FRAMES[np.asarray(numbers) % len(FRAMES)].astype(np.int64) * ~mask


def write_config(daemon, **sections):
    daemon.config_file.write_text(yaml.safe_dump(daemon.config | sections, sort_keys=False))


def after_reload(daemon, cause):
    """The status once `cause` has led to a reload."""
    before = daemon.status()["last_reload"]
    cause()
    return daemon.status(lambda status: status["last_reload"] != before)


def reload(daemon, **sections):
    write_config(daemon, **sections)
    return after_reload(daemon, lambda: daemon.process.send_signal(signal.SIGHUP))


def applied(status):
    assert status["last_reload"]["outcome"] == "applied", status["last_reload"]
    return status["config"]


def send_and_wait(daemon, stream, numbers):
    processed = daemon.status()["counters"]["processed"]
    daemon.send(map(stream.image, numbers))
    daemon.wait_for_counter("processed", processed + len(numbers))


@pytest.fixture(scope="module")
def shared_daemon(tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("reload"), analyses=STATS) as running:
        yield running


@pytest.fixture
def daemon(shared_daemon):
    reload(shared_daemon)
    return shared_daemon


@pytest.fixture
def stream(series_numbers):
    return make_stream("dectris-v2", FRAMES, series=next(series_numbers), count=12)


def test_under_a_running_stream_no_frame_is_lost_and_each_result_suits_its_config(daemon, series_numbers):
    stream = make_stream("dectris-v1", FRAMES, series=next(series_numbers), count=0)
    stop, sent = threading.Event(), []

    def send():
        daemon.send([stream.start()])
        for number in itertools.takewhile(lambda _: not stop.wait(0.002), itertools.count()):
            daemon.send([stream.image(number)])
            sent.append(number)
        daemon.send([stream.end()])

    def let_frames_pass():
        daemon.wait_for_counter("processed", daemon.status()["counters"]["processed"] + 20)

    masks = {daemon.status()["config"]: NO_MASK}
    sender = threading.Thread(target=send)
    sender.start()
    try:
        for rows in (1, 2, 3, 4):
            let_frames_pass()
            np.save(daemon.folder / "mask.npy", mask_of_rows(rows))
            status = reload(daemon, corrections={"mask": "mask.npy"}, analyses=STATS | TOTAL)
            masks[applied(status)] = mask_of_rows(rows)
        let_frames_pass()
    finally:
        stop.set()
        sender.join()
    outcome = daemon.next_outcome()

    assert outcome.counts("processed", "dropped", "missing_count") == (len(sent), 0, 0)
    assert outcome.result("stats")["frame"].tolist() == sent
    frames_of = {config: [] for config in masks}
    for header, arrays in outcome.results["stats"]:
        frames_of[header["config"]] += arrays["frame"].tolist()
        expected = unmasked(arrays["frame"], masks[header["config"]]).sum(axis=(1, 2))
        np.testing.assert_array_equal(arrays["sum"], expected)
    assert [number for numbers in frames_of.values() for number in numbers] == sent
    assert [header["config"] for header, _ in outcome.summaries["total"]] == list(masks)[1:]
    for header, arrays in outcome.summaries["total"]:
        numbers = frames_of[header["config"]]
        assert (header["frames"], header["partial"]) == (len(numbers), True)
        np.testing.assert_array_equal(arrays["sum"], unmasked(numbers, masks[header["config"]]).sum(axis=0))


def scan_analyses(moved_to):
    boxes = {"fixed": [0, 10], "moved": [moved_to, moved_to + 5]}
    regions = {name: {"rect": {"rows": rows, "columns": [0, 47]}} for name, rows in boxes.items()}
    steady = {"type": "regions", "scan": [3, 4], "regions": {"fixed": regions["fixed"]}}
    return STATS | TOTAL | {"steady": steady, "edited": steady | {"regions": regions}}


def check_that_a_reload_splits_only_what_changed(daemon, series):
    stream = make_stream("dectris-v2", FRAMES, series=series, count=12)
    configs = [applied(reload(daemon, analyses=scan_analyses(10)))]
    daemon.send([stream.start()])
    send_and_wait(daemon, stream, range(5))
    configs.append(applied(reload(daemon, analyses=scan_analyses(20))))
    outcome = daemon.run([*map(stream.image, range(5, 12)), stream.end()])

    def facts(name):
        return [
            (header["config"], header["frames"], header["partial"]) for header, _ in outcome.summaries[name]
        ]

    assert facts("total") == facts("steady") == [(configs[1], 12, False)]
    assert facts("edited") == [(configs[0], 5, True), (configs[1], 7, True)]
    pixels = unmasked(range(12), NO_MASK)
    np.testing.assert_array_equal(outcome.summary("total")["sum"], pixels.sum(axis=0))
    np.testing.assert_array_equal(outcome.summary("steady")["sum"].ravel(), pixels[:, :10].sum(axis=(1, 2)))
    for name, versions in {"stats": 1, "steady": 1, "edited": 2}.items():
        headers = [header for header, _ in outcome.results[name]]
        assert {header["config"] for header in headers} == set(configs)
        assert len({header["analysis_config"] for header in headers}) == versions


def test_moving_a_region_leaves_the_other_analyses_whole(daemon, series_numbers):
    check_that_a_reload_splits_only_what_changed(daemon, next(series_numbers))


def test_an_endless_series_does_not_keep_the_calibration_of_each_reload(start_daemon, tmp_path):
    frames = np.ones((1, 1500, 1500), np.uint16)
    np.save(tmp_path / "dark.npy", np.zeros(frames.shape[1:], np.float32))
    daemon = start_daemon(analyses=STATS, corrections={"dark": "dark.npy"})
    stream, resident = make_stream("dectris-v2", frames, count=100), []
    daemon.send([stream.start()])
    for number in range(24):
        applied(reload(daemon, analyses=STATS | {"image": {"every": 1000 + number, "bin": 100}}))
        send_and_wait(daemon, stream, [number])
        resident.append(resident_mib(daemon))
    # Each would keep 11 MiB.
    assert min(resident[-4:]) - max(resident[4:8]) < 60


def test_an_edited_kernel_takes_over_and_a_broken_one_does_not(daemon, stream):
    kernel = daemon.folder / "own.cl"
    daemon.send([stream.start()])
    for first, value in ((0, "1"), (4, "2"), (8, "no_such_name")):
        kernel.write_text(KERNEL % value)
        last_reload = reload(daemon, analyses=OWN)["last_reload"]
        send_and_wait(daemon, stream, range(first, first + 4))
    assert "no_such_name" in last_reload["error"]
    assert daemon.run([stream.end()]).result("own")["marks"].tolist() == [1] * 4 + [2] * 8


@pytest.mark.parametrize("frames_before", [0, 5])
def test_a_mask_that_does_not_fit_the_open_series_is_refused_until_it_closes(daemon, stream, frames_before):
    daemon.send([stream.start()])
    daemon.status(lambda status: status["open_series"])
    send_and_wait(daemon, stream, range(frames_before))
    # An earlier reload must not make the daemon forget the series' shape.
    in_force = applied(reload(daemon, analyses=STATS | TOTAL))
    np.save(daemon.folder / "other.npy", np.zeros((10, 20), np.uint8))

    status = reload(daemon, corrections={"mask": "other.npy"})
    assert (status["config"], status["last_reload"]["outcome"]) == (in_force, "refused")
    assert f"running series {stream.series}" in status["last_reload"]["error"]
    assert "other.npy" in status["last_reload"]["error"]
    outcome = daemon.run([*map(stream.image, range(frames_before, 12)), stream.end()])
    assert outcome.counts("complete", "processed") == (True, 12)
    applied(reload(daemon, corrections={"mask": "other.npy"}))


def test_a_reload_rescues_a_series_that_the_old_mask_does_not_fit(daemon, stream):
    np.save(daemon.folder / "mask.npy", np.zeros((10, 20), np.uint8))
    applied(reload(daemon, corrections={"mask": "mask.npy"}))
    dropped = daemon.status()["counters"]["dropped"]
    daemon.send([stream.start(), *map(stream.image, range(5))])
    daemon.wait_for_counter("dropped", dropped + 5)
    applied(reload(daemon))
    outcome = daemon.run([*map(stream.image, range(5, 12)), stream.end()])
    assert outcome.counts("processed", "failed") == (7, [[0, 4]])


def test_bad_edits_are_refused_and_an_idle_one_splits_no_summary(daemon, stream):
    in_force = applied(reload(daemon, analyses=TOTAL))
    daemon.send([stream.start()])
    send_and_wait(daemon, stream, range(6))
    (daemon.folder / "empty.npy").touch()
    for sections, cause in (
        ({"analyses": {"iq": {"type": "azimutal"}}}, "did you mean 'azimuthal'"),
        ({"corrections": {"dark": "absent.edf"}}, "absent.edf does not exist"),
        ({"corrections": {"mask": "empty.npy"}}, "the file is empty"),
    ):
        status = reload(daemon, **sections)
        assert (status["config"], status["last_reload"]["outcome"]) == (in_force, "refused")
        assert cause in status["last_reload"]["error"]
        assert cause in daemon.log
    daemon.config_file.unlink()
    status = after_reload(daemon, lambda: daemon.process.send_signal(signal.SIGHUP))
    assert status["last_reload"]["outcome"] == "refused"
    assert reload(daemon, analyses=TOTAL)["last_reload"]["outcome"] == "unchanged"

    [(header, _)] = daemon.run([*map(stream.image, range(6, 12)), stream.end()]).summaries["total"]
    assert (header["config"], header["frames"], header["partial"]) == (in_force, 12, False)


def test_other_keys_are_named_as_needing_a_restart(daemon):
    others = {"ring": daemon.config["ring"] | {"slots": 20}, "shutdown_timeout": 9}
    status = reload(daemon, analyses=TOTAL, **others)
    applied(status)
    assert status["last_reload"]["needs_restart"] == ["ring.slots", "shutdown_timeout"]
    assert status["ring"]["slots"] == 8
    assert "a restart is needed to change ring.slots, shutdown_timeout" in daemon.log
    assert reload(daemon, **others)["last_reload"]["needs_restart"] == ["ring.slots", "shutdown_timeout"]
    assert reload(daemon)["last_reload"]["needs_restart"] == []


def test_old_settings_give_their_memory_back(daemon):
    def resident_bytes():
        pages = Path(f"/proc/{daemon.process.pid}/statm").read_text().split()[1]
        return int(pages) * os.sysconf("SC_PAGESIZE")

    sizes = []
    for every in range(1, 13):
        # Each takes over 60 MiB for its results.
        applied(reload(daemon, analyses={"image": {"every": every}}))
        sizes.append(resident_bytes())
    assert min(sizes[-3:]) - max(sizes[:3]) < 100 << 20


def test_watch_sees_behind_links_and_waits_for_a_linked_file(start_daemon, tmp_path, stream):
    def write_mask(name, rows):
        with h5py.File(tmp_path / "new.h5", "w") as file:
            file["mask"] = mask_of_rows(rows)
        (tmp_path / "new.h5").replace(tmp_path / name)

    def valid_pixels():
        nonlocal stream
        stream = stream.next_series()
        [count] = set(daemon.run(stream.messages()).result("stats")["valid"])
        return count

    write_mask("first.h5", 1)
    with h5py.File(tmp_path / "master.h5", "w") as file:
        file["linked"] = h5py.ExternalLink("first.h5", "/mask")
        layout = h5py.VirtualLayout(SHAPE, bool)
        layout[:] = h5py.VirtualSource("late.h5", "mask", SHAPE)
        file.create_virtual_dataset("virtual", layout)
    daemon = start_daemon(reload="watch", analyses=STATS, corrections={"mask": "master.h5::/linked"})
    applied(after_reload(daemon, lambda: write_mask("first.h5", 2)))
    assert valid_pixels() == (~mask_of_rows(2)).sum()

    status = after_reload(daemon, lambda: write_config(daemon, corrections={"mask": "master.h5::/virtual"}))
    assert "cannot open late.h5" in status["last_reload"]["error"]
    applied(after_reload(daemon, lambda: write_mask("late.h5", 3)))
    assert valid_pixels() == (~mask_of_rows(3)).sum()


def test_watch_follows_editors_and_files_that_come_late(start_daemon, tmp_path, stream):
    np.save(tmp_path / "mask.npy", NO_MASK)
    daemon = start_daemon(reload="watch", analyses=STATS, corrections={"mask": "mask.npy"})

    def valid_pixels():
        nonlocal stream
        stream = stream.next_series()
        [count] = set(daemon.run(stream.messages()).result("stats")["valid"])
        return count

    def write_in_steps():
        np.save(tmp_path / "whole.npy", mask_of_rows(1))
        with (tmp_path / "mask.npy").open("wb", buffering=0) as file:
            for piece in np.array_split(np.fromfile(tmp_path / "whole.npy", np.uint8), 8):
                file.write(piece.tobytes())
                threading.Event().wait(0.08)  # a slow writer, seen by several polls

    def rename_over_with_the_same_size_and_time():
        np.save(tmp_path / "new.npy", mask_of_rows(2))
        shutil.copystat(tmp_path / "mask.npy", tmp_path / "new.npy")
        (tmp_path / "new.npy").rename(tmp_path / "mask.npy")

    for rows, edit in enumerate((write_in_steps, rename_over_with_the_same_size_and_time), start=1):
        status = after_reload(daemon, edit)
        assert (status["last_reload"]["number"], status["last_reload"]["outcome"]) == (rows, "applied")
        assert valid_pixels() == (~mask_of_rows(rows)).sum()

    status = after_reload(daemon, lambda: write_config(daemon, corrections={"mask": "late.npy"}))
    assert "late.npy does not exist" in status["last_reload"]["error"]
    applied(after_reload(daemon, lambda: np.save(tmp_path / "late.npy", mask_of_rows(3))))
    assert valid_pixels() == (~mask_of_rows(3)).sum()


def test_save_keeps_the_settings_of_one_series_apart(daemon, stream, tmp_path):
    first = applied(reload(daemon, analyses=STATS | TOTAL | {"image": {"every": 2}, "gone": STATS["stats"]}))
    np.save(daemon.folder / "mask.npy", mask_of_rows(5))
    readers = daemon.status()["readers"]["publish"]
    with Command("save", daemon.output["publish"], tmp_path, "--series=1") as save:
        daemon.status(lambda status: status["readers"]["publish"] > readers)
        daemon.send([stream.start()])
        send_and_wait(daemon, stream, range(5))
        analyses = STATS | TOTAL | {"image": {"every": 3, "bin": 2}, "new": STATS["stats"]}
        second = applied(reload(daemon, analyses=analyses, corrections={"mask": "mask.npy"}))
        daemon.run([*map(stream.image, range(5, 12)), stream.end()])
        assert "lacks" not in save.finish()[1]

    with h5py.File(next(tmp_path.glob("*.nxs"))) as file:
        entry = file["entry"]
        assert entry["saving/complete"][()]
        assert list(entry["configurations"].asstr()) == [first, second]
        for group, config, numbers, mask in (
            ("threshold_1", first, range(5), NO_MASK),
            ("threshold_1-2", second, range(5, 12), mask_of_rows(5)),
        ):
            stats, total = entry[f"results/stats/{group}"], entry[f"summaries/total/{group}"]
            assert stats.attrs["config"] == total.attrs["config"] == config
            assert (total.attrs["partial"], total.attrs["frames"]) == ("true", str(len(numbers)))
            np.testing.assert_array_equal(stats["sum"], unmasked(numbers, mask).sum(axis=(1, 2)))
            np.testing.assert_array_equal(total["sum"], unmasked(numbers, mask).sum(axis=0))
        assert entry["results/image/threshold_1/image"].shape == (3, *SHAPE)
        assert entry["results/image/threshold_1-2/image"].shape == (2, 17, 24)
        assert entry["results/gone/threshold_1/frame"][()].tolist() == list(range(5))
        assert entry["results/new/threshold_1/frame"][()].tolist() == list(range(5, 12))
