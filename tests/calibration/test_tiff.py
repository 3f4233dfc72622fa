"""Every kind of TIFF gives the numbers that it stores."""

import bz2
import gzip
import struct

import fabio.pilatusimage
import numpy as np
import PIL.Image
import pytest
import tifffile

from ingestd.calibration.digest import file_digest
from ingestd.calibration.images import read_array, read_image, read_mask
from ingestd.errors import ConfigError

IMAGE = np.random.default_rng(0).integers(0, 100, (7, 13))
MASK = IMAGE > 50
COMPRESSIONS = [None, "lzw", "deflate", "adobe_deflate", "packbits", "zstd", "lzma"]
PILLOW_COMPRESSIONS = [None, "tiff_lzw", "tiff_adobe_deflate", "packbits"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "image.tif"


def assert_holds(path, expected):
    np.testing.assert_array_equal(read_array(path), expected, strict=True)


@pytest.mark.parametrize("compression", COMPRESSIONS)
@pytest.mark.parametrize("byteorder", "<>")
@pytest.mark.parametrize("dtype", ["u1", "u2", "i4", "f4"])
def test_compressions_and_byte_orders(path, dtype, byteorder, compression):
    tifffile.imwrite(path, IMAGE.astype(dtype), byteorder=byteorder, compression=compression, rowsperstrip=3)
    assert_holds(path, IMAGE.astype(dtype))


@pytest.mark.parametrize("compression", [*PILLOW_COMPRESSIONS, "group3", "group4", "tiff_ccitt"])
def test_boolean(path, compression):
    PIL.Image.fromarray(MASK).save(path, compression=compression)
    assert_holds(path, MASK)


@pytest.mark.parametrize("dtype", ["u2", "i4", "f4", "f8"])
@pytest.mark.parametrize("byteorder", "<>")
def test_predictors(path, dtype, byteorder):
    tifffile.imwrite(path, IMAGE.astype(dtype), byteorder=byteorder, compression="lzw", predictor=True)
    assert_holds(path, IMAGE.astype(dtype))


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "LA"])
def test_grey_that_an_editor_saved_as_colour(path, mode):
    image = PIL.Image.fromarray(IMAGE.astype("u1")).convert(mode)
    image.save(path)
    assert_holds(path, IMAGE.astype("u1"))
    image.putpixel((0, 0), (9,) * (len(mode) - 1) + (0,))
    image.save(path)
    with pytest.raises(ConfigError, match="save it as a greyscale image"):
        read_array(path)


def test_a_dioptas_mask_is_turned_as_dioptas_turns_frames(tmp_path):
    tiff, text, other = tmp_path / "a.mask", tmp_path / "old.mask", tmp_path / "a.tif"
    PIL.Image.fromarray(MASK[::-1].astype("i4")).save(tiff, "tiff", compression="tiff_adobe_deflate")
    np.savetxt(text, MASK[::-1], fmt="%d")
    for file in (tiff, text):
        np.testing.assert_array_equal(read_image(file), MASK)
    other.write_bytes(tiff.read_bytes())
    np.testing.assert_array_equal(read_mask(other), MASK[::-1], strict=True)
    assert file_digest(other) != file_digest(tiff)
    with text.open("wb") as stream:
        np.save(stream, MASK)
    np.testing.assert_array_equal(read_mask(text), MASK, "Dioptas never writes this")


def test_a_palette_is_not_applied(path):
    inverted = np.tile(np.arange(65535, -1, -257, dtype=np.uint16), (3, 1))
    tifffile.imwrite(path, IMAGE.astype("u1"), photometric="palette", colormap=inverted, metadata=None)
    assert_holds(path, IMAGE.astype("u1"))


@pytest.mark.parametrize("image", [MASK, IMAGE.astype("u1"), IMAGE.astype("u2")], ids=["1", "8", "16"])
def test_white_is_zero_is_not_inverted(path, image):
    tifffile.imwrite(path, image, photometric="miniswhite", metadata=None)
    assert_holds(path, image)


