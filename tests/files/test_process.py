"""`ingestd.process`. tests/live/test_same_bits.py compares it with a daemon."""

import gc
import re
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fabio
import h5py
import hdf5plugin
import numpy as np
import pytest
import yaml

import ingestd
from ingestd.analyses.registry import SETTINGS_BY_TYPE
from ingestd.config.load import load_config
from ingestd.device.context import Device
from ingestd.errors import ConfigError, UserError
from ingestd.files.frames.array import ArrayFrames
from ingestd.files.processing.series import process_series
from ingestd.files.processing.settings import Settings
from ingestd.files.processing.workspace import shared_workspace
from ingestd.pipeline.processing_config import ProcessingConfig
from tests.analyses.azimuthal_reference import write_poni
from tests.analyses.test_own_analysis import ROOT, install_plugin
from tests.files.facility_files import write as write_items
from tests.files.facility_files import write_channels
from tests.harness import DEVICE, IMAGES_AND_STATS, assert_stats, random_frames, valid_pixels, wait_until
from tests.processing import bits_of, corrupt_frames

FRAMES = random_frames((40, 50), "uint16", 200)
ALL_VALID = np.ones(FRAMES.shape, bool)
# These frames go round this ring three times.
SMALL_RING = {"slot_size": "64 KiB", "batch_size": "40 KiB"}


def process(frames, channel=None, **sections):
    return ingestd.process(frames, {"device": DEVICE} | sections, channel=channel)


def write_stack(path, frames=FRAMES, *, detector=True, mask=None):
    with h5py.File(path, "w") as file:
        chunks = (1, *frames.shape[1:])
        file.create_dataset("entry/data/data", data=frames, chunks=chunks, **hdf5plugin.Bitshuffle())
        if detector:
            file["entry/instrument/detector/count_time"] = 0.5
        if mask is not None:
            file["entry/instrument/detector/pixel_mask"] = mask.astype(np.uint32)
    return path


def damage_chunk(path, number, damage):
    with h5py.File(path, "a") as file:
        dataset = file["entry/data/data"].id
        dataset.write_direct_chunk((number, 0, 0), damage(dataset.read_direct_chunk((number, 0, 0))[1]))


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("memory", ["auto", "pinned"])
def test_an_array_gives_results_that_share_no_memory(memory):
    frames, ring = FRAMES.copy(), SMALL_RING | {"memory": memory}
    data = process(frames, analyses=IMAGES_AND_STATS, ring=ring)
    frames[:] = 7
    process(frames, analyses=IMAGES_AND_STATS, ring=ring)

    assert isinstance(data, ingestd.SeriesData)
    np.testing.assert_array_equal(data.result("image")["image"], FRAMES, strict=True)
    assert_stats(data.result("stats"), FRAMES, ALL_VALID)
    assert data.result("stats")["frame"].tolist() == list(range(200))
    assert all(array.flags.owndata and array.flags.writeable for array in data.result("image").values())
    assert [data.ledger[key] for key in ("expected", "processed", "complete", "reason")] == [
        200,
        200,
        True,
        "end",
    ]
    assert (data.channels, data.warnings, data.metadata) == (["0"], [], {})


def test_one_frame_and_no_settings():
    assert_stats(process(FRAMES[3]).result("stats"), FRAMES[3:4], ALL_VALID[:1])


def test_batches_are_no_larger_than_ring_batch_size():
    messages, settings = [], Settings({"ring": {"batch_size": 7 * 4096}})
    process_series(ArrayFrames(FRAMES[:30]), settings, shared_workspace(DEVICE), messages.append)
    assert [len(message.arrays["frame"]) for message in messages[1:-1]] == [7, 7, 7, 7, 2]


@pytest.mark.parametrize("detector", [True, False])
def test_a_detector_group_brings_its_rule_its_mask_and_its_metadata(detector):
    mask = np.eye(40, 50, dtype=bool) if detector else None
    data = process(write_stack("a.h5", detector=detector, mask=mask), ring=SMALL_RING)
    assert_stats(data.result("stats"), FRAMES, valid_pixels(FRAMES) & ~mask if detector else ALL_VALID)
    assert data.metadata == {"source_file": "a.h5"} | ({"count_time": 0.5} if detector else {})


