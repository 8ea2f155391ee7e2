"""The two streams' inputs at a place in a video: a frame, and the optical flow that follows it."""

import itertools
from pathlib import Path

import cv2
import numpy as np

from keras_fc.vision import DataError

FLOW_FIELDS = 10
# Flow is cut at this many pixels a frame, and stretched to the range of centred pixel values.
MAX_FLOW = 20


def count_frames(path: Path) -> int:
    """Decodes the whole video, since headers can be wrong and a bad file should stop a run now."""
    capture = cv2.VideoCapture(str(path))
    count = sum(1 for _ in iter(capture.grab, False))
    if count <= FLOW_FIELDS:
        raise DataError(
            f"{path} must be a video of more than {FLOW_FIELDS} frames. Received: {count} frames"
        )
    _frames(path, count - FLOW_FIELDS - 1, FLOW_FIELDS + 1, size=8)
    return count


def starts(frame_count: int, snippets: int) -> np.ndarray:
    """Returns the first frames of snippets that are spread evenly over a video."""
    return ((np.arange(snippets) + 0.5) * (frame_count - FLOW_FIELDS) / snippets).astype(int)


def frame(path: Path, start: int, size: int) -> np.ndarray:
    """Returns the frame in the middle of a snippet, as a square RGB image."""
    (image,) = _frames(path, start + FLOW_FIELDS // 2, 1, size)
    return cv2.cvtColor(image, cv2.COLOR_BGR2RGB)


def flow(path: Path, start: int, size: int) -> np.ndarray:
    """Returns a snippet's flow: a channel rightwards and one downwards for each pair of frames."""
    images = _frames(path, start, FLOW_FIELDS + 1, size)
    greys = [cv2.cvtColor(image, cv2.COLOR_BGR2GRAY) for image in images]
    method = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_FAST)
    fields = [method.calc(a, b, None) for a, b in itertools.pairwise(greys)]
    return np.clip(np.concatenate(fields, axis=-1) / MAX_FLOW, -1, 1) * 127


def _frames(path: Path, start: int, count: int, size: int) -> list[np.ndarray]:
    capture = cv2.VideoCapture(str(path))
    capture.set(cv2.CAP_PROP_POS_FRAMES, start)
    images = []
    for index in range(start, start + count):
        found, image = capture.read()
        if not found:
            raise DataError(f"Frame {index} of {path} can't be reached. Encode the video again.")
        images.append(cv2.resize(image, (size, size), interpolation=cv2.INTER_AREA))
    return images
