"""Every way to store a picture gives the picture."""

import io
import struct
import zlib

import numpy as np
import pytest
import pyvips
from PIL import Image, ImageCms, ImageFile, TiffImagePlugin

from keras_fc.vision import DataError, read_image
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
    image.rotate(90, expand=True).save(path, exif=exif.tobytes(), quality=100)


def with_hidden_colours(image, path):
    pixels = np.array(image.convert("RGBA"))
    pixels[:8] = (255, 0, 0, 0)
    Image.fromarray(pixels).save(path)


def deep_colour(mode, opaque=65535, turned=False, **options):
    """Twelve bits in channels of 16. What is transparent hides a far brighter colour."""

    def save(image, path):
        values = np.asarray(image.rotate(90 * turned, expand=True).convert(mode), "uint16") * 16
        if mode.endswith("A"):
            values[..., -1] = opaque
            values[:4, :, :-1], values[:4, :, -1] = 50000, 0
        kind = "grey16" if mode == "LA" else "rgb16"
        stored = pyvips.Image.new_from_array(values, interpretation=kind).copy()
        stored.set_type(pyvips.GValue.gint_type, "orientation", 6 if turned else 1)
        stored.write_to_file(path, **options)

    return save


def white_is_zero(save):
    def save_negative(image, path):
        save(Image.fromarray(~np.asarray(image)), path)
        tag = TiffImagePlugin.PHOTOMETRIC_INTERPRETATION
        black, white = (struct.pack("<HHIH", tag, 3, 1, n) for n in (1, 0))
        path.write_bytes(path.read_bytes().replace(black, white))

    return save_negative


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
        ("iphone.HEIC", lambda image, path: image.save(path, quality=-1)),
        ("rotated.heic", rotated),
        ("rgba-12.png", deep_colour("RGBA")),
        ("rgba-all-12.png", deep_colour("RGBA", opaque=4095)),
        ("grey-alpha-12.png", deep_colour("LA")),
        ("rgba-12.tif", deep_colour("RGBA", compression="lzw")),
        ("rotated-rgb-12.png", deep_colour("RGB", turned=True)),
        ("rotated-rgb-12.tif", deep_colour("RGB", turned=True)),
        ("negative-8.tif", white_is_zero(deep(1, 0, "uint8"))),
        ("negative-12.tif", white_is_zero(deep(16, 0, "uint16"))),
        ("negative-float.tif", white_is_zero(deep(1 / 255, 0, "float32"))),
        ("bad-profile.png", lambda image, path: image.save(path, icc_profile=b"damaged")),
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


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.heic", "a.tif", "a.webp", "deep.png"])
def test_a_colour_profile_is_applied(name, tmp_path):
    wide = pyvips.Image.profile_load("p3")
    colours = np.uint8([[(0, 0, 0), (200, 40, 40), (40, 200, 40), (255, 255, 255)]])
    look = Image.fromarray(colours.repeat(64, axis=0).repeat(16, axis=1))
    stored = ImageCms.profileToProfile(look, ImageCms.createProfile("sRGB"), io.BytesIO(wide))
    assert np.abs(np.asarray(stored, int) - look).max() > 30
    if name == "deep.png":
        values = np.asarray(stored, "uint16") * 257
        deep = pyvips.Image.new_from_array(values, interpretation="rgb16")
        deep.write_to_file(tmp_path / name, profile="p3")
    else:
        stored.save(tmp_path / name, icc_profile=wide, **{} if "tif" in name else {"quality": 100})
    np.testing.assert_allclose(read_image(tmp_path / name, 64)[8:9, 8::16], colours * 1.0, atol=8)


def test_a_deep_colour_file_that_is_cut_short_is_refused(tmp_path):
    rows = (b"\0" + np.random.default_rng(0).bytes(64 * 8)) * 32
    with pytest.raises(DataError, match="cut.png can't be read"):
        checked_levels(png(tmp_path / "cut.png", 64, 64, 16, 6, rows))


def test_too_little_memory_is_named(tmp_path, monkeypatch):
    def allocate(_):
        raise MemoryError

    Image.new("RGB", (8, 8)).save(tmp_path / "a.jpg")
    monkeypatch.setattr(ImageFile.ImageFile, "load_prepare", allocate)
    with pytest.raises(DataError, match="too little memory to decode the image .*a.jpg"):
        read_image(tmp_path / "a.jpg", 8)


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
    preparation = Preparation(16, "stretch", checked_levels(tmp_path / "bright.tif"))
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