@pytest.mark.parametrize("options", [{"bigtiff": True}, {"imagej": True}, {"tile": (16, 16)}], ids=str)
def test_other_layouts(path, options):
    tifffile.imwrite(path, IMAGE.astype("u2"), **options)
    assert_holds(path, IMAGE.astype("u2"))


@pytest.mark.parametrize(("suffix", "compress"), [(".gz", gzip.compress), (".bz2", bz2.compress)])
def test_a_compressed_file(path, suffix, compress):
    tifffile.imwrite(path, MASK, compression="packbits")
    packed, content = path.with_name(path.name + suffix), compress(path.read_bytes())
    packed.write_bytes(content)
    assert_holds(packed, MASK)
    packed.write_bytes(content[:-10])
    with pytest.raises(ConfigError, match="cut short"):
        read_array(packed)


def test_pilatus_as_fabio_writes_it(path):
    image = IMAGE.astype("i4") - 2
    header = {"Pixel_size": "172e-6 m x 172e-6 m", "Exposure_time": "1.0 s"}
    fabio.pilatusimage.PilatusImage(data=image, header=header).write(str(path))
    assert_holds(path, image)


@pytest.mark.parametrize("private_offset", [300, 1 << 30], ids=["sound", "a tag points outside the file"])
def test_pilatus_with_its_fixed_header_of_4096_bytes(path, private_offset, caplog):
    image = IMAGE.astype("<i4") - 2
    text = b"# Pixel_size 172e-6 m x 172e-6 m\r\n# Count_cutoff 1048500 counts\r\n\0"
    numbers = {256: 13, 257: 7, 258: 32, 259: 1, 262: 1, 273: 4096, 278: 7, 279: image.nbytes, 339: 2}
    tags = [(code, 4, 1, value) for code, value in numbers.items()]
    tags += [(270, 2, len(text), 400), (0x9000, 4, 8, private_offset)]
    header = b"II*\0" + struct.pack("<I", 0x82).ljust(0x82 - 4, b"\0") + struct.pack("<H", len(tags))
    header += b"".join(struct.pack("<HHII", *tag) for tag in sorted(tags))
    path.write_bytes((header.ljust(400, b"\0") + text).ljust(4096, b"\0") + image.tobytes())
    assert_holds(path, image)
    assert not caplog.records


def test_all_pages_are_read_but_not_a_thumbnail(path):
    image = IMAGE.astype("u2")
    tifffile.imwrite(path, image, metadata=None)
    tifffile.imwrite(path, image[::2, ::2], subfiletype=1, metadata=None, append=True)
    assert_holds(path, image)

    tifffile.imwrite(path, image)
    tifffile.imwrite(path, image + 1, append=True)
    assert_holds(path, np.stack([image, image + 1]))
    with pytest.raises(ConfigError, match=r"shape \(2, 7, 13\); one image"):
        read_image(path)


@pytest.mark.parametrize("compression", PILLOW_COMPRESSIONS)
@pytest.mark.parametrize("writer", ["pillow", "tifffile"])
@pytest.mark.parametrize("pages", [1, 2])
def test_a_file_cut_short_anywhere_is_refused_unless_all_its_pixels_are_there(
    path, pages, writer, compression
):
    stack = np.stack([IMAGE + page for page in range(pages)]).astype("u2")
    if writer == "pillow":
        first, *others = map(PIL.Image.fromarray, stack)
        first.save(path, compression=compression, save_all=True, append_images=others)
    else:
        tifffile.imwrite(path, stack.squeeze(), compression=compression and compression.removeprefix("tiff_"))
    content = path.read_bytes()
    assert_holds(path, stack.squeeze())
    for size in range(4, len(content)):
        path.write_bytes(content[:size])
        try:
            assert_holds(path, stack.squeeze())
        except ConfigError as error:
            assert "it is cut short or damaged" in str(error), size
