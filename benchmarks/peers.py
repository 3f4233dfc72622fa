"""What one would write without ingestd, each with the best settings found. They read Stream V1."""

import contextlib
import importlib.util
import json
import os
import tempfile
import time

import numpy as np
import zmq

from benchmarks.producer import Line
from benchmarks.remote import SPAWN, Remote
from benchmarks.workloads import BINS, expected_sums, frames_of, poni_file

INVALID = 65535


class _Script:
    """pyzmq, then bitshuffle, then NumPy and pyFAI's CSR engine, both libraries on all cores."""

    needs = "bitshuffle"
    can_share_a_series = True

    def __init__(self, address, shape, poni, device, threads, done):
        """`done` counts the frames of a series, over all processes that share it."""
        # The processes share out the cores. OpenMP reads this when it is loaded, so pyFAI comes after it.
        os.environ["OMP_NUM_THREADS"] = str(threads)
        import pyFAI
        from pyFAI.containers import ErrorModel

        self._address, self._shape, self._done = address, shape, done
        self._integrator = pyFAI.load(poni) if poni else None
        self._options = {"dummy": INVALID, "delta_dummy": 0.5, "error_model": ErrorModel.POISSON}
        self._set_up(device)

    def _set_up(self, device):
        if self._integrator:
            options = {"method": ("bbox", "csr", "cython"), "error_model": "poisson"}
            result = self._integrator.integrate1d(np.zeros(self._shape, np.uint16), BINS, **options)
            assert result.method.algo_lower == "csr"
            self._engine = self._integrator.engines[result.method].engine
            self._solid_angle = self._integrator.solidAngleArray(self._shape).astype(np.float32)

    def connect(self):
        self._socket = zmq.Context.instance().socket(zmq.PULL)
        self._socket.rcvtimeo = 20
        self._socket.connect(self._address)

    def receive(self, count):
        """Returns when its last frame was done, and by frame number the sum and I(q), if it computes them."""
        ended, results = 0, {}
        while self._done.value < count:
            try:
                parts = self._socket.recv_multipart(copy=False)
            except zmq.Again:
                continue
            if len(parts) >= 4 and b"dimage-1.0" in parts[0].bytes:
                results[json.loads(parts[0].bytes)["frame"]] = self._process(parts[2].buffer)
                ended = time.monotonic()
                with self._done.get_lock():
                    self._done.value += 1
        return ended, results

    def _process(self, chunk):
        import bitshuffle

        return self._analyse(
            bitshuffle.decompress_lz4(np.frombuffer(chunk, np.uint8, offset=12), self._shape, np.dtype("u2"))
        )

    def _analyse(self, frame):
        if self._integrator:
            return None, self._engine.integrate_ng(
                frame, solidangle=self._solid_angle, **self._options
            ).intensity
        # Adding one turns the invalid value into zero, which is faster than a boolean mask.
        shifted = frame + np.uint16(1)
        valid = np.count_nonzero(shifted)
        shifted.max()
        return int(shifted.sum(axis=1, dtype=np.uint32).sum()) - valid, None


class _BestScript(_Script):
    """pyzmq, then silx's OpenCL decoder and pyFAI's OpenCL engine, with the frame staying on the device."""

    needs = "silx"

    def _set_up(self, device):
        import pyopencl as cl
        from pyFAI.opencl.azim_csr import OCL_CSR_Integrator
        from silx.opencl.codec.bitshuffle_lz4 import BitshuffleLz4

        from ingestd.device.choice import choose_device

        context, pixels = cl.Context([choose_device(device)]), self._shape[0] * self._shape[1]
        matrix = self._integrator.setup_sparse_integrator(
            self._shape, BINS, unit="q_nm^-1", split="bbox", algo="CSR"
        )
        self._solid_angle = self._integrator.solidAngleArray(self._shape).astype(np.float32)
        self._decoder = BitshuffleLz4(2 * pixels, pixels, np.uint16, ctx=context)
        self._engine = OCL_CSR_Integrator(matrix.lut, pixels, bin_centers=matrix.bin_centers, ctx=context)

    def _process(self, chunk):
        frame = self._decoder.decompress(bytes(chunk))
        self._decoder.queue.finish()
        return None, self._engine.integrate_ng(
            frame, solidangle=self._solid_angle, solidangle_checksum=1, **self._options
        ).intensity


