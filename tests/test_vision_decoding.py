"""Every way to store a picture gives the picture."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image, TiffImagePlugin

from keras_fc.vision import DataError, ImageSet, read_image
from keras_fc.vision.data.decoding import checked_levels
from keras_fc.vision.data.preparation import Preparation


def png(path, width, height, depth, colour_type, rows):
    """Writes what Pillow can't: 48-bit colour, or a header with no pixels behind it."""
    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(rows, 1), b"IEND"]
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))
    return path


def deep(scale, offset, dtype, **options):
    def save(image, path):
        values = np.asarray(image, "float64")[..., 0] * scale + offset
        Image.fromarray(values.astype(dtype)).save(path, **options)

    return save


def unsigned_32(image, path):
    values = np.asarray(image, "uint32")[..., 0] * 0x01010101
    Image.fromarray(values.view("int32")).save(path)
    signed, unsigned = (struct.pack("<HHIH", TiffImagePlugin.SAMPLEFORMAT, 3, 1, n) for n in (2, 1))
    path.write_bytes(path.read_bytes().replace(signed, unsigned))


def rotated_16(image, path):
    exif = Image.Exif()
    exif[0x0112] = 6
    deep(16, 0, "uint16", exif=exif)(image.rotate(90, expand=True), path)


def rotated(image, path):
    exif = Image.Exif()
    exif[0x0112] = 6
    image.rotate(90, expand=True).save(path, exif=exif, quality=100)


def with_hidden_colours(image, path):
    pixels = np.array(image.convert("RGBA"))
    pixels[:8] = (255, 0, 0, 0)
    Image.fromarray(pixels).save(path)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("grey.png", lambda image, path: image.convert("L").save(path)),
        ("grey-alpha.png", lambda image, path: image.convert("LA").save(path)),
        ("palette.gif", lambda image, path: image.save(path)),
        ("cmyk.jpg", lambda image, path: image.convert("CMYK").save(path, quality=100)),
        ("16.png", deep(257, 0, "uint16")),
        ("12.tif", deep(16, 0, "uint16")),
        ("big-endian.tif", deep(16, 0, ">u2")),
        ("thermal.tif", deep(4, 29000, "uint16")),
        ("32.tif", deep(1, 0, "int32")),
        ("signed.tif", deep(16, -1000, "int32")),
        ("unsigned.tif", unsigned_32),
        ("float.tif", deep(1 / 255, 0, "float32")),
        ("tiny.tif", deep(1e-9, -1e-7, "float32")),
        ("rotated-12.png", rotated_16),
        ("rotated-12.tif", rotated_16),
        ("rotated.jpg", rotated),
        ("transparent.png", with_hidden_colours),
    ],
)
def test_each_way_to_store_a_picture_gives_the_picture(name, save, tmp_path):
    pixels = np.tile(np.arange(0, 240, 6, dtype="uint8")[None, :, None], (20, 1, 3))
    pixels[:8] = 255
    save(Image.fromarray(pixels), tmp_path / name)
    expected = np.pad(pixels, [(10, 10), (0, 0), (0, 0)])
    np.testing.assert_allclose(read_image(tmp_path / name, 40), expected.astype(int), atol=3)


def test_twelve_bits_of_colour_keep_their_contrast(tmp_path):
    values = np.tile(np.linspace(0, 4095, 16).astype(">u2")[:, None], (16, 1, 3))
    path = png(
        tmp_path / "48.png", 16, 16, 16, 2, b"".join(b"\0" + row.tobytes() for row in values)
    )
    np.testing.assert_allclose(read_image(path, 16), values / 4095 * 255, atol=1)


def test_hot_and_missing_pixels_leave_the_contrast_alone(tmp_path):
    values = np.tile(np.linspace(0, 1, 64, dtype="float32"), (64, 1))
    spoilt = values.copy()
    spoilt[0, :4] = 1e6, np.nan, np.inf, -1e6
    Image.fromarray(spoilt).save(tmp_path / "a.tif")
    np.testing.assert_allclose(
        read_image(tmp_path / "a.tif", 64)[1:, :, 0], 255 * values[1:], atol=1
    )


def test_deep_images_share_the_training_levels_unless_those_would_hide_them(tmp_path):
    ramp = np.tile(np.linspace(0, 1, 16), (16, 1))
    tops = {
        "bright": (4000, "uint16"),
        "dim": (1000, "uint16"),
        "float": (1, "float32"),
        "full": (65535, "uint16"),
    }
    for name, (top, dtype) in tops.items():
        Image.fromarray((ramp * top).astype(dtype)).save(tmp_path / f"{name}.tif")
    files = [(tmp_path / "bright.tif", 0), (tmp_path / "dim.tif", 1)]
    others = [(tmp_path / "full.tif", 0)]
    data = ImageSet.from_files("ab", {"train": files, "validation": others, "test": others})
    preparation = Preparation(16, "stretch", data.levels())
    for name, white in {"bright": 255, "dim": 64, "float": 255, "full": 255}.items():
        found = preparation.view(tmp_path / f"{name}.tif")[..., 0]
        np.testing.assert_allclose(found, ramp * white, atol=1)


def test_a_phones_200_megapixels_are_read_and_pillows_limit_is_left_alone(tmp_path, recwarn):
    width, height, limit = 16320, 12240, Image.MAX_IMAGE_PIXELS
    assert (
        checked_levels(png(tmp_path / "a.png", width, height, 1, 0, bytes(2041 * height))) is None
    )
    assert (Image.MAX_IMAGE_PIXELS, len(recwarn)) == (limit, 0)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [17_400, 100_000])
def test_a_larger_image_is_refused_by_its_header(side, tmp_path):
    with pytest.raises(DataError, match="a.png has more than 300 megapixels"):
        read_image(png(tmp_path / "a.png", side, side, 8, 2, b""), 8)


@pytest.mark.parametrize(
    ("framing", "top_row"),
    [("crop", [100] * 4), ("pad", [0] * 4), ("stretch", [200, 100, 100, 200])],
)
def test_framings(framing, top_row, tmp_path):
    pixels = np.repeat(np.uint8([[200, 100, 100, 200]]), 80, axis=1).repeat(80, axis=0)
    Image.fromarray(pixels).save(tmp_path / "wide.png")
    found = Preparation(32, framing).view(tmp_path / "wide.png")
    assert list(found[0, 4::8, 0]) == top_row


def test_further_views_are_repeatable_crops_and_odd_ones_are_mirrored(tmp_path):
    Image.fromarray(np.tile(np.arange(200, dtype="uint8"), (200, 1))).save(tmp_path / "a.png")
    views = [Preparation(32, "crop").view(tmp_path / "a.png", v, seed=7) for v in (0, 1, 2, 3, 3)]
    spans = [int(view[0, -1, 0]) - int(view[0, 0, 0]) for view in views]
    assert [span > 0 for span in spans] == [True, False, True, False, False]
    assert all(120 < abs(span) < 200 for span in spans)
    assert len({view.tobytes() for view in views}) == 4
