import hashlib
import json

import cbor2
import numpy as np
import pyFAI
import pytest

from ingestd.errors import UserError
from ingestd.simulator.compress import compress
from ingestd.simulator.frames import make_frames
from ingestd.simulator.geometry import module_gaps, poni_text
from ingestd.simulator.streams import make_stream
from ingestd.simulator.streams.base import PIXEL_TYPES
from tests.commands import sample

FRAMES = make_frames("powder", (20, 33), "uint16", 3)
MASK = FRAMES[0] == 65535


def load_cbor(message):
    (part,) = message
    assert part.startswith(b"\xd9\xd9\xf7")
    return cbor2.loads(part[3:])


@pytest.mark.parametrize(("detail", "parts"), [("none", 1), ("basic", 2), ("all", 8)])
def test_v1_header(detail, parts):
    start = make_stream("dectris-v1", FRAMES, header_detail=detail, mask=MASK, start_appendix="text").start()
    assert (len(start), start[-1]) == (parts + 1, b"text")
    if detail == "all":
        assert json.loads(start[4])["shape"] == [33, 20]
        assert start[5] == MASK.astype("<u4").tobytes()


@pytest.mark.parametrize(
    ("encoding", "dtype", "name"),
    [("bslz4", "<u4", "bs32-lz4<"), ("lz4", "u1", "lz4<"), ("none", ">i2", ">")],
)
def test_v1_image(encoding, dtype, name):
    frames = FRAMES.astype(dtype)
    stream = make_stream("dectris-v1", frames, encoding, series=4, appendix=lambda frame: {"i0": frame})
    first, description, payload, times, appendix = stream.image(7)
    digest = hashlib.md5(description).hexdigest()
    assert json.loads(first) == {"frame": 7, "hash": digest, "htype": "dimage-1.0", "series": 4}
    assert json.loads(description) == {
        "encoding": name,
        "htype": "dimage_d-1.0",
        "shape": [33, 20],
        "size": len(payload),
        "type": frames.dtype.name,
    }
    assert payload == compress(frames[1], encoding)
    assert json.loads(times)["start_time"] == 7_000_000
    assert json.loads(appendix) == {"i0": 7}


@pytest.mark.parametrize("number", [0, 23, 24, 255, 256, 65535, 65536, 2**32])
def test_v2_image_is_what_an_encoder_would_write(number):
    stream = make_stream("dectris-v2", FRAMES, channels=["low", "high"], appendix={"i0": 1.5})
    image = load_cbor(stream.image(number))
    assert (image["image_id"], image["user_data"]) == (number, {"i0": 1.5})
    assert image["start_time"] == [number * 50_000, 50_000_000]
    for offset, channel in enumerate(["low", "high"]):
        payload = cbor2.CBORTag(56500, ["bslz4", 2, compress(FRAMES[(number + offset) % 3], "bslz4")])
        expected = cbor2.dumps(cbor2.CBORTag(40, [[20, 33], cbor2.CBORTag(69, payload)]))
        assert cbor2.dumps(image["data"][channel]) == expected
    assert cbor2.dumps("image_id") + cbor2.dumps(number) in stream.image(number)[0]


def test_v2_series_have_identities_of_their_own():
    stream = make_stream("dectris-v2", FRAMES.astype(">f4"), "none", count=5, mask=MASK)
    start, *images, end = map(load_cbor, stream.messages())
    assert (start["number_of_images"], len(images), end["type"]) == (5, 5, "end")
    assert start["pixel_mask"]["threshold_1"].value[1].value == MASK.astype("<u4").tobytes()
    assert images[0]["data"]["threshold_1"].value[1] == cbor2.CBORTag(81, FRAMES[0].astype(">f4").tobytes())
    following = load_cbor(stream.next_series().start())
    assert following["series_id"] == 2
    assert following["series_unique_id"] != start["series_unique_id"] == end["series_unique_id"]


