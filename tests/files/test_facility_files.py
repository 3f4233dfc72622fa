"""Frames, masks and metadata are found in HDF5 files as facilities write them."""

from pathlib import Path

import h5py
import numpy as np
import pytest
from h5py import ExternalLink, SoftLink

from ingestd.errors import UserError
from ingestd.files.frames.hdf5 import Hdf5Frames
from ingestd.formats.events import Codec
from tests.files.facility_files import virtual, write, write_channels
from tests.files.test_frames import BSLZ4, FRAMES, read_all
from tests.files.test_frames import write as write_stack

DATA, DETECTOR = "entry/data/data", "entry/instrument/detector"
CUTOFF = "countrate_correction_count_cutoff"
MASK = np.eye(30, 41, dtype="u4")
OTHER = FRAMES[:2] + 50


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def opened(items, named=""):
    """A closed source, with all its images as `images`."""
    with Hdf5Frames(f"{write('a.h5', items)}::{named}") as source:
        source.images = read_all(source)[1]
    return source


@pytest.mark.parametrize(
    "items",
    [
        {"s/p/x": FRAMES, "/@default": "s", "s@default": "p", "s/p@signal": "x", DATA: OTHER},
        {"entry/p/x": FRAMES, "entry/p@NX_class": "NXdata", "entry/p@signal": np.array([b"x"]), DATA: OTHER},
        {"entry/p/x": FRAMES, "entry/p@NX_class": "NXdata", "entry/p/x@signal": 1, DATA: OTHER},
        {DATA: FRAMES, "entry/data@signal": "data", "entry/data/data_000001": OTHER},
        {
            "entry/data/data_000001": FRAMES[:5],
            "entry/data/data_000002": FRAMES[5:],
            "entry/data@signal": "data_000001",
        },
        {"entry/data/data_000001": FRAMES, "entry/data@signal": "data"},
        {"entry/data/i0": [1.0, 2.0], "entry/data@signal": "i0", "entry/camera": FRAMES},
        {DATA: MASK, f"{DATA}@interpretation": "spectrum", "entry/data@signal": "data", "camera": FRAMES},
        {"camera": FRAMES, "pixel_mask": MASK[None], "flatfield": MASK[None], "alias": SoftLink("/camera")},
        {DATA: FRAMES, "entry/data@axes": 5, "entry/data@channel_indices": [0, 1]},
        {"camera": FRAMES.astype("f8"), "loop": SoftLink("/")},
    ],
    ids=lambda items: " ".join(items),
)
def test_the_signal_outranks_guesses(items):
    source = opened(items)
    np.testing.assert_array_equal(source.images, FRAMES)
    assert source.warnings == []


def test_the_scans_beside_the_default_one_are_not_passed_over_in_silence():
    items = {"1.1/p/x": OTHER, "2.1/p/x": FRAMES, "/@default": "2.1"}
    for scan in ("1.1", "2.1"):
        items |= {f"{scan}@NX_class": "NXentry", f"{scan}@default": "p", f"{scan}/p@signal": "x"}
    [warning] = opened(items).warnings
    assert "/2.1/p/x" in warning
    assert "a.h5::/1.1" in warning
    named = opened(items, "/1.1")
    np.testing.assert_array_equal(named.images, OTHER)
    assert named.warnings == []


def test_a_single_image():
    for items in ({DATA: FRAMES[0], "other": MASK}, {"image": FRAMES[0], f"{DETECTOR}/pixel_mask": MASK}):
        np.testing.assert_array_equal(opened(items).images, FRAMES[:1])
    source = opened({DATA: FRAMES[0], "entry/data@signal": "data", "stack": FRAMES})
    np.testing.assert_array_equal(source.images, FRAMES[:1])
    assert "name a.h5::/stack" in source.warnings[0]


def test_bliss_links_to_scans_with_several_detectors():
    write("lima.h5", {"entry_0000/measurement/data": FRAMES})
    scan = {"1.1@NX_class": "NXentry", "1.1/instrument@NX_class": "NXinstrument"}
    for name, data, mask in [
        ("diode", np.ones(12), None),
        (
            "eiger",
            virtual(FRAMES.shape, "u2", ("lima.h5", "entry_0000/measurement/data", FRAMES.shape)),
            MASK,
        ),
    ]:
        scan |= {f"1.1/instrument/{name}/data": data, f"1.1/instrument/{name}@NX_class": "NXdetector"}
        scan |= {f"1.1/measurement/{name}_alias": SoftLink(f"/1.1/instrument/{name}/data")}
        scan |= {} if mask is None else {f"1.1/instrument/{name}/pixel_mask": mask}
    write("scan.h5", scan)
    sample = {"first": ExternalLink("scan.h5", "/1.1")}
    for named in ("", "first", "first/measurement/eiger_alias"):
        source = opened(sample, named)
        np.testing.assert_array_equal(source.images, FRAMES)
        np.testing.assert_array_equal(source.mask, MASK)
        assert source.warnings == []
    [warning] = opened(sample | {"second": ExternalLink("gone.h5", "/2.1")}).warnings
    assert "cannot open gone.h5" in warning


