"""How a picture becomes the network's square input, in training and in prediction alike."""

import dataclasses
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from keras_fc.vision.data.decoding import Levels, decoded

FRAMINGS = ("crop", "pad", "stretch")
# The side of the smallest random view, as a share of the canvas.
SMALLEST_VIEW = 0.65


def padded(size: int) -> int:
    """Returns the side of the square that crops are taken from: 250 for 224."""
    return round(size * 250 / 224)


def read_image(
    path: Path, size: int, framing: str = "pad", levels: Levels | None = None
) -> np.ndarray:
    """Returns the upright RGB picture as a uint8 square, by one of `FRAMINGS`. It pads in black."""
    image = decoded(path, size, levels)
    if framing == "crop":
        return np.asarray(ImageOps.fit(image, (size, size)))
    if framing == "stretch":
        return np.asarray(image.resize((size, size)))
    # `ImageOps.pad` fails on a picture so thin that a side rounds to zero.
    scale = size / max(image.size)
    width, height = (max(1, round(side * scale)) for side in image.size)
    square = Image.new("RGB", (size, size))
    square.paste(image.resize((width, height)), ((size - width) // 2, (size - height) // 2))
    return np.asarray(square)


@dataclasses.dataclass(frozen=True)
class Preparation:
    """A picture is framed on a square canvas, and the network sees `size` pixels of that.

    Attributes:
        size: The side of the network's input.
        framing: One of `FRAMINGS`.
        levels: The values that are black and white in the deep training images.
    """

    size: int
    framing: str
    levels: Levels | None = None

    @property
    def canvas_size(self) -> int:
        # Stretching is for pictures whose edges matter, so it leaves no margin to cut.
        return self.size if self.framing == "stretch" else padded(self.size)

    def canvas(self, path: Path) -> np.ndarray:
        return read_image(path, self.canvas_size, self.framing, self.levels)

    def view(self, path: Path, view: int = 0, seed: int = 0) -> np.ndarray:
        """View 0 is the centre, 1 its mirror image, and the others are random crops."""
        canvas = self.canvas(path)
        if view < 2:
            start = (self.canvas_size - self.size) // 2
            crop = canvas[start : start + self.size, start : start + self.size]
        else:
            rng = np.random.default_rng([view, seed])
            side = self.canvas_size * rng.uniform(SMALLEST_VIEW, 1)
            left, top = rng.uniform(0, self.canvas_size - side, size=2)
            box = (left, top, left + side, top + side)
            crop = np.asarray(Image.fromarray(canvas).resize((self.size, self.size), box=box))
        return crop[:, ::-1] if view % 2 else crop