def test_each_channel_of_a_file_has_its_own_frames_mask_and_settings():
    path = write_channels(Path("a_master.h5"), FRAMES.reshape(100, 2, 40, 50))
    np.save("mask.npy", np.eye(40, 50, 3))
    data = process(path, ring=SMALL_RING, corrections={"mask": {"threshold_2": "mask.npy"}})
    assert (data.channels, data.ledger["complete"]) == (["threshold_1", "threshold_2"], True)
    for index, masked in enumerate([np.eye(40, 50), np.eye(40, 50, 1) + np.eye(40, 50, 3)]):
        stats, frames = data.result("stats", f"threshold_{index + 1}"), FRAMES[index::2]
        assert stats["frame"].tolist() == list(range(100))
        assert_stats(stats, frames, valid_pixels(frames) & (masked == 0))

    alone = process(path, "threshold_2", corrections={"mask": {"threshold_2": "mask.npy"}})
    assert (alone.channels, alone.ledger["complete"]) == (["threshold_2"], True)
    np.testing.assert_array_equal(alone.result("stats")["sum"], stats["sum"])
    with pytest.raises(UserError, match="has no channel 'low': choose from threshold_1, threshold_2"):
        process(path, "low")
    np.save("mask.npy", np.eye(50, 40))
    with pytest.raises(UserError, match=r"channel threshold_2: .* it is transposed"):
        process(path, corrections={"mask": {"threshold_2": "mask.npy"}})


def test_choosing_a_channel_gives_no_warning_about_the_others():
    path = write_channels(Path("a_master.h5"), FRAMES[:8].reshape(4, 2, 40, 50))
    analyses = {"stats": {}, "image": {"channels": ["threshold_1", "threshold_2"]}}
    for frames in (path, FRAMES[:2]):
        assert process(frames, "threshold_1", analyses=analyses).warnings == []
    [warning] = process(path, "threshold_1", analyses=analyses | {"image": {"channels": "low"}}).warnings
    assert "lists 'low', which matches no channel" in warning
    assert len(process(FRAMES[:2], "treshold_1", analyses=analyses).warnings) == 2


def test_a_frame_field_of_stored_frames_is_not_blamed_on_its_path():
    data = process(FRAMES[:2], input={"endpoints": "tcp://127.0.0.1:1", "frame_fields": {"i0": "monitor"}})
    assert np.isnan(data.result("stats")["i0"]).all()
    [warning] = data.warnings
    assert warning.startswith("Stored frames have no headers, so the frame field 'i0' is NaN")


@pytest.mark.parametrize(
    ("corrections", "said"),
    [
        ({}, ["mask", "saturation"]),
        ({"stream_mask": False}, ["saturation"]),
        ({"invalid_values": ["max"]}, ["mask"]),
    ],
)
def test_what_the_settings_leave_unused_in_a_file_gets_no_warning(corrections, said):
    items = {
        "entry/data/data": np.ones((2, 4, 5), "u4"),
        "entry/instrument/detector/pixel_mask": np.zeros((3, 3), "u4"),
        "entry/instrument/detector/saturation_value": 65535,
    }
    data = process(write_items(Path("a.h5"), items), corrections=corrections)
    assert [warning.split()[2] for warning in data.warnings] == said


def test_a_damaged_chunk_costs_only_its_channel():
    path = write_channels(Path("a_master.h5"), FRAMES[:8].reshape(4, 2, 40, 50))
    with h5py.File("a_data_000002.h5", "a") as file:
        file["entry/data/data"].id.write_direct_chunk((1, 1, 0, 0), b"damaged")
    data = process(path)
    assert [data.result("stats", name)["frame"].tolist() for name in data.channels] == [
        [0, 1, 2, 3],
        [0, 1, 2],
    ]
    assert data.warnings[0].startswith("Frame 3 of channel threshold_2 is corrupt")