@pytest.mark.parametrize(
    ("items", "message"),
    [
        ({"scan": ExternalLink("gone.h5", "/1.1")}, r"cannot open gone\.h5, which a\.h5::/scan links to"),
        ({DATA: ExternalLink("gone.h5", "/d"), "darks": OTHER}, r"cannot open gone\.h5"),
        ({DATA: ExternalLink("b.h5", "/next"), "darks": OTHER}, r"gone\.h5, which .*b\.h5::/next links to"),
        ({DATA: ExternalLink("b.h5", "/none")}, r"b\.h5 has no /none, which"),
        ({DATA: ExternalLink("text.h5", "/d")}, r"cannot open text\.h5, .*signature"),
        (
            {
                "entry/p/x": SoftLink("/no"),
                "entry@default": "p",
                "/@default": "entry",
                "entry/p@signal": "x",
                DATA: OTHER,
            },
            "links to /no",
        ),
        ({DATA: SoftLink(f"/{DATA}")}, "leads back to itself"),
        (
            {DATA: virtual(FRAMES.shape, "u2", ("b.h5", "short", FRAMES.shape))},
            r"b\.h5::short has shape \(2, ",
        ),
    ],
)
def test_what_is_absent_is_named_and_nothing_takes_its_place(items, message):
    write("b.h5", {"next": ExternalLink("gone.h5", "/d"), "short": OTHER})
    Path("text.h5").write_text("not HDF5")
    with pytest.raises(UserError, match=message):
        opened(items)


def test_parts_of_a_virtual_dataset_without_a_source_are_a_warning():
    write("b.h5", {"d": FRAMES[:10]})
    [warning] = opened({DATA: virtual(FRAMES.shape, "u2", ("b.h5", "d", (10, 30, 41)))}).warnings
    assert warning.startswith("2460 of the 14760 values")


def test_a_source_that_a_pattern_names_is_missed():
    """Two writers take turns, a frame a file, so HDF5 would go on past a file that one of them lacks."""
    unlimited, shape = h5py.h5s.UNLIMITED, (1, 30, 41)
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    space = h5py.h5s.create_simple(shape, (unlimited, 30, 41))
    for writer in (0, 1):
        space.select_hyperslab((writer, 0, 0), (unlimited, 1, 1), (2, 1, 1), shape)
        properties.set_virtual(space, b"w%d_%%b.h5" % writer, b"d", h5py.h5s.create_simple(shape))
    for number, frame in enumerate(FRAMES):
        write(f"w{number % 2}_{number // 2}.h5", {"d": frame[None]})
    with h5py.File("a.h5", "w") as file:
        h5py.h5d.create(file.id, b"frames", h5py.h5t.STD_U16LE, space, properties)
    with Hdf5Frames("a.h5") as source:
        np.testing.assert_array_equal(read_all(source)[1], FRAMES)
        assert source.warnings == []
    Path("w0_3.h5").unlink()
    with pytest.raises(UserError, match=r"cannot open w0_3\.h5"):
        Hdf5Frames("a.h5")


@pytest.mark.parametrize(
    ("places", "codec"),
    [
        ([np.s_[5:], np.s_[:5]], Codec.BSLZ4),
        ([np.s_[::2], np.s_[1::2]], Codec.RAW),
        ([np.s_[:, :10], np.s_[:, 10:]], Codec.RAW),
    ],
    ids=["end to end", "in turns", "modules"],
)
def test_sources_that_lie_end_to_end_stay_compressed(places, codec):
    """As at Diamond, the sources are links in the same file. Each has frames before and after those taken."""
    layout, items = h5py.VirtualLayout(FRAMES.shape, "u2"), {"entry/data@signal": "data"}
    for number, place in enumerate(places, 1):
        stored = np.pad(FRAMES[place], [(2, 1), (0, 0), (0, 0)], constant_values=99)
        write_stack(f"{number}.h5", stored, **BSLZ4 | {"chunks": (1, *stored.shape[1:])})
        items[f"entry/data/data_{number:06}"] = ExternalLink(f"{number}.h5", DATA)
        layout[place] = h5py.VirtualSource(".", f"entry/data/data_{number:06}", stored.shape)[2:-1]
    with Hdf5Frames(write("a.h5", items | {DATA: layout})) as source:
        codecs, frames = read_all(source)
    assert (set(codecs), source.warnings) == ({codec}, [])
    np.testing.assert_array_equal(frames, FRAMES)


