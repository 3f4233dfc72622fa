from tests.soak import EDGE_FAULTS, FAULTS, soak, soak_step_scan


def test_a_short_soak(tmp_path):
    assert set(soak(tmp_path, frames=150_000, series=150, seed=1)) == {*FAULTS, *EDGE_FAULTS}


def test_a_short_step_scan(tmp_path):
    soak_step_scan(tmp_path, steps=5000)
