"""Recognize actions with a network on frames and one on optical flow, each label-consistent.

    python examples/two_stream/train.py     # videos that it makes itself, no download
    python examples/two_stream/train.py UCF-101 trainlist01.txt testlist01.txt --network vgg16

Each stream's scores are averaged over a video, and the two are then fused. Repeat a command to
resume it.
"""

import argparse
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import moving_discs
import numpy as np
import video_frames
import video_sources
from keras import KerasTensor, layers
from sklearn.metrics import average_precision_score
from video_sources import VideoSet

import keras_fc
from keras_fc.vision import DataError, padded
from keras_fc.vision.data.batches import Source, outputs, source_of
from keras_fc.vision.results import run_folder
from keras_fc.vision.training import fitting
from keras_fc.vision.training.augmenting import compilable
from keras_fc.vision.training.schedule import Schedule

STREAMS: dict[str, Callable[[Path, int, int], np.ndarray]] = {
    "spatial": video_frames.frame,
    "temporal": video_frames.flow,
}
DEFAULTS: dict[str, dict[str, Any]] = {
    "small": {"image_size": 56, "learning_rate": 1e-3, "epochs": 5, "snippets": 5},
    "vgg16": {"image_size": 224, "learning_rate": 1e-5, "epochs": 50, "snippets": 25},
}
RGB = 3


def small_net(x: KerasTensor) -> KerasTensor:
    for filters in (16, 32, 64):
        x = layers.Conv2D(filters, 3, strides=2, padding="same", use_bias=False)(x)
        x = layers.ReLU()(layers.BatchNormalization(momentum=0.9)(x))
    return layers.GlobalMaxPooling2D()(x)


def vgg16(x: KerasTensor, weights: str | None) -> KerasTensor:
    """On flow, every channel starts with the mean of the first layer's colour kernels."""
    net = keras.applications.VGG16(weights=weights)
    _, first, *hidden, _ = net.layers
    if (channels := x.shape[-1]) == RGB:
        x = first(keras.applications.vgg16.preprocess_input(x))
    else:
        kernel, bias = first.get_weights()
        first = layers.Conv2D.from_config(first.get_config())
        x = first(x)
        first.set_weights([kernel.mean(axis=2, keepdims=True).repeat(channels, axis=2), bias])
    for layer in hidden:
        x = layer(x)
    return layers.Dropout(0.5)(x)


def stream_model(args: argparse.Namespace, shape: tuple[int, ...], classes: int) -> keras.Model:
    """Returns the plain network, which takes the central crop of its input."""
    inputs = keras.Input(shape)
    x = layers.CenterCrop(args.image_size, args.image_size)(inputs)
    feature = small_net(x) if args.network == "small" else vgg16(x, args.weights)
    return keras.Model(inputs, layers.Dense(classes, "softmax")(feature))


def model_to_train(args: argparse.Namespace, net: keras.Model) -> keras.Model:
    """Returns `net` behind a random shift, with label consistency."""
    inputs = keras.Input(net.input_shape[1:])
    # No flips or rotations, which would change the direction of a motion.
    shift = (1 - args.image_size / inputs.shape[1]) / 2
    shifted = compilable(layers.RandomTranslation(shift, shift, interpolation="nearest"))(inputs)
    return keras_fc.regularize(
        keras.Model(inputs, net(shifted)),
        consistency=args.consistency,
        stop_task_gradient=args.stop_task_gradient,
    )


def snippets(data: VideoSet, split: str, stream: str, size: int, count: int) -> Source:
    """Returns a split's videos, each with a view for each of `count` snippets."""
    samples = data.splits[split]

    def load(index: int, view: int) -> np.ndarray:
        path = samples[index].path
        start = video_frames.starts(data.frame_counts[path], count)[view]
        return STREAMS[stream](path, start, size)

    return source_of(samples, load, f"{stream} {size} {count}", views=count)