def test_chunks_go_to_the_device_compressed():
    path = write_stack(Path("a.h5"), FRAMES & 3)
    ring = SMALL_RING | {"memory": "pinned"}
    process(path, ring=ring)
    queues = shared_workspace(DEVICE)._buffers.queues
    before = queues.uploaded_bytes
    process(path, ring=ring)
    assert 0 < queues.uploaded_bytes - before < path.stat().st_size < FRAMES.nbytes / 3


def test_damaged_chunks_cost_only_their_frames():
    path = write_stack("a.h5")
    damage_chunk(path, 3, lambda chunk: chunk[:-9])
    damage_chunk(path, 150, lambda chunk: chunk[:7] + b"\1" + chunk[8:])
    data = process(path, ring=SMALL_RING)
    sound = np.delete(FRAMES, [3, 150], axis=0)
    assert_stats(data.result("stats"), sound, valid_pixels(sound))
    assert (corrupt_frames(data), data.ledger["complete"]) == ([3, 150], False)
    late, early = sorted(data.warnings)
    assert early.startswith("Frame 3 is corrupt") and "payload ends" in early
    assert late.startswith("Frame 150 is corrupt") and "the chunk holds" in late


def test_what_the_file_lacks_is_among_the_warnings():
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("data", (5, 40, 50), "u2", chunks=(1, 40, 50))[:3] = FRAMES[:3]
    [warning] = process("a.h5").warnings
    assert "2 of the 5 chunks" in warning


def test_image_files_are_one_series_in_the_order_given():
    names = ["b.cbf", "a.edf", *(f"absent{number}.cbf" for number in range(12)), "c.cbf"]
    frames = FRAMES[:3].astype(np.int32)
    for name, frame in zip(["b.cbf", "a.edf", "c.cbf"], frames, strict=True):
        (fabio.cbfimage.CbfImage if name.endswith("cbf") else fabio.edfimage.EdfImage)(frame).write(name)
    data = process(names, analyses=IMAGES_AND_STATS)
    np.testing.assert_array_equal(data.result("image")["image"], frames)
    assert data.result("image")["frame"].tolist() == [0, 1, 14]
    assert data.metadata == {"source_file": "b.cbf"}
    assert "absent0.cbf" in data.warnings[0]
    assert data.warnings[-1].startswith("2 more frames are corrupt")
    with pytest.raises(UserError, match="these files are 2 series"):
        process(["b.cbf", write_stack("a.h5")])


def test_a_daemons_file_works_has_its_hash_and_is_checked(tmp_path):
    (folder := tmp_path / "elsewhere").mkdir()
    np.save(folder / "mask.npy", np.eye(40, 50))
    sections = {
        "input": {
            "endpoints": "tcp://127.0.0.1:31001",
            "frame_fields": {"i0": "monitor"},
            "when_full": "drop",
        },
        "output": {"publish": "tcp://127.0.0.1:5560"},
        "device": DEVICE,
        "corrections": {"mask": "mask.npy"},
        "http": 8560,
        "cluster": {"workers": 4},
    }
    file = folder / "ingestd.yaml"
    file.write_text(yaml.safe_dump(sections))
    data, daemons = ingestd.process(FRAMES, file), ProcessingConfig(load_config(file, SETTINGS_BY_TYPE))
    stats = data.result("stats")
    assert (stats.header["config"], data.settings, data.analyses) == (
        daemons.name,
        daemons.settings,
        ["stats"],
    )
    assert_stats(stats, FRAMES, ALL_VALID & ~np.eye(40, 50, dtype=bool))
    assert np.isnan([stats["time"], stats["i0"]]).all()

    file.write_text(yaml.safe_dump({key: value for key, value in sections.items() if key != "output"}))
    assert bits_of(ingestd.process(FRAMES, str(file))) == bits_of(data)
    for change, message in [({"http": 5560}, "already in output"), ({"cluster": {"workers": 0}}, "workers")]:
        file.write_text(yaml.safe_dump(sections | change))
        with pytest.raises(ConfigError, match=rf"ingestd\.yaml:\d+: .*{message}"):
            ingestd.process(FRAMES, file)