@pytest.mark.parametrize("dtype", PIXEL_TYPES)
def test_what_is_announced_agrees_with_the_pixels_and_the_poni_file(tmp_path, dtype):
    frames = make_frames("crystal", (40, 66), dtype, 1, brightness=1e6)
    counts = frames[0][~module_gaps((40, 66))]
    v1 = json.loads(make_stream("dectris-v1", frames).start()[1])
    v2 = load_cbor(make_stream("dectris-v2", frames).start())
    assert v1.get("countrate_correction_count_cutoff") == v2.get("saturation_value")
    assert counts.max() <= v2.get("saturation_value", np.inf)

    (tmp_path / "a.poni").write_text(poni_text((40, 66)))
    geometry = pyFAI.load(str(tmp_path / "a.poni"))
    stated = pytest.approx([geometry.dist, geometry.wavelength * 1e10, geometry.pixel2, geometry.pixel1])
    assert [v1[key] for key in ("detector_distance", "wavelength", "x_pixel_size", "y_pixel_size")] == stated
    x, y, z = v2["detector_translation"]
    assert [-z, v2["incident_wavelength"], v2["pixel_size_x"], v2["pixel_size_y"]] == stated
    assert [y, x] == pytest.approx([geometry.poni1, geometry.poni2])


def test_array_dialects():
    def headers(dialect, frames, encoding=None):
        stream = make_stream("array", frames, encoding, count=1, dialect=dialect)
        return [json.loads(message[0]) for message in stream.messages()]

    layout = {"shape": [20, 33], "type": "uint16", "frame": 0}
    assert headers("pyzmq", FRAMES.astype(">i4")) == [{"dtype": ">i4", "shape": [20, 33]}]
    assert headers("array-1.0", FRAMES.astype(">u2"), "lz4") == [
        {"htype": "array-1.0", "endianness": "big", "encoding": "lz4", **layout}
    ]
    assert headers("stins", FRAMES) == [
        {"htype": "header", "filename": "series_1.h5", "msg_number": 0},
        {"htype": "image", "compression": "none", "msg_number": 1, **layout},
        {"htype": "series_end", "msg_number": 2},
    ]


def test_sls_ports():
    _, lower = make_stream("sls", FRAMES, channels=2).ports()
    header, pixels = lower.image(0)
    expected = {"row": 1, "detshape": [1, 2], "shape": [33, 20], "frameIndex": 0, "size": len(pixels)}
    assert json.loads(header).items() >= expected.items()
    assert pixels == FRAMES[1].tobytes()


def test_keys_come_in_the_order_of_real_streams():
    ours = make_stream("dectris-v1", FRAMES).image(0)
    for part, number in [(0, 10), (1, 11), (3, 13)]:
        real = sample(f"v1_eiger1_4m/streamfile_{number}").read_bytes()
        assert list(json.loads(ours[part])) == list(json.loads(real))
    real = load_cbor([sample("v2_eiger2_16m/image.cbor").read_bytes()])
    assert list(load_cbor(make_stream("dectris-v2", FRAMES).image(0))) == list(real)
    assert sample("captures/sls_jungfrau.zmqcap").read_bytes().endswith(make_stream("sls", FRAMES).end()[0])


@pytest.mark.parametrize(
    ("format", "frames", "options", "complaint"),
    [
        ("eiger", FRAMES, {}, "unknown format"),
        ("dectris-v1", FRAMES, {"encoding": "bszstd"}, "cannot carry bszstd"),
        ("dectris-v1", FRAMES, {"channels": 2}, "one channel"),
        ("dectris-v2", FRAMES, {"header_detail": "most"}, "header detail"),
        ("array", FRAMES, {"dialect": "mflow"}, "unknown dialect"),
        ("sls", FRAMES.astype(np.float32), {}, "cannot carry float32"),
        ("sls", FRAMES.astype(">u2"), {}, "little-endian"),
    ],
)
def test_what_a_format_cannot_say_is_refused(format, frames, options, complaint):
    with pytest.raises(UserError, match=complaint):
        make_stream(format, frames, **options)
