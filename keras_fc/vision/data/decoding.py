"""From any image file to an upright 8-bit sRGB picture."""

import contextlib
import functools
import io
import threading
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pillow_heif
import pyvips
from PIL import Image, ImageCms, ImageOps, TiffImagePlugin, UnidentifiedImageError

from keras_fc.vision.errors import DataError

pillow_heif.register_heif_opener()

MOST_PIXELS = 300_000_000
# A file with one of these endings counts as an image even if Pillow can't read it.
IMAGE_SUFFIXES = {
    *(".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif"),
    *(".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"),
}
# Pillow recognizes these, but has no decoder of its own for them.
NO_PICTURES = {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF"}
# The share of a deep image's pixels, at each end, that may be hot or dead.
OUTLIERS = 0.001
# Levels that leave an image less than this share of the way to white were not made for it.
DARKEST = 0.1

# The values of a deep image that become black and white.
Levels = tuple[float, float]


def is_image(path: Path) -> bool:
    """Whether a file is meant to be an image, by its ending or else by its header."""
    if path.suffix.lower() in IMAGE_SUFFIXES:
        return True
    try:
        with _opened(path) as file:
            return file.format not in NO_PICTURES
    except DataError as error:
        return not isinstance(error.__cause__, UnidentifiedImageError)


def has_further_pages(path: Path) -> bool:
    """Whether an image file holds more pictures than the one that is read."""
    if path.suffix.lower() in (".jpg", ".jpeg"):  # Any others are previews or gain maps.
        return False
    with contextlib.suppress(DataError), _opened(path) as file:
        return getattr(file, "is_animated", False)
    return False  # Decoding it will say what is wrong.


def checked_levels(path: Path) -> Levels | None:
    """Decodes a file as cheaply as shows it to be whole. Returns its levels if it is deep."""
    with _opened(path) as file:
        file.draft(None, (1, 1))
        if (deep := _deep_values(file, path)) is not None:
            return _levels_of(deep[0])
        file.load()
    return None


def decoded(path: Path, size: int, levels: Levels | None = None) -> Image.Image:
    """Returns the picture, on white where it is transparent.

    Args:
        path: The file.
        size: The side that it will be scaled to. A large JPEG decodes at a fraction of its own.
        levels: For an image of more than 8 bits. The default is the image's own.
    """
    with _opened(path) as file:
        file.draft(None, (2 * size, 2 * size))
        image: Image.Image = file
        if (deep := _deep_values(file, path)) is not None:
            values, opacity = deep
            image = Image.fromarray(_as_bytes(values, levels))
            if opacity is not None:
                image.putalpha(Image.fromarray(opacity))
            image.info["exif"] = file.getexif().tobytes()
        ImageOps.exif_transpose(image, in_place=True)
        alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
        image = _in_srgb(image, file.info.get("icc_profile"))
        if alpha is None:
            return image
        return Image.composite(image, Image.new("RGB", image.size, "white"), alpha)


def _in_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    mode = {"L": "L", "LA": "L", "CMYK": "CMYK"}.get(image.mode, "RGB")
    if profile and (transform := _transform_to_srgb(profile, mode)):
        return transform.apply(image.convert(mode))
    return image.convert("RGB")


@functools.lru_cache(16)
def _transform_to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    srgb = ImageCms.createProfile("sRGB")
    try:
        return ImageCms.buildTransform(io.BytesIO(profile), srgb, mode, "RGB")
    except ImageCms.PyCMSError:  # Viewers too ignore a profile that is damaged or doesn't fit.
        return None


def _deep_values(file: Image.Image, path: Path) -> tuple[np.ndarray, np.ndarray | None] | None:
    """Returns the values and any 8-bit opacity of an unloaded file that has more than 8 bits."""
    tags = getattr(file, "tag_v2", {})
    if file.mode.startswith(("I", "F")):
        values = np.asarray(file)
        if file.format == "TIFF" and file.mode == "I":
            is_unsigned = tags.get(TiffImagePlugin.SAMPLEFORMAT, (1,))[0] == 1
            values = values.view("uint32") if is_unsigned else values
        # Pillow respects "white is zero" only up to 8 bits.
        if tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == 0:
            values = -values if file.mode == "F" else ~values
        return values.astype("float32"), None
    is_deep_png = file.format == "PNG" and ";16" in str(getattr(file, "tile", ""))
    is_deep_tiff = 16 in tags.get(TiffImagePlugin.BITSPERSAMPLE, ())
    if not (file.mode.startswith("RGB") and (is_deep_png or is_deep_tiff)):
        return None
    # Pillow would keep only the upper byte of each channel.
    bands = pyvips.Image.new_from_buffer(path.read_bytes(), "", fail_on="truncated").numpy()
    values = (bands[..., :3] if bands.shape[-1] > 2 else bands[..., 0]).astype("float32")
    if not file.has_transparency_data:
        return values, None
    # The alpha channel may have 12 bits too.
    opacity = np.rint(bands[..., -1] * (255 / max(bands[..., -1].max(), 1))).astype("uint8")
    values[opacity == 0] = np.nan  # What can't be seen sets no levels.
    return values, opacity


def _levels_of(values: np.ndarray) -> Levels:
    if not (finite := values[np.isfinite(values)]).size:
        return 0.0, 0.0
    black, white = np.quantile(finite, [OUTLIERS, 1 - OUTLIERS])
    # The few pixels that differ may be the whole subject, as stars are.
    return (
        (float(black), float(white))
        if black < white
        else (float(finite.min()), float(finite.max()))
    )


def _as_bytes(values: np.ndarray, levels: Levels | None) -> np.ndarray:
    black, white = own = _levels_of(values)
    if levels is not None and levels[0] < levels[1]:
        # Shared levels keep one image brighter than another, but suit only one kind of file.
        brightest = (own[1] - levels[0]) / (levels[1] - levels[0])
        black, white = levels if DARKEST <= brightest <= 2 else own
    shares = np.clip((values - black) / ((white - black) or 1), 0, 1)
    return np.rint(255 * np.nan_to_num(shares)).astype("uint8")


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    """Opens a file, and turns whatever goes wrong with it into a `DataError`."""
    try:
        with _pixel_limit(), Image.open(path) as file:
            if file.width * file.height > MOST_PIXELS:
                raise Image.DecompressionBombError
            yield file
    except Image.DecompressionBombError as error:
        raise DataError(
            f"The image {path} has more than {MOST_PIXELS // 10**6} megapixels. Scale it down."
        ) from error
    except MemoryError as error:
        raise DataError(
            f"There is too little memory to decode the image {path}. Scale it down, or close "
            "other programs."
        ) from error
    except Exception as error:  # Pillow's decoders raise errors of many kinds.
        raise DataError(f"The image {path} can't be read: {error}") from error


_lock = threading.Lock()
_limits_found: list[int | None] = []


@contextlib.contextmanager
def _pixel_limit() -> Iterator[None]:
    """Pillow has one limit for the process, so it is ours only while some thread is reading."""
    with _lock:
        _limits_found.append(Image.MAX_IMAGE_PIXELS)
        Image.MAX_IMAGE_PIXELS = MOST_PIXELS
    try:
        yield
    finally:
        with _lock:
            Image.MAX_IMAGE_PIXELS = _limits_found.pop()
