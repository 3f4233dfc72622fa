"""Step scans, failing analyses and reloads, where the ledgers are kept in another process."""

import pytest

from tests.cluster.support import Cluster, needs_ray
from tests.live.test_failing_analysis import ANALYSES, check_that_failures_are_contained, install_plugin
from tests.peers import InBackground
from tests.service.test_reload import (
    STATS,
    TOTAL,
    applied,
    check_that_a_reload_splits_only_what_changed,
    reload,
)
from tests.step_scan import StepScan

pytestmark = [needs_ray, pytest.mark.timeout(240)]


def test_a_cluster_copes_with_what_one_daemon_does(tmp_path):
    with Cluster(
        tmp_path, 2, input={"connections": 2}, analyses=ANALYSES, env=install_plugin(tmp_path)
    ) as cluster:
        check_that_failures_are_contained(cluster)
        check_that_a_reload_splits_only_what_changed(cluster, series=3)

        scan = StepScan()
        for analyses, numbers in ((STATS | TOTAL, range(10, 110)), (STATS, range(1000, 3000))):
            cluster.config["analyses"] = analyses
            applied(reload(cluster))
            with InBackground(cluster.send, list(scan.messages(numbers))):
                scan.check(cluster, numbers)

        messages = cluster.status()["counters"]["messages"]
        cluster.send(list(scan.messages(range(5000, 8000))))
        cluster.wait_for_counter("messages", messages + 9000)
        assert cluster.stop() == 0
        assert cluster.log.count(": 1 received, ") == 100 + 2000 + 3000
        assert "0 late, 0 lost" in cluster.log
