"""`normalize`, `scale`, `average` and `background`, against pyFAI and NumPy."""

import signal

import numpy as np
import pytest
import yaml

import ingestd
from ingestd.analyses.azimuthal_curves import CurveStage
from ingestd.errors import UserError
from ingestd.simulator.streams import make_stream
from tests.analyses.azimuthal_reference import load, write_poni
from tests.harness import DEVICE, Daemon, free_address
from tests.live.test_streams import Motors, streams
from tests.processing import Analyser, bits_of

SHAPE, DISTANCE = (24, 40), 0.0021  # what the simulator announces
RANDOM = np.random.default_rng(5)
SAMPLE, BUFFER = (RANDOM.poisson(mean, (7, *SHAPE)).astype(np.uint16) for mean in (90, 20))
# So that frames differ in their normalisation, and the average is no mean of curves.
SAMPLE[::2, :, :18] = 65535
I0 = np.arange(1.0, 8)
IQ = {"type": "azimuthal", "poni": "g.poni", "bins": 12}
FORMS = {"iq": IQ, "cake": IQ | {"sectors": 4}}
BACKGROUND = "kept/series_000011.nxs"
NORMALISED = {"normalize": "i0", "scale": 2.5, "average": True}


def reference(folder, frames, monitor, sectors=None, scale=2.5):
    """Each frame's intensity and sigma, and those of the average, from pyFAI's sums."""
    integrator, curves, sums = load(folder / "g.poni"), [], 0
    for frame, value in zip(frames, monitor, strict=True):
        theirs = (integrator.integrate2d if sectors else integrator.integrate1d)(
            np.where(frame == 65535, np.nan, frame).astype(np.float32),
            *([12, sectors] if sectors else [12]),
            method=("bbox", "csr", "cython"),
            error_model="poisson",
            normalization_factor=value / scale if value > 0 else 1,
        )
        curves.append(np.where((theirs.count > 0) & (value > 0), [theirs.intensity, theirs.sigma], np.nan))
        if value > 0:
            sums += np.array([theirs.sum_signal, theirs.sum_variance, theirs.sum_normalization], float)
    return np.stack(curves, axis=1), np.array([sums[0], np.sqrt(sums[1])]) / np.where(
        sums[2], sums[2], np.nan
    )


def assert_curves(arrays, expected, background=(0, 0), scale=0.98):
    """The intensity is compared before the subtraction, which may leave next to nothing of it."""
    assert arrays["intensity"].dtype == arrays["sigma"].dtype == np.float32
    assert np.isfinite(expected).mean() > 0.3
    np.testing.assert_allclose(arrays["intensity"] + scale * background[0], expected[0], rtol=1e-5)
    np.testing.assert_allclose(arrays["sigma"], np.hypot(expected[1], scale * background[1]), rtol=1e-5)


def run_series(motors, number, frames):
    """With the monitor after the frames."""
    daemon = motors.daemon
    processed = daemon.status()["counters"]["processed"]
    daemon.send(make_stream("dectris-v2", frames, series=number).messages())
    daemon.wait_for_counter("processed", processed + len(frames))
    motors.send(number, range(len(frames)))
    return daemon.next_outcome()


def reload(daemon, analyses, **sections):
    before = daemon.status()["last_reload"]
    daemon.config_file.write_text(yaml.safe_dump(daemon.config | {"analyses": analyses} | sections))
    daemon.process.send_signal(signal.SIGHUP)
    return daemon.status(lambda status: status["last_reload"] != before)["last_reload"]


