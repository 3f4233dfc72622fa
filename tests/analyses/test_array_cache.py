import numpy as np

from ingestd.analyses import array_cache


def test_a_pickle_in_the_cache_is_not_loaded(tmp_path, monkeypatch):
    """Other users may be able to write to the folder, and loading a pickle can run code."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    array_cache.cached("key", lambda: {"values": np.array([{}])})
    assert (array_cache.cache_folder() / "key.npz").exists()
    assert array_cache.cached("key", lambda: {"values": np.arange(3)})["values"].tolist() == [0, 1, 2]
