"""Writes videos whose class is a disc's colour and its direction, in UCF-101's layout.

One frame says nothing of the direction, since the disc starts anywhere and wraps around the edges.
Optical flow says nothing of the colour, since all colours are the same shade of grey.
"""

import itertools
from pathlib import Path

import cv2
import numpy as np

SIZE, RADIUS, FRAMES = 64, 14, 24
# Steps in blue, green and red that leave the luma as it is.
TINTS = {"red": (-15, -28, 60), "green": (-36, 30, -45), "blue": (70, -4, -19)}
DIRECTIONS = {"down": (1, 0), "left": (0, -1), "right": (0, 1)}


def write(folder: Path, train: int = 60, test: int = 10) -> tuple[Path, Path]:
    """Writes that many videos of each class, and returns the paths of the two split lists."""
    rng = np.random.default_rng(0)
    lines: dict[str, list[str]] = {"train": [], "test": []}
    for number, (colour, direction) in enumerate(itertools.product(TINTS, DIRECTIONS), start=1):
        for index in range(train + test):
            name = f"{colour}_{direction}/v_{index:02}.avi"
            _write_video(folder / name, colour, direction, rng)
            lines["train" if index < train else "test"].append(f"{name} {number}\n")
    for split, names in lines.items():
        (folder / f"{split}list.txt").write_text("".join(names))
    return folder / "trainlist.txt", folder / "testlist.txt"


def _write_video(path: Path, colour: str, direction: str, rng: np.random.Generator) -> None:
    background, disc = _texture(rng), _texture(rng) + TINTS[colour]
    is_disc = (np.hypot(*(np.indices((SIZE, SIZE)) - SIZE // 2)) < RADIUS)[..., None]
    start, step = rng.integers(SIZE, size=2), rng.integers(1, 4) * np.array(DIRECTIONS[direction])
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"XVID"), 25, (SIZE, SIZE))
    for time in range(FRAMES):
        inside, moved = (np.roll(x, start + time * step, axis=(0, 1)) for x in (is_disc, disc))
        writer.write(np.where(inside, moved, background).astype("uint8"))
    writer.release()


def _texture(rng: np.random.Generator) -> np.ndarray:
    coarse = rng.uniform(70, 180, size=(SIZE // 4, SIZE // 4))
    return np.repeat(cv2.resize(coarse, (SIZE, SIZE))[..., None], 3, axis=-1)
