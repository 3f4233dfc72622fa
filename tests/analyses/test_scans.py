"""`scan`, and the maps of `regions`, `azimuthal` and `dpc`, against NumPy."""

import numpy as np
import pytest

import ingestd
from ingestd.analyses import scan_maps
from ingestd.config.scan import Scan
from ingestd.errors import ConfigError
from tests.analyses.azimuthal_reference import write_poni
from tests.harness import DEVICE
from tests.processing import Analyser, bits_of

SHAPE = (24, 40)
CORNER = {"type": "regions", "regions": {"corner": {"rect": {"rows": [0, 1], "columns": [0, 1]}}}}
IQ = {"type": "azimuthal", "poni": "g.poni", "bins": 12}


def numbered(numbers):
    """Each frame's pixels are 1 more than its number."""
    return np.broadcast_to(np.array(numbers, np.uint16)[:, None, None] + 1, (len(numbers), *SHAPE)).copy()


def process(frames, fields=None, **sections):
    return ingestd.process(frames, {"device": DEVICE, **sections}, fields=fields)


@pytest.mark.parametrize(
    ("keys", "expected", "beyond"),
    [
        ({}, [[1, 2, 3], [4, 0, 6], [7, 8, 9]], 3),
        ({"flyback": 1}, [[1, 2, 3], [0, 6, 7], [9, 10, 11]], 0),
        ({"serpentine": True}, [[1, 2, 3], [6, 0, 4], [7, 8, 9]], 3),
        ({"flyback": 1, "serpentine": True}, [[1, 2, 3], [7, 6, 0], [9, 10, 11]], 0),
    ],
)
def test_a_frames_number_gives_its_position(tmp_path, keys, expected, beyond):
    analyses = {"roi": CORNER, "own": CORNER | {"scan": [1, 12]}}
    analyser = Analyser(tmp_path, analyses=analyses, scan={"shape": "3x3"} | keys)
    numbers = [9, 10, 11, 3, 0, 1, 2, 8, 7, 6, 5]
    data = analyser.process(numbered(numbers), numbers=numbers, batch=3)
    maps = data.summary("roi")
    assert (maps["sum"].tolist(), maps["beyond_scan"]) == ([expected], beyond)
    np.testing.assert_array_equal(maps["measured"], np.array(expected) > 0)
    assert data.summary("own")["sum"].shape == (1, 1, 12)
    assert any(text.startswith("scan is 3 x 3, or 9 frames, but") for text in data.warnings) == bool(beyond)


def test_fields_give_positions():
    x, y = [5.01, 5.5, 6, 6, 5, 5, np.nan], [2, 2, 2, 3, 2.99, 3, 2]
    scan, fields = {"shape": [2, 3], "x": "px", "y": "py"}, {"px": x, "py": y}
    data = process(numbered(range(7)), fields, analyses={"roi": CORNER}, scan=scan)
    maps = data.summary("roi")
    np.testing.assert_array_equal(maps["sum"], [[[1, 2, 3], [5.5, np.nan, 4]]])
    assert [list(maps.header["scan"][key]) for key in ("origin", "step")] == [[2, 5], [1, 0.5]]
    [warning] = data.warnings
    assert "leaves 1 frames out of its maps, since their px or py is not known" in warning

    scan |= {"step": ["1 mm", "0.5mm"], "origin": [2, 5.5]}
    data = process(numbered(range(7)), fields, analyses={"roi": CORNER}, scan=scan)
    np.testing.assert_array_equal(data.summary("roi")["sum"], [[[2, 3, np.nan], [np.nan, 4, np.nan]]])
    assert data.summary("roi")["beyond_scan"] == 4
    assert "leaves 3 frames out of its maps, since they lie outside" in data.warnings[1]

    data = process(numbered(range(7)), analyses={"roi": CORNER}, scan=scan)
    assert not data.summary("roi")["measured"].any() and "leaves 7 frames out" in data.warnings[0]


@pytest.mark.parametrize("keys", [{"serpentine": True}, {"x": "px", "y": "py"}])
def test_maps_depend_neither_on_batches_nor_on_being_looked_at(keys):
    random, scan = np.random.default_rng(1), Scan(shape=(4, 5), **keys)
    columns = {"frame": np.arange(200), "px": random.random(200), "py": random.random(200)}
    values, whole, pieces = (
        random.normal(size=(200, 2)),
        scan_maps.begin_maps(scan),
        scan_maps.begin_maps(scan),
    )
    whole.add(columns, [values])
    seen = []
    for rows in [np.arange(0), *np.array_split(random.permutation(200), 9)]:
        pieces.add({name: column[rows] for name, column in columns.items()}, [values[rows]])
        seen.append((image := pieces.now().images[0], image.tobytes()))
    assert all(image.tobytes() == then for image, then in seen)
    assert seen[-1][1] == whole.now().images[0].tobytes() != seen[1][1]