def check_buffer_then_sample(daemon, address):
    motors, folder = Motors(daemon, address), daemon.folder
    daemon.saved(run_series(motors, 11, BUFFER))
    subtracting = NORMALISED | {"background": {"file": BACKGROUND, "scale": 0.98}}
    analyses = {name: keys | subtracting | {"maps": {"all": [0, 1000]}} for name, keys in FORMS.items()}
    # Both fields rise with the frame's number, so the frames lie on the diagonal.
    assert reload(daemon, analyses, scan={"shape": [7, 7], "x": "x", "y": "i0"})["error"] is None
    outcome = run_series(motors, 12, SAMPLE)
    assert outcome.ledger["complete"] and outcome.ledger["warnings"] == []
    saved = ingestd.open(daemon.saved(outcome)["files"][0])
    assert saved.warnings == []
    for name, keys in FORMS.items():
        curves, average = reference(folder, SAMPLE, I0, keys.get("sectors"))
        _, background = reference(folder, BUFFER, I0, keys.get("sectors"))
        assert_curves(saved.result(name), curves, background)
        assert_curves(summary := saved.summary(name), average, background)
        assert [summary.header[key] for key in ("frames", "averaged", "partial")] == [7, 7, False]
        means = np.nanmean(saved.result(name)["intensity"].reshape(7, -1), axis=1)
        np.testing.assert_allclose(summary["all"], np.where(np.eye(7), means, np.nan), rtol=1e-5)
    return motors


def sections_for(address):
    analyses = {name: keys | NORMALISED for name, keys in FORMS.items()}
    return {"analyses": analyses, "input": streams(address, wait=60), "output": {"files": {"folder": "kept"}}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_poni((folder := tmp_path_factory.mktemp("curves")) / "g.poni", SHAPE, distance=DISTANCE)
    return folder


@pytest.fixture(scope="module")
def motors(folder):
    with Daemon(folder, **sections_for(address := free_address())) as daemon:
        yield check_buffer_then_sample(daemon, address)


@pytest.fixture
def process(folder, monkeypatch):
    monkeypatch.chdir(folder)

    def process(keys, fields=None, frames=SAMPLE, **sections):
        config = {"device": DEVICE, "analyses": {"iq": IQ | keys, "stats": {}}}
        config |= {"corrections": {"invalid_values": [65535]}} | sections
        return ingestd.process(frames, config, fields=fields)

    return process


def test_a_reload_divides_only_the_average_that_it_changes(motors, folder):
    daemon, analyses = motors.daemon, {name: keys | NORMALISED for name, keys in FORMS.items()}
    assert "no field 'I0'; did you mean 'i0'" in reload(daemon, {"iq": IQ | {"normalize": "I0"}})["error"]
    assert reload(daemon, analyses)["outcome"] == "applied"
    messages = list(make_stream("dectris-v2", SAMPLE, series=3).messages())
    daemon.send(messages[:4])
    daemon.wait_for_counter("processed", 17)
    assert reload(daemon, analyses | {"iq": analyses["iq"] | {"scale": 1}})["outcome"] == "applied"
    daemon.send(messages[4:])
    motors.send(3, range(7))
    outcome = daemon.next_outcome()
    assert_curves(outcome.summary("cake"), reference(folder, SAMPLE, I0, 4)[1])
    [(header, before), (_, after)] = outcome.summaries["iq"]
    assert (header["frames"], header["partial"]) == (3, True)
    assert_curves(before, reference(folder, SAMPLE[:3], I0[:3])[1])
    assert_curves(after, reference(folder, SAMPLE[3:], I0[3:], scale=1)[1])


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"bins": 13}, "another radial axis: 12 points"),
        ({"radial_range": [1, 30]}, "another radial axis"),
        ({"normalize": []}, r'normalize is \["i0"\] there and \[\] here'),
        ({"scale": 1}, "scale is 2.5 there and 1.0 here"),
        ({"background": "g.poni"}, "holds no curve"),
    ],
)
@pytest.mark.usefixtures("motors")
def test_a_background_that_does_not_suit_is_refused(process, keys, cause):
    with pytest.raises(UserError, match=cause):
        process(NORMALISED | {"background": BACKGROUND} | keys, {"i0": I0})


def test_frames_with_a_bad_monitor_are_nan_and_not_averaged(process, folder):
    fields = {"i0": [2, 0, -1, np.nan, -2, 3, 1e-3], "t": [0.5, 1, 1, 1, -2, 0.25, 1e3]}
    data = process(NORMALISED | {"normalize": ["i0", "t"]}, fields)
    curves, average = reference(folder, SAMPLE, [1, 0, 0, 0, 0, 0.75, 1])
    assert_curves(data.result("iq"), curves)
    assert_curves(data.summary("iq"), average)
    assert data.summary("iq").header["averaged"] == 3
    [warning] = data.warnings
    assert "i0 or t is not a positive number, the first being 1" in warning


