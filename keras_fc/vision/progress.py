"""Telling the user how far a run is."""

import re
import sys
import time
from collections.abc import Callable

import keras

SECONDS_BETWEEN_LINES = 30
UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def is_watched() -> bool:
    """Whether the output goes to a terminal or a notebook, where a line can be redrawn."""
    return sys.stdout.isatty() or "ipykernel" in sys.modules


def progress(title: str, images: int) -> Callable[[int], None]:
    """Prints a title. Returns a function that takes the images done, and shows the time left."""
    print(title, flush=True)
    if is_watched():
        return keras.utils.Progbar(images, unit_name="image").update
    began = last_line = time.monotonic()

    def write_line(done: int) -> None:
        nonlocal last_line
        if (now := time.monotonic()) - last_line > SECONDS_BETWEEN_LINES:
            last_line, left = now, (now - began) * (images - done) / done
            print(f"  {done:,} of {images:,} images, {left / 60:.1f} minutes left", flush=True)

    return write_line


def printable(name: str) -> str:
    """Returns a name with any line break, terminal code or undecodable byte spelled out."""
    return UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], name)
