"""The kernels that assemble and compress, read back by HDF5's own filter."""

import io
import struct

import h5py
import hdf5plugin
import numpy as np
import pytest

from ingestd.calibration.assembly import Assembly
from ingestd.calibration.placing import PortHeader, module_of, place_ports
from ingestd.config.detector import Detector
from ingestd.device.compressor import Compressor, WaitingQueue
from ingestd.device.context import Device
from ingestd.device.feed import frame_stride
from ingestd.device.frame_group import FrameGroup
from ingestd.device.reencoder import Conversion, Reencoder
from ingestd.formats.events import Codec, Frames, Kind, Layout, assembled_table, make_layout, row_type
from ingestd.pipeline.chains import FrameSpec
from ingestd.receive.ring import Leases, Ring
from tests.analyses.test_jungfrau import ERROR_WORDS, GAINS, converted
from tests.formats.senders import packed
from tests.harness import random_frames
from tests.processing import Analyser


@pytest.fixture(scope="module")
def device(cl_device):
    return Device(cl_device, timeout_s=300)


def decompressed(content, sizes, shape, dtype):
    with h5py.File(io.BytesIO(), "w") as file:
        options = {"chunks": (1, *shape), **hdf5plugin.Bitshuffle()}
        dataset = file.create_dataset("frames", (len(sizes), *shape), dtype, **options)
        header = struct.pack(">QI", dataset.nbytes // len(sizes), 8192)
        for row, chunk in enumerate(np.split(content, sizes.cumsum()[:-1])):
            dataset.id.write_direct_chunk((row, 0, 0), header + chunk.tobytes())
        return dataset[...]


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        pytest.param((3, 701), "int32", marks=pytest.mark.kernels),
        pytest.param((1, 5), "uint16", marks=pytest.mark.kernels),
        ((1, 9), "uint8"),
        ((128, 64), "uint16"),
        ((257, 131), "uint8"),
    ],
)
def test_hdf5_reads_what_the_device_compressed(device, shape, dtype):
    random = np.random.default_rng(1)
    noise = random.integers(0, 256, (*shape, np.dtype(dtype).itemsize), np.uint8).view(dtype)[..., 0]
    sparse, constant = noise * (random.random(shape) < 0.002), np.full(shape, -1).astype(dtype)
    frames = np.stack([noise, sparse, constant, 0 * noise, random_frames(shape, dtype, 1)[0]])
    strided = np.zeros((len(frames), frame_stride(noise.nbytes)), np.uint8)
    strided[:, : noise.nbytes] = frames.view(np.uint8).reshape(len(frames), -1)
    compressor = Compressor(WaitingQueue(device), shape, frames.dtype, len(frames))
    content, sizes = compressor.compress(device.upload(strided), len(frames))
    np.testing.assert_array_equal(decompressed(content, sizes, shape, dtype), frames)
    assert noise.size < 1000 or sizes[3] < noise.nbytes / 50


def assembled(device, parts, bits=16, headers=None, grid=None, lacking=(), **settings):
    """`parts` is (ports, rows, columns). They lie in two slots, at odd offsets."""
    headers = dict(zip("abcdefgh", headers or [PortHeader()] * len(parts), strict=False))
    module = module_of(parts.shape[1:], bits)
    assembly, warnings = place_ports(Detector(**{"modules": "auto"} | settings), module, grid, headers)
    assert not warnings
    assert Assembly.from_json(assembly.to_json()) == assembly
    size = assembly.port_bytes + 7
    claim = Ring([np.zeros(len(parts) * size + 1, np.uint8) for _ in range(2)]).join("test")
    slots, places = [claim.take(0).slot for _ in range(2)], []
    for port, part in enumerate(parts):
        offset = port // 2 * size + 1
        slots[port % 2].array[offset:][: assembly.port_bytes] = np.frombuffer(packed(part, bits), np.uint8)
        places.append((-1, 0) if port in lacking else (port % 2, offset))
    layout = Layout(assembly.shape, parts.dtype, Codec.RAW, parts.itemsize, assembly=assembly)
    frames = Frames(Kind(None, "0", layout), assembled_table(np.zeros(1, row_type(0)), [places], assembly))
    [(table, content)] = Reencoder(device, layout, None).encode(
        FrameGroup(frames, Leases(slots, "test")), None
    )
    return decompressed(content, table.sizes, assembly.shape, parts.dtype)[0]