@pytest.mark.parametrize(
    "items",
    [
        {f"{DETECTOR}/pixel_mask": MASK[None] + np.eye(30, 41, 1, "u4") * 2**31},
        {f"{DETECTOR}/pixel_mask": (MASK * 256 + 2**31).view("i4")},
        {f"{DETECTOR}/pixel_mask": MASK.astype(bool)},
        {f"{DETECTOR}/pixel_mask": np.stack([MASK] * 12)},
        {f"{DETECTOR}/pixel_mask": ExternalLink("meta.h5", "/mask")},
        {f"{DETECTOR}/detectorSpecific/pixel_mask": MASK},
        {
            f"{DETECTOR}/pixel_mask": MASK * (FRAMES[0] > 1),
            f"{DETECTOR}/pixel_mask_2": MASK * (FRAMES[0] < 2),
        },
        {"entry/instrument/lambda/pixel_mask": MASK, "entry/instrument/lambda@NX_class": "NXdetector"},
        {DATA: ExternalLink("meta.h5", f"/{DETECTOR}/data")},
    ],
    ids=lambda items: " ".join(items),
)
def test_the_mask_in_its_shapes_and_places(items):
    write("meta.h5", {"mask": MASK, f"{DETECTOR}/data": FRAMES, f"{DETECTOR}/pixel_mask": MASK})
    source = opened({DATA: FRAMES} | items)
    np.testing.assert_array_equal(source.mask != 0, MASK)
    assert (source.warnings, source.has_detector_group) == ([], True)


@pytest.mark.parametrize(
    ("items", "words"),
    [
        ({f"{DETECTOR}/pixel_mask": ExternalLink("gone.h5", "/mask")}, "cannot open gone.h5"),
        ({f"{DETECTOR}/pixel_mask": virtual(MASK.shape, "u4", ("gone.h5", "m", MASK.shape))}, "gone.h5"),
        ({f"{DETECTOR}/detectorSpecific": ExternalLink("gone.h5", "/_dectris")}, "cannot open gone.h5"),
        ({DETECTOR: ExternalLink("gone.h5", "/detector")}, "cannot open gone.h5"),
        ({f"{DETECTOR}/pixel_mask": MASK.T}, "it has shape (41, 30) and a frame has (30, 41)"),
        ({f"{DETECTOR}/pixel_mask": MASK, "entry/instrument/b@NX_class": "NXdetector"}, "several detectors"),
    ],
)
def test_a_mask_that_is_not_applied_is_named(items, words):
    source = opened({DATA: FRAMES} | items)
    [warning] = source.warnings
    assert source.mask is None and words in warning


def test_a_mask_for_each_frame_is_joined_with_a_warning():
    masks = np.stack([MASK] * 12)
    masks[7, 0, 5] = 8
    source = opened({DATA: FRAMES, f"{DETECTOR}/pixel_mask": masks})
    np.testing.assert_array_equal(source.mask, masks[7])
    assert "the 1 pixels that it rejects in only some frames" in source.warnings[0]


def test_another_entry_or_detector_does_not_lend_its_mask():
    items = {DATA: OTHER, f"{DETECTOR}/pixel_mask": MASK, "second/data/data": FRAMES}
    assert opened(items | {"second@NX_class": "NXentry"}, "second").mask is None
    items = {"entry/b/data": FRAMES}
    for name, mask in [("a", MASK), ("b", MASK[::-1])]:
        items |= {
            f"entry/instrument/{name}/pixel_mask": mask,
            f"entry/instrument/{name}@NX_class": "NXdetector",
        }
    np.testing.assert_array_equal(opened(items).mask, MASK[::-1])