@pytest.mark.kernels
def test_the_average_does_not_depend_on_batches(tmp_path):
    frames, folder = SAMPLE[:5, :6, 12:28], tmp_path
    write_poni(folder / "g.poni", frames.shape[1:])
    analyser = Analyser(folder, analyses={"iq": IQ | {"average": True}})
    whole, *others = (analyser.process(frames, lost=[3], batch=batch) for batch in (None, 1, 3))
    assert all(bits_of(other) == bits_of(whole) for other in others)
    assert_curves(whole.summary("iq"), reference(folder, np.delete(frames, 3, 0), np.ones(4), scale=1)[1])


@pytest.mark.parametrize(
    ("head", "separator", "mark", "encoding"),
    [
        ("# q I sigma\n", "  ", ".", "utf-8"),
        ("Sample: buffer 2\r\n1.0\r\n", "\t", ",", "utf-16"),
        ("q (Å),I,err\n", ",", ".", "utf-8-sig"),
        ("q;I;err\n\n", ";", ",", "cp1252"),
    ],
)
def test_text_backgrounds(process, folder, head, separator, mark, encoding):
    background = np.array([np.linspace(5, 9, 12), np.linspace(0.1, 0.2, 12)])
    rows = np.column_stack([process({}).result("iq")["radial"], *background])
    text = "".join(separator.join(f"{x:.7g}".replace(".", mark) for x in row) + "\n" for row in rows)
    (folder / "b.xye").write_bytes(f"{head}{text}creator: someone\n".encode(encoding))
    data = process({"background": {"file": "b.xye", "scale": 0.98}})
    assert_curves(data.result("iq"), reference(folder, SAMPLE, np.ones(7), scale=1)[0], background)
    assert data.warnings == [] and data.summaries == []


def test_text_backgrounds_that_lack_something(process, folder):
    radial = process({}).result("iq")["radial"]
    np.savetxt("b.dat", np.column_stack([radial, radial])[1:])
    data = process({"background": "b.dat"})
    assert ["has no errors" in data.warnings[0], "NaN in 1 bins" in data.warnings[1]] == [True, True]
    np.savetxt("b.dat", np.column_stack([radial / 10, radial]))
    with pytest.raises(UserError, match="another radial axis"):
        process({"background": "b.dat"})
    (folder / "b.dat").write_text("1 2 3\n2 oops 3\n3 2 3\n")
    with pytest.raises(UserError, match=r"b\.dat:2: expected 3 numbers"):
        process({"background": "b.dat"})


def test_the_fields_of_stored_frames(process):
    given = {"endpoints": "tcp://127.0.0.1:1", "frame_fields": {"x": "a"}}
    data = process({}, {"frame": [6, 0], "x": [5, 4]}, input=given)
    np.testing.assert_array_equal(data.result("stats")["x"], [4, *[np.nan] * 5, 5])
    [warning] = data.warnings
    assert "has no values for some frames" in warning
    for fields, cause in (({"x": [1]}, "1 values for 7 frames"), ({"sum": I0}, "has an array 'sum' too")):
        with pytest.raises(UserError, match=cause):
            process({}, fields)
    assert "give its values to `ingestd.process`" in process(NORMALISED).warnings[0]


@pytest.mark.parametrize("method", ["__init__", "process", "summary"])
def test_a_stage_that_raises_costs_only_its_analysis(process, monkeypatch, method):
    monkeypatch.setattr(CurveStage, method, lambda *_: 1 / 0)
    data = process({"average": True})
    assert data.ledger["failed_analyses"] == ["iq"] and "ZeroDivisionError" in data.warnings[0]
    assert data.analyses == (["iq", "stats"] if method == "summary" else ["stats"])
    assert len(data.result("stats")["sum"]) == 7 and not data.summaries
