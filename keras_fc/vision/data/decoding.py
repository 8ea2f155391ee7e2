"""From any image file to an upright 8-bit RGB picture."""

import contextlib
import threading
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, TiffImagePlugin, UnidentifiedImageError

from keras_fc.vision.errors import DataError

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


def checked_levels(path: Path) -> Levels | None:
    """Decodes a file as cheaply as shows it to be whole. Returns its levels if it is deep."""
    with _opened(path) as file:
        file.draft(None, (1, 1))
        values = _deep_values(file)
        file.load()
    return None if values is None else _levels_of(values)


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
        if (values := _deep_values(file)) is not None:
            image = Image.fromarray(_as_bytes(values, levels))
            image.info["exif"] = file.getexif().tobytes()
        ImageOps.exif_transpose(image, in_place=True)
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return image.convert("RGB")


def _deep_values(file: Image.Image) -> np.ndarray | None:
    """Returns the values of a file that is not yet loaded, if it has more than 8 bits."""
    if file.mode == "RGB" and "RGB;16" in str(getattr(file, "tile", "")):
        return np.asarray(file, "float32") * 257  # Pillow keeps only the upper bytes.
    if not file.mode.startswith(("I", "F")):
        return None
    values = np.asarray(file)
    if isinstance(file, TiffImagePlugin.TiffImageFile) and file.mode == "I":
        is_unsigned = file.tag_v2.get(TiffImagePlugin.SAMPLEFORMAT, (1,))[0] == 1
        values = values.view("uint32") if is_unsigned else values
    return values.astype("float32")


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
