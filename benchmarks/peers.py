"""What one would write without ingestd, each with the best settings found. They read Stream V1."""

import importlib.util
import tempfile
import time

import numpy as np
import pyFAI
import zmq
from pyFAI.containers import ErrorModel

from benchmarks.producer import Remote
from benchmarks.workloads import BINS, expected_sums, frames_of, poni_file

INVALID = 65535


class _Script:
    """pyzmq, then bitshuffle, then NumPy and pyFAI's CSR engine, both libraries on all cores."""

    needs = "bitshuffle"

    def __init__(self, address, shape, poni, device):
        self._address, self._shape = address, shape
        self._integrator = pyFAI.load(poni) if poni else None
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
        self._socket.connect(self._address)

    def receive(self, count):
        """Returns when the last frame was done, and each frame's sum and I(q), where it computes them."""
        results = []
        while len(results) < count:
            parts = self._socket.recv_multipart(copy=False)
            if len(parts) >= 4 and b"dimage-1.0" in parts[0].bytes:
                results.append(self._process(parts[2].buffer))
        return time.monotonic(), results

    def _process(self, chunk):
        import bitshuffle

        return self._analyse(
            bitshuffle.decompress_lz4(np.frombuffer(chunk, np.uint8, offset=12), self._shape, np.dtype("u2"))
        )

    def _analyse(self, frame):
        if self._integrator:
            options = {
                "dummy": INVALID,
                "delta_dummy": 0.5,
                "solidangle": self._solid_angle,
                "error_model": ErrorModel.POISSON,
            }
            return None, self._engine.integrate_ng(frame, **options).intensity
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
        options = {"dummy": INVALID, "delta_dummy": 0.5, "error_model": ErrorModel.POISSON}
        return None, self._engine.integrate_ng(
            frame, solidangle=self._solid_angle, solidangle_checksum=1, **options
        ).intensity


class _Libertem(_Script):
    """libertem-dectris receives and decodes; the analysis is the plain script's."""

    needs = "libertem_dectris"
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
        return time.monotonic(), results


PEERS = {"plain script": _Script, "best script": _BestScript, "libertem-dectris": _Libertem}


def measure(name, producer, workload, device, count, runs):
    """Rates of one peer, after a run to warm it up. Each counts only if its results are right."""
    if not importlib.util.find_spec(PEERS[name].needs):
        return f"not measured: {PEERS[name].needs} is not installed"
    poni = poni_file(workload.shape) if "azimuthal" in workload.analyses else None
    which = np.arange(count) % len(frames_of(workload.source))
    figures = []
    with Remote(PEERS[name], producer.addresses[0], workload.shape, poni, device) as peer:
        producer.begin("accept", 1)
        peer.call("connect")
        producer.result()
        for _ in range(runs + 1):
            peer.begin("receive", count)
            producer.call("start")
            began, _ = producer.call("send")
            producer.call("end")
            ended, results = peer.result()
            sums, intensities = zip(*results, strict=True)
            if poni:
                workload.check_intensities(np.array(intensities), which)
            else:
                np.testing.assert_array_equal(sums, expected_sums(workload.source)[which])
            figures.append({"frames_per_s": count / (ended - began)})
    return figures[1:]