@pytest.mark.parametrize("count", [1, 3])
def test_the_format_of_2024(count):
    more = {f"{DETECTOR}/data": SoftLink(f"/{DATA}"), f"{DETECTOR}/pixel_mask": np.eye(30, 41, 9, "u4")}
    path = write_channels(Path("a_master.h5"), FRAMES.reshape(-1, count, 30, 41), more)
    for named in ("", f"{DETECTOR}/data"):
        with Hdf5Frames(f"{path}::{named}") as source:
            codecs, images = read_all(source)
        assert (source.frame_count, len(source.channels), set(codecs)) == (12 // count, count, {Codec.BSLZ4})
        np.testing.assert_array_equal(images, FRAMES)
        for index, name in enumerate(source.channels):
            np.testing.assert_array_equal(
                source.mask_of(index), 16 * np.eye(30, 41, index) + np.eye(30, 41, 9)
            )
            assert source.metadata["threshold_energy"][name] == 4000 * (index + 1)
    with Hdf5Frames("a_data_000001.h5") as source:
        assert "name its master file" in source.warnings[0]


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_the_channels_may_be_on_any_axis(axis):
    by_channel = FRAMES.reshape(2, 6, 30, 41)
    stored = np.moveaxis(by_channel.reshape(2, 2, 3, 30, 41), 0, axis)
    items = {DATA: stored, "entry/data/channel": ["a", "b"], "entry/data@channel_indices": [axis]}
    source = opened(items | {f"{DETECTOR}/pixel_mask": np.stack([MASK, MASK[::-1]])})
    np.testing.assert_array_equal(by_channel[source.place_of(np.arange(12))], source.images)
    assert [source.image_of(*source.place_of(image)) for image in range(12)] == list(range(12))
    np.testing.assert_array_equal(source.channel_masks["b"], MASK[::-1])
    with pytest.raises(UserError, match="does not name one by one"):
        opened(items | {"entry/data/channel": ["a", "a"]})


def test_metadata_in_the_names_and_units_of_stream_v1():
    items = {DATA: FRAMES, f"{DETECTOR}/serial_number": "E-1", f"{DETECTOR}/flatfield_applied": np.int8(0)}
    for place, value, unit in [
        (f"{DETECTOR}/distance", [150.0], "mm"),
        (f"{DETECTOR}/x_pixel_size", 55, "micrometers"),
        (f"{DETECTOR}/y_pixel_size", 55, ""),
        (f"{DETECTOR}/beam_center_x", 1.1, "mm"),
        (f"{DETECTOR}/beam_center_y", 7, "pixels"),
        (f"{DETECTOR}/count_time", [20] * 12, "ms"),
        (f"{DETECTOR}/frame_time", range(12), "s"),
        (f"{DETECTOR}/sensor_thickness", 1, "furlong"),
        (f"{DETECTOR}/saturation_value", 4000, "counts"),
        (f"{DETECTOR}/error_value", -1, ""),
        ("entry/sample/beam/incident_wavelength", 0.1, "nm"),
        ("entry/instrument/monochromator/energy", 12.4, "keV"),
    ]:
        items |= {place: value, f"{place}@units": unit}
    assert opened(items).metadata == pytest.approx(
        {
            **{"detector_distance": 0.15, "x_pixel_size": 55e-6, "beam_center_x": 20, "beam_center_y": 7},
            **{"count_time": 0.02, CUTOFF: 4000, "error_value": -1, "wavelength": 1, "photon_energy": 12400},
            **{"detector_number": "E-1", "flatfield_correction_applied": False, "source_file": "a.h5"},
        }
    )


@pytest.mark.parametrize(
    ("wavelength", "energy", "taken"),
    [(1e-10, 12.4, {}), (1.0, 12400, {"wavelength": 1.0, "photon_energy": 12400})],
)
def test_a_beam_without_units_counts_only_in_angstroms_and_electronvolts(wavelength, energy, taken):
    beam = {"entry/instrument/beam/incident_wavelength": wavelength, "entry/instrument/beam/energy": energy}
    source = opened({DATA: FRAMES, f"{DETECTOR}@NX_class": "NXdetector"} | beam)
    assert source.metadata == {"source_file": "a.h5"} | taken


def with_peaks(values):
    frames = FRAMES.astype("u4") + 10
    frames[:, 0, : len(values)] = values
    return frames


@pytest.mark.parametrize(
    ("frames", "fields", "cutoff", "words"),
    [
        (with_peaks([1001, 2**32 - 1]), {f"detectorSpecific/{CUTOFF}": 1000}, 1000, None),
        (FRAMES, {"saturation_value": 765063, "bit_depth_image": 32}, 765063, None),
        (FRAMES, {"saturation_value": 0}, None, None),
        (FRAMES, {"saturation_value": -1}, None, None),
        (with_peaks([]), {"saturation_value": 1}, None, "most pixels exceed it"),
        (with_peaks([]), {"saturation_value": 21517, "bit_depth_image": 16}, None, "for frames of 16 bits"),
        (with_peaks([]), {"saturation_value": 65535}, 65535, "the limit of 16 bits"),
        (with_peaks(range(5000, 5020)), {"saturation_value": 4095}, 4095, "many different values above it"),
    ],
)
def test_a_cutoff_is_checked_against_the_frames(frames, fields, cutoff, words):
    source = opened({DATA: frames} | {f"{DETECTOR}/{name}": value for name, value in fields.items()})
    assert source.metadata.get(CUTOFF) == cutoff
    assert [words in warning for warning in source.warnings] == ([True] if words else [])


def test_channels_share_a_cutoff_or_have_none():
    for limits, cutoff in [((900, 900), 900), ((900, 800), None)]:
        more = {f"{DETECTOR}/threshold_{k}_channel/saturation_value": v for k, v in enumerate(limits, 1)}
        with Hdf5Frames(write_channels(Path("a_master.h5"), FRAMES.reshape(6, 2, 30, 41), more)) as source:
            assert (source.metadata.get(CUTOFF), len(source.warnings)) == (cutoff, cutoff is None)