def test_a_dict_may_hold_paths_tuples_and_numpy_values():
    np.save("mask.npy", np.eye(40, 50))

    def sections(mask, limits, every, center):
        analyses = {"image": {"every": every}, "peaks": {"center": center}}
        return {"corrections": {"mask": mask, "valid_range": limits}, "analyses": analyses}

    plain = process(FRAMES, **sections("mask.npy", [1, 2.5], 9, [20, 25]))
    mixed = sections(Path("mask.npy"), (np.uint8(1), np.float32(2.5)), np.int64(9), np.array([20, 25]))
    assert process(FRAMES, **mixed).results == plain.results


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"analysis": {}}, "^the configuration: analysis: unknown key; did you mean 'analyses'"),
        ({"mask": "a.npy"}, "mask: unknown key; it belongs under 'corrections'"),
        ({"analyses": {"image": {"bin": 0}}}, "^the configuration: analyses.image.bin: must be greater"),
        ({"analyses": {"a": {"type": "stat"}}}, "analyses.a.type: there is no analysis 'stat'; did you mean"),
        ({"corrections": {"mask": Path("a.npy")}}, r"corrections.mask: /.*a\.npy does not exist"),
        ({"corrections": {"mask": np.eye(3)}}, "corrections.mask: an image cannot be given as an array"),
        ("absent.yaml", "absent.yaml"),
        (None, "is a dict or the name of a YAML file, not None"),
    ],
    ids=str,
)
def test_mistakes_in_the_settings_are_named(config, message):
    with pytest.raises(ConfigError, match=message):
        ingestd.process(FRAMES, config)


def test_settings_that_do_not_fit_the_frames_are_an_error():
    np.save("mask.npy", np.eye(50, 40))
    with pytest.raises(UserError, match=r"mask\.npy\) is 50 x 40 but the frames are 40 x 50.*transposed"):
        process(FRAMES, corrections={"mask": "mask.npy"})
    assert process(FRAMES.transpose(0, 2, 1), corrections={"mask": "mask.npy"}).ledger["complete"]


def test_the_channel_is_the_one_that_the_settings_name():
    np.save("mask.npy", np.eye(40, 50))
    one, several = {"mask": {"low": "mask.npy"}}, {"mask": {"low": "mask.npy"}, "dark": {"high": "mask.npy"}}
    for data in (process(FRAMES, corrections=one), process(FRAMES, "low", corrections=several)):
        assert data.channels == ["low"]
        assert (data.result("stats")["valid"] == 1960).all()
    with pytest.raises(ConfigError, match="several channels: choose one of 'high', 'low' with --channel"):
        process(FRAMES, corrections=several)
    with pytest.raises(ConfigError, match="no analysis runs on channel 'hihg': choose one of 'high'"):
        process(FRAMES, "hihg", analyses={"stats": {"channels": "high"}})
    assert process(FRAMES[0], analyses={"peaks": {"center": {"only": [1, 2]}}}).channels == ["only"]


