"""The coordinator joins a side stream, and normalises and averages the curves of all workers."""

import pytest

from tests.analyses.azimuthal_reference import write_poni
from tests.analyses.test_curves import DISTANCE, SHAPE, check_buffer_then_sample, sections_for
from tests.cluster.support import Cluster, needs_ray
from tests.harness import free_address

pytestmark = [needs_ray, pytest.mark.timeout(240)]


def test_a_buffer_and_then_a_sample(tmp_path):
    write_poni(tmp_path / "g.poni", SHAPE, distance=DISTANCE)
    with Cluster(tmp_path, 2, **sections_for(address := free_address())) as cluster:
        check_buffer_then_sample(cluster, address)
        assert all(worker["counters"]["processed"] for worker in cluster.workers())
