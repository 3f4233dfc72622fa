"""What the tiled matrix of `azimuthal` costs, counted and not timed."""

import tracemalloc

import numpy as np
import pytest

from ingestd.analyses import array_cache, tiling
from ingestd.analyses.azimuthal_matrix import AzimuthalSettings, MatrixBuilder
from tests.analyses.azimuthal_reference import write_poni

SHAPE = (256, 256)
LANES = 256


@pytest.fixture
def build(tmp_path, monkeypatch):
    monkeypatch.setattr(array_cache, "MAX_BYTES", 0)
    monkeypatch.setattr(array_cache, "cache_folder", lambda: tmp_path / "cache")
    poni = write_poni(tmp_path / "geometry.poni", SHAPE)

    def build(**settings):
        builder = MatrixBuilder(poni, AzimuthalSettings(type="azimuthal", poni=poni, **settings))
        return builder.matrix(SHAPE, None, LANES).tiled

    return build


@pytest.mark.parametrize(
    "settings",
    [
        *({"bins": bins} for bins in (100, 300, 1000, 3000, 10000)),
        {"bins": 3000, "split": "full"},
        {"bins": 250, "sectors": 36},
        {"bins": 3000, "sectors": 8},
    ],
    ids=str,
)
def test_the_cost_follows_the_entries(build, settings):
    tiled = build(**settings)
    entries = np.count_nonzero(tiled.weights)
    # The matrix's memory, and a CPU's work.
    assert tiled.weights.size < 1.6 * entries
    # A GPU's work: every patch takes a whole work-group.
    assert len(tiled.patches) * LANES * tiling.SEGMENT < 2.5 * entries
    # The scratch for each frame of a batch, and the second kernel's work.
    assert len(tiled.bin_runs) < entries / 12


@pytest.mark.parametrize("settings", [{"bins": 3000, "split": "no"}, {"bins": 500, "sectors": 360}], ids=str)
def test_bins_of_a_few_pixels_are_not_cut_smaller_still(build, settings):
    assert build(**settings).patches["rows"].min() == tiling.max_tile_rows(LANES)


def test_tiles_just_beyond_one_patch_are_lowered_to_fit(build):
    patches = build(bins=250).patches
    assert patches["rows"].max() < tiling.max_tile_rows(LANES)
    assert len(patches) < 1.2 * len(np.unique(patches["origin"]))


@pytest.mark.parametrize("settings", [{"bins": 1}, {"bins": 250}, {"bins": 100, "sectors": 36}], ids=str)
def test_the_size_of_chunks_changes_nothing(build, monkeypatch, settings):
    image = np.random.default_rng(0).random(SHAPE, np.float32)
    found = []
    for entries in (1 << 30, 1000):
        monkeypatch.setattr(tiling, "_CHUNK_ENTRIES", entries)
        tiled = build(**settings)
        found.append([array.tobytes() for array in (*vars(tiled).values(), tiled.weights_times(image))])
    assert found[0] == found[1]


def test_tiling_takes_little_more_memory_than_its_result(build, monkeypatch):
    tile_matrix, peaks = tiling.tile_matrix, []

    def traced(*arguments):
        tracemalloc.start()
        try:
            tiled = tile_matrix(*arguments)
            tiled.weights_times(np.ones(SHAPE, np.float32))
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
        return tiled

    monkeypatch.setattr(tiling, "tile_matrix", traced)
    entries = np.count_nonzero(build(bins=10000).weights)
    # The result has 10 bytes an entry, and padding.
    assert peaks[0] < 16 * entries
