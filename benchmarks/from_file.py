"""`ingestd.process` on an HDF5 file in the page cache, timed from the call to its return."""

import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import h5py

import ingestd
from benchmarks.remote import SPAWN
from benchmarks.workloads import encoded

_BITSHUFFLE_FILTER = 32008
_LZ4 = 2


def write_chunks(path, chunks, count):
    """As a detector's file writer does: the compressed chunks as they are, which needs no filter plug-in."""
    with h5py.File(path, "w") as file:
        file.create_group("entry/instrument/detector")
        dataset = file.create_dataset(
            "entry/data/data",
            (count, *chunks.shape),
            chunks.dtype,
            chunks=(1, *chunks.shape),
            compression=_BITSHUFFLE_FILTER,
            compression_opts=_filter_options(chunks.dtype.itemsize),
            allow_unknown_filter=True,
        )
        for number in range(count):
            dataset.id.write_direct_chunk((number, 0, 0), chunks.payloads[number % len(chunks.payloads)])


def _filter_options(element_bytes):
    """Its version, the element size, the default block size, and LZ4. If loaded, it adds the first three."""
    return (0, _LZ4) if h5py.h5z.filter_avail(_BITSHUFFLE_FILTER) else (0, 4, element_bytes, 0, _LZ4)


def _timed_call(path, config):
    began = time.perf_counter()
    data = ingestd.process(path, config)
    return time.perf_counter() - began, data


def measure(bench, workload, count):
    """The calls are made in a new process, so the first includes imports and opening the device."""
    config = {"device": bench.device, "analyses": workload.sections([])["analyses"]}
    with (
        tempfile.TemporaryDirectory(prefix="ingestd-benchmark-") as folder,
        ProcessPoolExecutor(1, SPAWN) as caller,
    ):
        path = Path(folder, "frames.h5")
        write_chunks(path, encoded(workload.source), count)
        file_gb = path.stat().st_size / 1e9
        yield "file", {"frames": count, "gb": file_gb}

        def run():
            seconds, data = caller.submit(_timed_call, path, config).result()
            assert data.ledger["complete"] and data.ledger["processed"] == count, data
            for name in workload.analyses:
                assert data.result(name)["frame"].tolist() == list(range(count))
                workload.check(name, data.result(name))
            return {"seconds": seconds, "frames_per_s": count / seconds, "gb_per_s": file_gb / seconds}

        yield "first call", run()
        yield "warm calls", [run() for _ in range(bench.runs)]
