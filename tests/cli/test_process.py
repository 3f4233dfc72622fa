"""`ingestd process`."""

import gzip
import signal
import subprocess
import sys
from pathlib import Path

import fabio
import h5py
import hdf5plugin
import numpy as np
import pytest
import yaml

import ingestd
from ingestd.simulator.compress import compress
from tests.commands import Command, refusal
from tests.files.test_process import FRAMES, damage_chunk, write_stack
from tests.harness import DEVICE, IMAGES_AND_STATS, wait_until
from tests.processing import bits_of, corrupt_frames


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def configuration(**sections):
    Path("ingestd.yaml").write_text(yaml.safe_dump({"device": DEVICE} | sections))
    return "ingestd.yaml"


def write_blank_frames(path, count, shape):
    """A small file that stands for many pixels."""
    chunk = compress(np.zeros(shape, np.uint16), "bslz4")
    with h5py.File(path, "w") as file:
        options = {"chunks": (1, *shape), **hdf5plugin.Bitshuffle()}
        dataset = file.create_dataset("data", (count, *shape), np.uint16, **options)
        for number in range(count):
            dataset.id.write_direct_chunk((number, 0, 0), chunk)
    return path


def written():
    return sorted(file.name for file in Path("out").iterdir())


def test_each_series_gets_a_file_and_none_is_overwritten():
    np.save("mask.npy", np.eye(40, 50))
    masks = dict.fromkeys(("low", "high"), "mask.npy")
    config = configuration(analyses=IMAGES_AND_STATS | {"accumulate": {}}, corrections={"mask": masks})
    for name, frame in (("x.1.cbf", FRAMES[0]), ("a.cbf", FRAMES[1])):
        fabio.cbfimage.CbfImage(frame.astype(np.int32)).write(name)
    Path("x.1.cbf.gz").write_bytes(gzip.compress(Path("x.1.cbf").read_bytes()))
    Path("out").mkdir()
    Path("out/run.nxs").write_text("an earlier result")
    named = f"{write_stack('scan', FRAMES[:5])}::/entry/data/data"
    files = ["x.1.cbf.gz", write_stack("run.h5"), "a.cbf", named]

    with Command("process", config, *files, "--output", "out", "--channel", "high") as command:
        _, errors = command.finish()
    assert written() == ["run-2.nxs", "run.nxs", "scan.nxs", "x.1.nxs"]
    assert Path("out/run.nxs").read_text() == "an earlier result"
    assert "Processed 200 frames" in errors and "Wrote out/run-2.nxs\n" in errors
    for name, given in (("run-2", "run.h5"), ("scan", named), ("x.1", ["x.1.cbf.gz", "a.cbf"])):
        saved, direct = ingestd.open(f"out/{name}.nxs"), ingestd.process(given, config, channel="high")
        assert bits_of(saved) == bits_of(direct)
        assert (saved.ledger, saved.warnings, saved.channels) == (direct.ledger, [], ["high"])
        assert (saved.settings, saved.metadata) == (direct.settings, direct.metadata)


def test_bad_files_are_reported_and_the_rest_go_on():
    np.save("mask.npy", np.eye(40, 50))
    Path("short.h5").write_bytes(write_stack(Path("whole.h5")).read_bytes()[:5000])
    Path("notes.txt").write_text("no image")
    damage_chunk(write_stack("damaged.h5"), 7, lambda chunk: chunk[:-9])
    write_stack("other.h5", FRAMES[:, :30])
    files = ["absent.h5", "short.h5", "other.h5", "notes.txt", "damaged.h5", "whole.h5"]

    config = configuration(corrections={"mask": "mask.npy"})
    with Command("process", config, *files, "--output", "out") as command:
        _, errors = command.finish(1)
    assert written() == ["damaged.nxs", "whole.nxs"]
    assert [name for name in files if f"{name} is not processed: " in errors] == files[:4]
    assert "is 40 x 50 but the frames are 30 x 50" in errors
    assert "warning: damaged.h5: Frame 7 is corrupt" in errors
    assert errors.endswith("5 of 6 series failed, or lack results\n")
    assert corrupt_frames(ingestd.open("out/damaged.nxs")) == [7]
    assert ingestd.open("out/whole.nxs").ledger["complete"]


def test_a_folder_that_cannot_be_made_is_refused_at_once():
    Path("out").touch()
    assert "cannot write in out" in refusal(
        "process", configuration(), write_stack("a.h5"), "--output", "out"
    )


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_only_the_finished_files(number):
    write_blank_frames("part.h5", 200, (1024, 1024))
    with h5py.File("long.h5", "w") as file:
        for part in range(1, 501):
            file[f"entry/data/data_{part:06}"] = h5py.ExternalLink("part.h5", "data")
    files = [write_stack("first.h5"), "long.h5", "first.h5"]
    with Command("process", configuration(), *files, "--output", "out") as command:
        wait_until(lambda: list(Path("out").glob(".long.nxs.*")), "the second series to begin")
        command.send_signal(number)
        assert "wrote nothing for long.h5" in command.finish(130)[1]
    assert written() == ["first.nxs"]


def test_memory_does_not_grow_with_a_files_length():
    """The longer file has 240 MiB more pixels, and as many more results."""
    config = configuration(analyses={"image": {}}, ring={"slot_size": "1 MiB", "batch_size": "2 MiB"})
    files = [write_blank_frames(f"{count}.h5", count, (512, 512)) for count in (80, 560)]
    # The command runs in a process that reports its peak after each file. Compiling, which takes more memory
    # than all else, comes with the first run of the short file, and the peak is reset after it.
    program = f"""
import re
from pathlib import Path
from ingestd.cli.main import app
for file in {[files[0], *files]}:
    Path("/proc/self/clear_refs").write_text("5")
    app(["process", "{config}", file, "--output", "out"], standalone_mode=False)
    print(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])
"""
    _, short_kib, long_kib = map(int, subprocess.check_output([sys.executable, "-c", program]).split())
    assert Path("out/560.nxs").stat().st_size > 280 << 20
    assert long_kib - short_kib < 40 << 10
