"""Every kernel, in both its forms, under Oclgrind's checks for bounds and races."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.timeout(600)
@pytest.mark.parametrize("form", ["parallel", "serial"])
def test_the_kernels_run_clean(tmp_path, form):
    if not shutil.which("oclgrind"):
        pytest.skip("oclgrind is not installed")
    log = tmp_path / "oclgrind.log"
    tests = [sys.executable, "-m", "pytest", "-q", "-m", "kernels", "-p", "no:cacheprovider", "--timeout=300"]
    finished = subprocess.run(
        ["oclgrind", "--data-races", "--log", log, *tests, "tests/analyses", "tests/device"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"INGESTD_TEST_DEVICE": "oclgrind", "INGESTD_TEST_FORM": form},
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 0, finished.stdout[-5000:]
    # Oclgrind exits 0 whatever it finds.
    assert log.read_text()[:5000] == ""
