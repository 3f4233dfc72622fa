"""A whole JUNGFRAU, its dark runs, and the side stream."""

import contextlib
import json

import numpy as np
import pytest
import zmq

from ingestd.cli import simulate as command
from ingestd.errors import UserError
from ingestd.simulator.frames import diffraction_expectations
from ingestd.simulator.geometry import PHOTON_ENERGY_KEV, poni_text
from ingestd.simulator.jungfrau import dark_series, module_pedestals
from ingestd.simulator.modules import ModuleGrid
from tests.analyses.test_jungfrau import converted
from tests.commands import Command, open_socket

ANY_PORT = "tcp://127.0.0.1:*"
JUNGFRAU = "--format=sls", "--pattern=jungfrau"
ROWS = np.delete(np.arange(514), [256, 257])
COLUMNS = np.delete(np.arange(1030), [256, 257, 514, 515, 772, 773])


def test_a_double_pixel_collects_its_empty_neighbour():
    grid = ModuleGrid(4, 2)
    assert grid.shape == (2164, 2068)
    light = np.random.default_rng(0).integers(0, 100, grid.shape)
    seen, raw = light[550:1064, 1038:], grid.collect(light, 5)
    assert raw.sum() == seen.sum()
    assert raw[3, 600] == seen[3, 604]
    assert raw[3, 511] == seen[3, 513] + seen[3, 514]
    assert raw[256, 768] == seen[257:259, 773:775].sum()


def test_the_ports_and_the_calibration_give_back_one_pattern(tmp_path):
    options = *JUNGFRAU, "--modules=2x2", "--interfaces=2", "--count=1"
    with Command("simulate", *options, "--write-calibration", tmp_path) as simulate:
        simulate.finish()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["gain.npy", "geometry.poni"]
    assert (tmp_path / "geometry.poni").read_text() == poni_text((1064, 2068))
    gains = np.load(tmp_path / "gain.npy")
    assert gains.shape == (3, 1064, 2068)
    assert gains.all()
    with Command("simulate", ANY_PORT, *options) as simulate, contextlib.ExitStack() as stack:
        receivers = [stack.enter_context(open_socket(zmq.SUB, one)) for one in simulate.endpoints()]
        messages = [receiver.recv_multipart() for receiver in receivers]
        simulate.finish()
    headers = [json.loads(header) for header, _ in messages]
    assert [(one["column"], one["row"]) for one in headers] == list(np.ndindex(2, 4))
    assert all((one["detshape"], one["shape"]) == ([2, 4], [1024, 256]) for one in headers)

    light = next(diffraction_expectations((1064, 2068), 1, 0, with_spots=True))
    modules = np.frombuffer(b"".join(pixels for _, pixels in messages), "<u2").reshape(4, 512, 1024)
    assert set(np.unique(modules >> 14)) == {0, 1, 3}
    for module, (top, left) in enumerate([(0, 0), (550, 0), (0, 1038), (550, 1038)]):
        own_gains = gains[:, top + ROWS[:, None], left + COLUMNS]
        photons = converted(modules[module], module_pedestals(module), own_gains) / PHOTON_ENERGY_KEV
        in_g0 = modules[module] >> 14 == 0
        assert np.abs(photons - np.rint(photons))[in_g0].max() < 0.12
        expected = ModuleGrid(2, 2).collect(light, module)
        assert np.nanstd((photons - expected) / np.sqrt(expected)) == pytest.approx(1, abs=0.01)


def test_darks_have_each_ports_own_pedestals_and_the_modes_bits():
    assert np.abs(module_pedestals(0) - module_pedestals(1)).mean() > 100
    for stage, streams in enumerate(dark_series(ModuleGrid(2, 1, 2), 16, 16, 0.001)):
        *images, _ = streams[3].messages()
        frames = np.array([np.frombuffer(pixels, "<u2").reshape(256, 1024) for _, pixels in images])
        code = (0, 1, 3)[stage]
        assert {json.loads(header)["detSpec3"] for header, _ in images} == {code << 12}
        assert (frames >> 14 == code).all()
        error = (frames & 0x3FFF).mean(axis=0) - module_pedestals(1)[stage, 256:]
        assert error.std() == pytest.approx(8 / 4, rel=0.02)


def test_the_side_stream_covers_every_frame_of_every_series():
    options = "--shape=8x8", "--count=70", "--series=2", "--side-stream", ANY_PORT
    with Command("simulate", ANY_PORT, *options) as simulate:
        frames, side = simulate.endpoints(), simulate.endpoints()
        with open_socket(zmq.PULL, *side) as reader, open_socket(zmq.PULL, *frames):
            blocks = [reader.recv_json() for _ in range(4)]
            assert "No reader" not in simulate.finish()[1]
    assert [block["series"] for block in blocks] == [1, 1, 2, 2]
    numbers = np.tile(np.arange(70), 2)
    expected = {"frame": numbers, "x": numbers % 9, "y": numbers // 9, "i0": 1 + 0.05 * np.sin(numbers % 8)}
    for name, values in expected.items():
        np.testing.assert_allclose(np.concatenate([block[name] for block in blocks]), values)


def test_a_side_stream_without_a_reader_holds_no_frame_back():
    options = "--shape=8x8", "--count=1", "--series=1100", "--side-stream", ANY_PORT
    with Command("simulate", ANY_PORT, *options) as simulate:
        with open_socket(zmq.PULL, *simulate.endpoints()) as receiver:
            for _ in range(3 * 1100):
                receiver.recv()
        assert "No reader took 1100 messages" in simulate.finish()[1]


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"dark": True}, "--format sls"),
        ({"modules": "1x1", "shape": "8x8"}, "leave out --shape"),
        ({"interfaces": 2}, "add --modules"),
    ],
)
def test_options_that_do_not_go_together(monkeypatch, options, remedy):
    monkeypatch.setattr(command, "exit_on_signal", lambda: None)  # pytest keeps its own handlers
    with pytest.raises(UserError, match=remedy):
        command.simulate(ANY_PORT, pattern="jungfrau", **options)
