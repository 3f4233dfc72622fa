"""Each worker writes its own data files, and the coordinator one master. It also joins side streams."""

import contextlib
import itertools
import os
import signal

import numpy as np
import pytest

import ingestd
from tests.analyses import test_curves as curves
from tests.analyses.azimuthal_reference import write_poni
from tests.cluster.support import Cluster, needs_ray
from tests.epics.support import HAS_P4P, LOOPBACK, PREFIX, Pvs
from tests.files.kept import FRAMES, HIT, HITS, assert_kept, counts, master_of, read_master, stream_of
from tests.harness import free_address, valid_pixels
from tests.service.web import free_http_address

pytestmark = [needs_ray, pytest.mark.timeout(240)]


@pytest.fixture
def pvs(is_isolated):
    """An EPICS client, or None where there can be none."""
    with Pvs() if is_isolated and HAS_P4P else contextlib.nullcontext() as client:
        yield client


def test_averages_files_and_prepared_series_through_a_workers_death_and_a_stop(tmp_path, pvs):
    control = ingestd.Control(address := free_http_address())
    write_poni(tmp_path / "g.poni", curves.SHAPE, distance=curves.DISTANCE)
    sections = curves.sections_for(side_stream := free_address())
    sections["input"]["end_wait"] = 0.5
    sections["epics"] = pvs and {"prefix": PREFIX}
    with Cluster(tmp_path, 2, env=LOOPBACK, control=address, **sections) as cluster:
        motors = curves.check_buffer_then_sample(cluster, side_stream)
        assert all(worker["counters"]["processed"] for worker in cluster.workers())
        assert curves.reload(cluster, {"stats": {}})["outcome"] == "applied"
        before = cluster.status()["counters"]["received"]

        motors.send(1, range(300))
        saved = cluster.saved(cluster.run(stream_of(1, 300).messages()))
        assert (counts(saved), saved["complete"]) == ((300, 0, 0), True)
        assert sum("_data_" in name for name in saved["files"]) == 2
        assert_kept(master_of(saved), FRAMES, range(300))
        if pvs:
            pvs.until("Written", before + 300)
            image, total = pvs["Image"], pvs["stats:sum"]
            shown = np.where(valid_pixels(FRAMES), FRAMES, np.nan)
            np.testing.assert_array_equal(image, shown[image.attrib["frame"] % 7])
            assert (total.raw["series"], total) == (1, np.nansum(shown[total.raw["frame"] % 7]))

        # The worker that comes back must be given the prepared settings and the name.
        settings = {"analyses": {"hit": HIT}, "output": {"files": {"frames": "hit.sum"}}}
        series, stream = control.prepare("hits", settings=settings), stream_of(2, 140)
        cluster.send([stream.start(), *map(stream.image, range(70))])
        motors.send(2, range(140))
        cluster.status(lambda status: status["files"]["written"] == before + 330)
        os.kill((victim := cluster.workers()[0])["pid"], signal.SIGKILL)
        cluster.wait_for_restart(victim)
        cluster.run([*map(stream.image, range(70, 140)), stream.end()])
        outcome = series.wait()
        assert counts(outcome.saved) == (60, 80, 0) and "has gone" in outcome.saved["error"]
        assert_kept(tmp_path / "kept/hits_master.h5", FRAMES, [n for n in range(140) if n % 7 in HITS])

        # The stop comes while these frames' results wait for their values.
        cluster.send(itertools.islice(stream_of(3, 20).messages(), 11))
        cluster.wait_for_counter("received", before + 450)
        assert cluster.stop() == 0
    assert read_master(tmp_path / "kept/series_000003_master.h5").present == [True] * 10 + [False] * 10