def test_maps_from_fields_stop_growing_at_their_limit(monkeypatch):
    monkeypatch.setattr(scan_maps, "MAX_MAP_BYTES", 5 * 32)
    maps = scan_maps.begin_maps(Scan(shape=(1, 1), x="frame", y="frame"))
    for first in (0, 2, 4):
        maps.add({"frame": np.arange(first, first + 2)}, [np.arange(first, first + 2)])
    now = maps.now()
    assert (now.images[0].item(), now.beyond_count) == (1.5, 2) and "have reached" in now.warnings[0]


@pytest.mark.parametrize("sectors", [None, 4])
def test_radial_maps_follow_normalisation_and_background(tmp_path, monkeypatch, sectors):
    monkeypatch.chdir(tmp_path)
    write_poni(tmp_path / "g.poni", SHAPE, distance=0.0021)
    frames = np.random.default_rng(2).poisson(90, (6, *SHAPE)).astype(np.uint16)
    iq = IQ | {"sectors": sectors}
    radial = process(frames, analyses={"iq": iq}).result("iq")["radial"]
    iq |= {"normalize": "i0", "maps": {"ring": [radial[3], radial[6] + 1e-3], "off": [1e4, 2e4]}}
    if not sectors:
        np.savetxt("buffer.dat", np.column_stack([radial, np.arange(12), np.ones(12)]))
        iq |= {"background": "buffer.dat", "average": True}
    data = process(frames, {"i0": np.arange(1, 7)}, analyses={"iq": iq}, scan=[2, 3])
    maps, curves = data.summary("iq"), data.result("iq")["intensity"]
    expected = np.nanmean(curves[..., 3:7].reshape(2, 3, -1), axis=2)
    np.testing.assert_allclose(maps["ring"], expected, rtol=1e-6, equal_nan=False)
    assert np.isnan(maps["off"]).all() and ("intensity" in maps) == (not sectors)
    [warning] = data.warnings
    assert "only NaN in its map 'off'" in warning


def test_maps_without_a_scan_are_warned_of(tmp_path):
    write_poni(tmp_path / "g.poni", SHAPE)
    analyses = {"iq": IQ | {"maps": {"ring": [0, 9]}}, "dpc": {}, "roi": CORNER}
    data = Analyser(tmp_path, analyses=analyses).process(numbered(range(2)))
    assert sorted(text.partition(" makes no maps")[0] for text in data.warnings) == [
        "analyses.dpc",
        "analyses.iq",
    ]
    assert not data.summaries and data.result("dpc")["field"].tolist() == [[-0.5, -0.5]] * 2


def planted(rows, columns, row_step=1):
    """A periodic phase, and its gradient in lengths of a column step."""
    y, x = 2 * np.pi * np.indices((rows, columns)) / np.array([rows, columns])[:, None, None]
    gradient = (
        np.cos(y) * np.cos(2 * x) / rows / row_step,
        (np.cos(x) - 2 * np.sin(y) * np.sin(2 * x)) / columns,
    )
    return np.sin(y) * np.cos(2 * x) + np.sin(x), 2 * np.pi * np.stack(gradient, axis=-1)


def deflected(field, degrees):
    """Frames whose beam is moved from (12, 20) by `field`, which is in the scan's axes."""
    y, x = field.reshape(-1, 2).T[:, :, None, None]
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    rows, columns = np.indices(SHAPE)
    squares = (rows - 12 - (y * cos - x * sin)) ** 2 + (columns - 20 - (y * sin + x * cos)) ** 2
    return np.rint(60_000 * np.exp(-squares / 6)).astype(np.uint16)