def stream_scores(args: argparse.Namespace, data: VideoSet, stream: str) -> np.ndarray:
    """Trains one stream, and returns its mean probabilities for each test video."""
    print(f"\nThe {stream} stream")
    keras.utils.set_random_seed(args.seed)
    size = padded(args.image_size)
    train, test = (snippets(data, s, stream, size, args.snippets) for s in ("train", "test"))
    net = stream_model(args, train.load(0, 0).shape, len(data.class_names))
    fitting.fit(
        model_to_train(args, net),
        keras.optimizers.Adam(args.learning_rate),
        train,
        snippets(data, "validation", stream, size, 1),
        schedule=Schedule(args.epochs),
        folder=args.output / stream,
        batch_size=args.batch_size,
        seed=args.seed,
    )
    net.save(args.output / f"{stream}.keras")
    views = [np.concatenate(list(outputs(net, test, view))) for view in range(test.views)]
    return np.mean(views, axis=0)


def fused(spatial: np.ndarray, temporal: np.ndarray) -> np.ndarray:
    """Returns the geometric mean, so that what one stream rules out stays out."""
    means = np.sqrt(spatial.astype("float64") * temporal) + np.finfo("float64").tiny
    return means / means.sum(axis=1, keepdims=True)


def measures(scores: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """Returns accuracy over videos that have a class, and mAP over classes that have a video."""
    is_right = labels[np.arange(len(labels)), scores.argmax(axis=1)]
    present = np.flatnonzero(labels.any(axis=0))
    precisions = [average_precision_score(labels[:, index], scores[:, index]) for index in present]
    return {
        "accuracy": float(is_right[labels.any(axis=1)].mean()),
        "mean_average_precision": float(np.mean(precisions)),
    }


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("data", type=Path, nargs="*", help="a folder of class folders, and two lists of its videos")
    add("--background", help="the class folder, if any, whose test videos have no class")
    add("--network", choices=DEFAULTS, default="small", help="default: %(default)s")
    add("--weights", default="imagenet", help="for vgg16: imagenet, a file, or none")
    add("--consistency", type=float, help="a fixed strength, 0 for none; default: the recipe")
    add("--stop-task-gradient", action="store_true", help="LCNN-1; needs --consistency")
    add("--snippets", type=int, help="the number of places to look at in a video")
    add("--epochs", type=int, help="an epoch takes one snippet of each video")
    add("--learning-rate", type=float, help="Adam's")
    add("--batch-size", type=int, default=16)
    add("--seed", type=int, default=0)
    add("--output", type=Path, default="runs/two_stream", help="default: %(default)s")
    args = parser.parse_args(argv)

    if len(args.data) not in (0, 3):
        parser.error("give a folder of videos, a training list and a test list, or none of them")
    for name, value in DEFAULTS[args.network].items():
        if getattr(args, name, None) is None:
            setattr(args, name, value)
    for name in ("snippets", "epochs", "learning_rate", "batch_size"):
        if not 0 < getattr(args, name) < math.inf:
            parser.error(f"--{name.replace('_', '-')} must be positive: {getattr(args, name)}")
    for name in ("consistency", "seed"):
        if not 0 <= (getattr(args, name) or 0) < math.inf:
            parser.error(f"--{name} is out of range: {getattr(args, name)}")
    if args.stop_task_gradient and not args.consistency:
        parser.error("--stop-task-gradient needs a positive --consistency")
    args.weights = None if args.weights == "none" else args.weights
    return args


def main(argv: list[str] | None = None) -> dict[str, dict[str, float]]:
    args = parse(argv)
    made = args.output / "videos"
    root, train_list, test_list = args.data or (made, *moving_discs.write(made))
    try:
        data = video_sources.from_lists(root, train_list, test_list, args.background)
        free_to_change = ("data", "output", "epochs")
        settings = {name: value for name, value in vars(args).items() if name not in free_to_change}
        run_folder.claim(args.output, settings, data.splits, updates=False)
        scores = {stream: stream_scores(args, data, stream) for stream in STREAMS}
    except (DataError, FloatingPointError) as error:
        sys.exit(f"error: {error}")

    scores["fused"] = fused(*scores.values())
    result = {name: measures(values, data.test_labels) for name, values in scores.items()}
    run_folder.write_json(args.output / "class_names.json", data.class_names)
    run_folder.write_json(args.output / "result.json", result)
    print(f"\n{len(data.test_labels):,} test videos\n{'Stream':<10}{'Accuracy':>9}{'mAP':>9}")
    for name, found in result.items():
        print(f"{name:<10}{found['accuracy']:>9.1%}{found['mean_average_precision']:>9.1%}")
    return result


if __name__ == "__main__":
    main()
