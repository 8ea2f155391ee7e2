"""Streams batches from disk, a few ahead of the network."""

import dataclasses
import functools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import keras
import numpy as np

from keras_fc.vision.data.image_sets import Sample, labels_of
from keras_fc.vision.data.preparation import Preparation
from keras_fc.vision.hardware import LOADING_THREADS, has_gpu
from keras_fc.vision.progress import progress

BATCHES_AHEAD = 2


@dataclasses.dataclass(frozen=True)
class Source:
    """Inputs that load one at a time. `key` names how they are made from the files."""

    load: Callable[[int, int], np.ndarray]  # From a sample's index and a view's.
    labels: np.ndarray
    key: str
    views: int = 1
    digests: Sequence[str] = ()  # Of the files.

    def __len__(self) -> int:
        return len(self.labels)

    def subset(self, rows: list[int]) -> "Source":
        return Source(lambda index, view: self.load(rows[index], view), self.labels[rows], "")


def source_of(
    samples: Sequence[Sample], load: Callable[[int, int], np.ndarray], name: str, views: int = 1
) -> Source:
    """Returns what `load` makes of the samples. `name` tells it from other ways to load them."""
    return Source(load, labels_of(samples), name, views, [sample.digest for sample in samples])


def views_of(samples: Sequence[Sample], preparation: Preparation, views: int = 1) -> Source:
    """Returns the network's inputs."""

    def load(index: int, view: int) -> np.ndarray:
        return preparation.view(samples[index].path, view, seed=int(samples[index].digest[:8], 16))

    return source_of(samples, load, f"views {preparation}", views)


def canvases_of(samples: Sequence[Sample], preparation: Preparation) -> Source:
    """Returns the squares that `augmentation` takes its crops from."""
    return source_of(
        samples, lambda index, _: preparation.canvas(samples[index].path), f"canvas {preparation}"
    )


class Batches(keras.utils.PyDataset):
    """One view of each sample in order or, with a seed, some epochs of random views and orders.

    Keras's own workers load whole batches, and repeat or drop some when it builds a model on
    them. These threads share out each batch, and a batch depends on nothing but its index.
    """

    def __init__(
        self,
        source: Source,
        batch_size: int,
        seed: int | None = None,
        epochs: Sequence[int] = (0,),
        view: int = 0,
    ) -> None:
        super().__init__()
        self.source, self.batch_size, self.epochs = source, batch_size, epochs
        self.steps_per_epoch = math.ceil(len(source) / batch_size)
        self._order_of = functools.lru_cache(2)(functools.partial(_order, source, seed, view))
        self._pool, self._lock = ThreadPoolExecutor(LOADING_THREADS), threading.Lock()
        self._loading: dict[int, tuple[list[Future[np.ndarray]], np.ndarray]] = {}

    def __len__(self) -> int:
        return self.steps_per_epoch * len(self.epochs)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        if not 0 <= index < len(self):
            raise IndexError(f"`index` must be below {len(self)}. Received: index={index}")
        with self._lock:
            wanted = range(index, min(index + 1 + BATCHES_AHEAD, len(self)))
            self._loading = {i: self._loading.get(i) or self._start_loading(i) for i in wanted}
            inputs, labels = self._loading.pop(index)
        return np.stack([future.result() for future in inputs]), labels

    def _start_loading(self, index: int) -> tuple[list[Future[np.ndarray]], np.ndarray]:
        epoch, step = divmod(index, self.steps_per_epoch)
        batch = self._order_of(self.epochs[epoch])[step * self.batch_size :][: self.batch_size]
        inputs = [self._pool.submit(self.source.load, row, view) for row, view in batch.tolist()]
        return inputs, self.source.labels[batch[:, 0]]


def _order(source: Source, seed: int | None, view: int, epoch: int) -> np.ndarray:
    """Returns the index and the view of each sample of an epoch."""
    if seed is None:
        return np.column_stack([np.arange(len(source)), np.full(len(source), view)])
    rng = np.random.default_rng([seed, epoch])
    rows = rng.permutation(len(source))
    return np.column_stack([rows, rng.integers(source.views, size=len(source))])


def inference_batch_size() -> int:
    return 64 if has_gpu() else 16


def outputs(
    model: keras.Model | None, source: Source, view: int = 0, title: str | None = None
) -> Iterator[np.ndarray]:
    """Yields a model's output for each batch in order, or with no model the batch itself."""
    batches = Batches(source, min(inference_batch_size(), len(source)), view=view)
    show = progress(title, len(source)) if title else None
    for index in range(len(batches)):
        x, labels = batches[index]
        if model is not None:
            if model.jit_compile:  # A shorter last batch would be compiled anew.
                x = np.resize(x, (batches.batch_size, *x.shape[1:]))
            x = model.predict_on_batch(x)[: len(labels)]
        if show:
            show(index * batches.batch_size + len(labels))
        yield x
