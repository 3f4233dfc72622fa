"""Make what a case needs before it starts, on several cores at once, and keep it for the cases after it."""

from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np

import ingestd
from benchmarks.remote import SPAWN
from benchmarks.workloads import encoded, frames_of

_shapes_with_matrix = set()


def _cache_matrix(shape, config):
    ingestd.process(np.zeros(shape, np.uint16), config)


def fill_caches(workload, device):
    """Frames and expected results stay in this process.

    The matrix goes to the disk cache, since daemons that start together would each build it.
    """
    with ProcessPoolExecutor(1, SPAWN) as process, ThreadPoolExecutor(1) as thread:
        work = []
        if "azimuthal" in workload.analyses and workload.shape not in _shapes_with_matrix:
            _shapes_with_matrix.add(workload.shape)
            config = {"device": device, "analyses": workload.but(header="plain").sections([])["analyses"]}
            work.append(process.submit(_cache_matrix, workload.shape, config))
        frames_of(workload.source)
        work.append(thread.submit(encoded, workload.source))
        workload.cache_expected_results()
        for one in work:
            one.result()