@pytest.mark.kernels
@pytest.mark.parametrize(("bits", "dtype"), [(4, "u1"), (8, "u1"), (12, "u2"), (16, "u2"), (32, "u4")])
def test_ports_go_to_their_origins_at_every_depth(device, bits, dtype):
    parts = np.random.default_rng(bits).integers(0, 2**bits, (4, 3, 6)).astype(dtype)
    places = [([0, 0], 0), ([0, 7], 90), ([4, 0], 180), ([8, 1], 270)]
    modules = [{"origin": origin, "rotate": degrees} for origin, degrees in places]
    expected = np.full((14, 10), np.iinfo(dtype).max)
    expected[:3, :6], expected[:6, 7:] = parts[0], np.rot90(parts[1])
    expected[4:7, :6] = parts[2, ::-1, ::-1]
    np.testing.assert_array_equal(assembled(device, parts, bits, modules=modules, lacking=[3]), expected)


@pytest.mark.kernels
@pytest.mark.parametrize("drift", [0, 500])
def test_one_reencoder_rounds_the_photons_of_each_port(tmp_path, drift):
    shape, random = (3, 21), np.random.default_rng(0)
    pedestals = {port: random.uniform(2000, 3000, (3, *shape)).astype(np.float32) for port in "01"}
    for port, pedestal in pedestals.items():
        np.save(tmp_path / port, pedestal)
    jungfrau = {"pedestal": {port: f"{port}.npy" for port in pedestals}, "gain": GAINS, "photon_energy": 12.4}
    chains = Analyser(tmp_path, corrections={"jungfrau": jungfrau}).chains()
    raw = random.integers(1000, 0x3FFF, (2, *shape)) | random.choice([0, 0x4000, 0xC000], (2, *shape))
    raw[1, 2, -len(ERROR_WORDS) :] = ERROR_WORDS
    raw, layout, reencoder = raw.astype(np.uint16), make_layout(shape, np.dtype("u2"), Codec.RAW), None
    slot = Ring([raw.view(np.uint8).ravel()] * 2).join("test").take(0).slot
    table = Frames.of_columns(Kind(None, "0", layout), [0, 1], 0, [0, raw[0].nbytes], raw[0].nbytes)
    drifts = chains.device.upload(np.full(shape, drift, np.float32)) if drift else None
    for port, pedestal in pedestals.items():
        spec = FrameSpec(port, shape, raw.dtype)
        conversion = Conversion(chains.get(spec)[0].feed, chains.rule_for(spec), drifts)
        reencoder = reencoder or Reencoder(chains.device, layout, conversion)
        [(made, content)] = reencoder.encode(FrameGroup(table, slot.lease("test")), conversion)
        pedestal[0] += drift
        flags = np.where(raw == 0xC000, 2**31 - 1, -(2**31))
        photons = converted(raw, pedestal, GAINS) / 12.4
        difference = decompressed(content, made.sizes, shape, np.int32) - np.where(
            np.isnan(photons), flags, photons
        )
        assert np.abs(difference).max() < 0.501


def test_an_eigers_double_pixels_keep_their_sum_when_split(device):
    module = np.random.default_rng(2).integers(0, 1000, (512, 1024)).astype(np.uint16)
    module[255, 511] = 65535
    parts = np.stack([module[255::-1, :512], module[255::-1, 512:], module[256:, :512], module[256:, 512:]])
    headers = [PortHeader((row, column), row == 0, 1) for row in (0, 1) for column in (0, 1)]
    image = assembled(device, parts, headers=headers, grid=(2, 2), double_pixels="split").astype(int)
    assert image.shape == (514, 1030)
    assert (image[255:257, 513:515] == 65535).all(), "a flag is not divided"
    image[255:257, 513:515] = [[65535, 0], [0, 0]]
    rows, columns = (
        np.delete(np.arange(n), [256, 258, 514, 516, 772, 774][:k]) for n, k in ((514, 2), (1030, 6))
    )
    np.testing.assert_array_equal(np.add.reduceat(np.add.reduceat(image, rows), columns, axis=1), module)
    assert np.ptp(image[255:257, 255:257]) <= 1