def test_files_that_change_between_calls_are_read_again(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(site := install_plugin(tmp_path))
    # This copy is imported in the place of any other, and is forgotten after the test.
    monkeypatch.setitem(sys.modules, "ingestd_projection", None)
    del sys.modules["ingestd_projection"]
    source, ones = site / "ingestd_projection/projection.cl", np.ones((1, 4, 6), np.uint16)
    regions = {"regions": {"regions": {"a": {"weights": "weights.npy"}}}, "projection": {}}
    for weight in (1, 2):
        np.save("weights.npy", weight * ones[0])
        assert process(ones, analyses=regions).result("regions")["sum"].item() == 24 * weight
    source.write_text("#error it was edited\n")
    with pytest.raises(ConfigError, match="it was edited"):
        process(ones, analyses=regions)


def test_calls_from_several_threads_get_their_own_results():
    def total(count):
        return process(FRAMES[:count], analyses={"accumulate": {}}).summary("accumulate")["sum"]

    counts = [200, 1, 50, 3, 120, 7]
    with ThreadPoolExecutor(len(counts)) as pool:
        for count, image in zip(counts, pool.map(total, counts), strict=True):
            np.testing.assert_array_equal(image, FRAMES[:count].sum(axis=0))


def test_repeated_calls_prepare_once_and_leave_neither_threads_nor_device_memory(monkeypatch):
    path, buffers, allocate = write_stack("a.h5"), [object()], Device.allocate

    def noted(device, size_bytes):
        # PyOpenCL's buffers take no weak references, so each is held here, and its count tells who else does.
        buffers.append(allocate(device, size_bytes))
        return buffers[-1]

    def buffers_in_use():
        unused, *counts = (sys.getrefcount(one) for one in buffers)
        return sum(count > unused for count in counts)

    def give_up(frames_done):
        if frames_done:
            raise KeyboardInterrupt

    monkeypatch.setattr(Device, "allocate", noted)
    analyses = {"accumulate": {}, "azimuthal": {"poni": write_poni(Path("a.poni"), (40, 50))}}
    workspace = shared_workspace(DEVICE)
    workspace.release()
    threads = threading.active_count()
    gc.disable()
    try:
        first = process(path, analyses=analyses, ring=SMALL_RING)
        plans = list(map(weakref.ref, workspace.steps.values()))
        process(path, analyses=analyses, ring=SMALL_RING)
        assert [plan() for plan in plans] == list(workspace.steps.values()) != []
        assert buffers_in_use()
        for count in (1, 200, 1, 200):
            process(FRAMES[:count], analyses=analyses, ring=SMALL_RING if count == 1 else {})
        workspace.release()
        wait_until(lambda: not buffers_in_use(), "the device's memory to be freed", 10)
    finally:
        gc.enable()

    with pytest.raises(KeyboardInterrupt):
        settings = Settings({"analyses": analyses, "ring": SMALL_RING})
        process_series(ArrayFrames(FRAMES), settings, workspace, lambda _: None, give_up)
    wait_until(lambda: threading.active_count() <= threads, "the threads to end", 10)
    assert bits_of(process(path, analyses=analyses, ring=SMALL_RING)) == bits_of(first)


def test_the_documented_example_runs(capsys):
    guide = (ROOT / "docs/how-to/process.md").read_text()
    [code] = (one for one in re.findall(r"```python\n(.*?)```", guide, re.DOTALL) if "ingestd.process" in one)
    exec(code, {})
    assert capsys.readouterr().out == "(100,) (64, 64)\n"


CALLER = """
import gc, logging, os, signal, sys
sys.modules["hdf5plugin"] = None

def state():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)]
    return handlers, gc.get_threshold(), sys.getswitchinterval(), logging.root.handlers[:], logging.root.level

before = state()
import ingestd
assert "numpy" not in sys.modules
config = {"device": sys.argv[1], "analyses": {"stats": {}, "azimuthal": {"poni": "a.poni"}}}
print(ingestd.process("a.h5", config).result("stats")["sum"].sum(), flush=True)
assert state() == before, (state(), before)
assert not {"ingestd.live", "ingestd.output", "ingestd.service"} & sys.modules.keys()
if os.fork() == 0:
    try:
        ingestd.process("a.h5", config)
    except ingestd.errors.UserError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
"""


def test_the_callers_process_is_left_as_it_was_and_needs_no_hdf5plugin():
    write_stack("a.h5", detector=False)
    write_poni(Path("a.poni"), (40, 50))
    total, in_a_fork = subprocess.check_output([sys.executable, "-c", CALLER, DEVICE], text=True).splitlines()
    assert int(total) == FRAMES.sum()
    assert "does not work in a fork" in in_a_fork
