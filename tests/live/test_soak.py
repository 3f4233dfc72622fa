from tests.soak import EDGE_FAULTS, FAULTS, soak, soak_step_scan
from tests.soak_disk import DISK_FAULTS, soak_disk


def test_a_short_soak(tmp_path):
    assert set(soak(tmp_path, frames=150_000, series=150, seed=1)) == {*FAULTS, *EDGE_FAULTS}


def test_a_short_soak_with_files(tmp_path):
    assert set(soak(tmp_path, frames=100_000, series=100, seed=1, with_files=True)) >= set(FAULTS)


def test_a_short_step_scan(tmp_path):
    soak_step_scan(tmp_path, steps=5000)


def test_a_short_soak_with_disk_faults_and_kills(tmp_path):
    assert set(soak_disk(tmp_path, rounds=2, seed=1)) == {*DISK_FAULTS, "killed"}