@pytest.mark.parametrize("keys", [{}, {"center": [11, 22], "radius": 5, "rotation": 30, "flip_y": True}])
def test_dpc_equals_numpy_in_any_batches(tmp_path, keys):
    frames = np.random.default_rng(3).poisson(3, (24, *SHAPE)).astype(np.uint16)
    analyser = Analyser(tmp_path, analyses={"dpc": keys}, scan=[4, 6])
    data, order = analyser.process(frames), np.random.default_rng(4).permutation(24)
    assert bits_of(analyser.process(frames[order], numbers=order, batch=5)) == bits_of(data)

    offsets = np.indices(SHAPE) - np.reshape(keys.get("center", [12, 20]), (2, 1, 1))
    inside = frames * (np.hypot(*offsets) <= keys.get("radius", np.inf))
    y, x = np.einsum("frc,arc->af", inside, offsets) / inside.sum(axis=(1, 2))
    turned = (x + 1j * (-y if keys else y)).reshape(4, 6) * np.exp(1j * np.radians(keys.get("rotation", 0)))
    summary = data.summary("dpc")
    np.testing.assert_allclose(summary["field"], np.dstack([turned.imag, turned.real]), atol=1e-12)
    ky, kx = np.meshgrid(np.fft.fftfreq(4), np.fft.fftfreq(6), indexing="ij")
    divergence = kx * np.fft.fft2(turned.real) + ky * np.fft.fft2(turned.imag)
    phase = np.fft.ifft2(divergence / (2j * np.pi * np.maximum(kx**2 + ky**2, 1e-30))).real
    np.testing.assert_allclose(summary["phase"], phase, atol=1e-12)


def test_dpc_recovers_a_planted_phase_and_names_its_holes(tmp_path):
    phase, field = planted(16, 21, row_step=2)
    scan = {"shape": [16, 21], "step": ["0.4 nm", "0.2 nm"]}
    analyser, frames = Analyser(tmp_path, analyses={"dpc": {"rotation": 30}}, scan=scan), deflected(field, 30)
    data = analyser.process(frames)
    np.testing.assert_allclose(data.summary("dpc")["phase"], phase, atol=1e-4)
    assert not data.warnings

    frames[100], phase.flat[[30, 100]] = 0, np.nan
    data = analyser.process(frames, lost=[30])
    np.testing.assert_allclose(data.summary("dpc")["phase"], phase, atol=0.02)
    assert any("no centre of mass at 2 of 336 positions" in text for text in data.warnings)
    data = analyser.process(0 * frames)
    assert np.isnan(data.summary("dpc")["phase"]).all() and "336 of 336" in data.warnings[0]


def test_the_scan_is_in_the_hashes_of_what_it_changes(tmp_path):
    analyses = {"roi": CORNER, "own": CORNER | {"scan": [2, 2]}, "stats": {}, "dpc": {}}
    one, same, other = (
        Analyser(tmp_path, analyses=analyses, scan={"shape": [2, 2], "step": step}).settings.processing
        for step in ("2 \N{MICRO SIGN}m", ["2.0um", "2 um"], "2 \N{ANGSTROM SIGN}")
    )
    assert one.name == same.name != other.name
    assert [name for name in analyses if one.analysis_hashes[name] != other.analysis_hashes[name]] == [
        "roi",
        "dpc",
    ]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"step": 0.2}, "scan.step: needs a unit"),
        ({"step": "0 nm"}, "a length above 0"),
        ({"step": "2 furlongs"}, "unknown unit"),
        ({"step": ["2 nm", "2 um"]}, "two in one unit"),
        ({"origin": [0, 0]}, "origin needs it"),
        ({"x": "px"}, "scan.y: is missing"),
        ({"x": "px", "y": "px", "flyback": 1}, "scan.flyback: has no meaning"),
        ({"x": "px", "y": "py"}, "scan.y: frames have no field 'py'"),
        ({"shape": [100_000, 100_000]}, "scan: the maps of analyses.roi would take"),
    ],
)
def test_mistakes_are_named(tmp_path, keys, message):
    given = {"endpoints": "ipc://@in", "frame_fields": {"px": "a"}}
    with pytest.raises(ConfigError, match=message):
        Analyser(tmp_path, input=given, analyses={"roi": CORNER}, scan={"shape": [2, 2]} | keys)


@pytest.mark.parametrize("maps", [{"sigma": [0, 1]}, {"a/b": [0, 1]}, {"ring": [2, 1]}])
def test_a_radial_map_that_cannot_be_made_is_refused(tmp_path, maps):
    write_poni(tmp_path / "g.poni", SHAPE)
    with pytest.raises(ConfigError, match=f"analyses.iq.maps.{next(iter(maps))}: "):
        Analyser(tmp_path, analyses={"iq": IQ | {"maps": maps}})