class _Libertem(_Script):
    """libertem-dectris receives and decodes; the analysis is the plain script's."""

    needs = "libertem_dectris"
    # It wants the header and then every frame in order, so each process gets a series of its own.
    can_share_a_series = False
    _STACK = 8

    def connect(self):
        import libertem_dectris

        self._folder = tempfile.TemporaryDirectory()
        handle = f"{self._folder.name}/shm"
        self._connection = libertem_dectris.DectrisConnection(
            uri=self._address,
            frame_stack_size=self._STACK,
            num_slots=64,
            bytes_per_frame=2 << 20,
            huge=False,
            handle_path=handle,
        )
        self._connection.start_passive()
        self._client = libertem_dectris.CamClient(handle)

    def receive(self, count):
        frames, results = np.zeros((self._STACK, *self._shape), np.uint16), []
        assert self._connection.wait_for_arm(30) is not None
        while (stack := self._connection.get_next_stack(self._STACK)) is not None:
            size = len(stack)
            self._client.decode_range_into_buffer(stack, frames[:size], 0, size)
            self._client.done(stack)
            results += map(self._analyse, frames[:size])
        return time.monotonic(), dict(enumerate(results))


class _Writer(_Script):
    """pyzmq, then h5py's `write_direct_chunk`, into a file for each process. It analyses nothing."""

    needs = "h5py"

    def receive(self, count):
        import h5py
        import hdf5plugin

        shape, self._rows = self._shape, 0
        with tempfile.TemporaryDirectory() as folder, h5py.File(f"{folder}/data.h5", "w") as file:
            options = {"chunks": (1, *shape), **hdf5plugin.Bitshuffle(cname="lz4")}
            self._data = file.create_dataset("data", (count, *shape), "u2", **options)
            ended, rows = super().receive(count)
            # After the clock has stopped, the first frames are read back for `Peer` to check.
            checked = {frame: self._analyse(self._data[row]) for frame, row in rows.items() if row < 8}
        return ended, dict.fromkeys(rows) | checked

    def _process(self, chunk):
        self._data.id.write_direct_chunk((self._rows, 0, 0), chunk)
        self._rows += 1
        return self._rows - 1


PEERS = {"plain script": _Script, "best script": _BestScript, "libertem-dectris": _Libertem}
WRITER = "pyzmq and h5py"
ALL_PEERS = PEERS | {WRITER: _Writer}


def is_installed(name):
    return importlib.util.find_spec(ALL_PEERS[name].needs) is not None


class Peer:
    """One of `ALL_PEERS`, with a process for every connection of each producer."""

    def __init__(self, name, producers, device):
        self._workload = workload = producers[0].workload
        self._poni = poni_file(workload.shape) if "azimuthal" in workload.analyses else None
        threads = max(1, len(os.sched_getaffinity(0)) // (len(producers) * workload.connections))
        self._groups = []
        with contextlib.ExitStack() as stack:
            for producer in producers:
                line, done = Line(producer), SPAWN.Value("q")
                arguments = (line.addresses[0], workload.shape, self._poni, device, threads, done)
                processes = [
                    stack.enter_context(Remote(ALL_PEERS[name], *arguments))
                    for _ in range(workload.connections)
                ]
                self._groups.append((line, done, processes))
            self._stack = stack.pop_all()
        self._has_started = False

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        return self._stack.__exit__(*exception)

    def run(self):
        """Send each producer's series. A rate comes back only if every frame's result is right."""
        for line, done, processes in self._groups:
            line.producer.prepare()
            done.value = 0
            for process in processes:
                if not self._has_started:
                    process.call("connect")
                process.begin("receive", line.producer.count)
        self._has_started = True
        lines = [line for line, _, _ in self._groups]
        for line in lines:
            line.call("start")
        for line in lines:
            line.begin("send")
        began = min(line.result() for line in lines)
        for line in lines:
            line.call("end")
        outcomes = [[process.result() for process in processes] for _, _, processes in self._groups]
        for line, of_series in zip(lines, outcomes, strict=True):
            self._check(
                {n: row for _, results in of_series for n, row in results.items()}, line.producer.count
            )
        seconds = max(ended for of_series in outcomes for ended, _ in of_series) - began
        return {"frames_per_s": sum(line.producer.count for line in lines) / seconds, "seconds": seconds}

    def _check(self, results, count):
        checked = [frame for frame in range(count) if results[frame]]
        which = np.array(checked) % len(frames_of(self._workload.source))
        sums, intensities = zip(*map(results.get, checked), strict=True)
        if self._poni:
            self._workload.check_intensities(np.array(intensities), which)
        else:
            np.testing.assert_array_equal(sums, expected_sums(self._workload.source)[which])
