"""The `finetune` and `predict` commands."""

import argparse
import contextlib
import io
import logging
import os
import sys
from typing import Any

from keras_fc.vision.data.preparation import FRAMINGS
from keras_fc.vision.errors import DataError
from keras_fc.vision.finetuning import finetune
from keras_fc.vision.results import predicting
from keras_fc.vision.settings import (
    DEFAULT_MINUTES,
    DEFAULT_NETWORK,
    OPTIMIZERS,
    REGULARIZERS,
    Settings,
)

FINETUNE = """Train a classifier on your images. With no options: solve the head of a pretrained
network, then fine-tune with the recipe for as long as that pays. Repeat a command to resume it."""
PREDICT = "Write the class of each image to standard output, as CSV."


def _add_finetune_options(parser: argparse.ArgumentParser) -> None:
    add, switch = parser.add_argument, argparse.BooleanOptionalAction
    add("data", help="a folder of class folders or of splits, or a tensorflow-datasets name")
    add("--output", metavar="DIR", default="runs/finetune", help="default: %(default)s")
    add(
        "--minutes",
        type=float,
        help=f"for the whole run; default: {DEFAULT_MINUTES}, or no limit with --epochs",
    )
    add("--network", help=f"vgg16, resnet50 or a KerasHub preset; default: {DEFAULT_NETWORK}")
    add("--framing", choices=FRAMINGS, help="how a picture becomes a square; default: crop")
    add(
        "--paper",
        action="store_true",
        help="take the defaults from Li and Maki: ResNet50, 260 epochs",
    )

    add = parser.add_argument_group(
        "regularizers", "One with no X takes the paper's strength."
    ).add_argument
    add(
        "--recipe", action=switch, help="on unless --contraction, --consistency or --paper is given"
    )
    for name in REGULARIZERS:
        add(f"--{name.replace('_', '-')}", type=float, nargs="?", const=True, metavar="X")

    add = parser.add_argument_group("training").add_argument
    add("--epochs", type=int, metavar="N", help="fine-tune for this many, whether or not it pays")
    add(
        "--head-epochs",
        type=int,
        metavar="N",
        help="train the head by gradient, and don't solve it",
    )
    add(
        "--both-stages",
        action=switch,
        help="a convnet's head sees its last two stages; default: on, as --recipe is",
    )
    add("--last-stage", action=switch, help="freeze all earlier stages; default: on a CPU")
    add(
        "--cache",
        metavar="DIR",
        help="keep the frozen stages' output here, for other runs to share",
    )
    add("--optimizer", choices=OPTIMIZERS, help="default: adam")
    add("--learning-rate", type=float, metavar="X")
    add("--head-learning-rate", type=float, metavar="X", help="with --head-epochs; default: 1e-4")
    add("--epsilon", type=float, metavar="X", help="default: 1e-10 for rmsprop, 1e-7 for adam")
    add("--batch-size", type=int, metavar="N", help="default: 32")
    add("--image-size", type=int, metavar="N", help="default: the network's own")
    add("--weights", help="for vgg16 and resnet50: imagenet (default), a file, or none")
    add("--precision", metavar="POLICY", help="a Keras dtype policy; default: the fastest here")
    add("--tfds-dir", metavar="DIR", help="where tensorflow-datasets keeps its data")
    add("--seed", type=int, metavar="N")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="keras-fc", description="From a folder of photos to a classifier and its answers."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    _add_finetune_options(
        commands.add_parser("finetune", help="train a classifier", description=FINETUNE)
    )
    add = commands.add_parser("predict", help="classify images", description=PREDICT).add_argument
    add("run", metavar="DIR", help="the output folder of finetune")
    add("paths", metavar="PATH", nargs="+", help="an image, or a folder to search at any depth")
    add("--top", type=int, default=1, metavar="N", help="classes for each image; default: 1")
    return parser


def run(argv: list[str] | None = None) -> Any:
    """Runs a command. What the user can put right ends it with one line, and no traceback."""
    parser = _parser()
    options = {
        name: value for name, value in vars(parser.parse_args(argv)).items() if value is not None
    }
    command = options.pop("command")
    # TensorFlow takes the first calls of our several models for one that it keeps tracing again.
    logging.getLogger("tensorflow").addFilter(lambda line: "retracing" not in line.getMessage())
    try:
        return _predict(**options) if command == "predict" else _finetune(parser, **options)
    except KeyboardInterrupt:
        advice = " Repeat the command to resume it." if command == "finetune" else ""
        print(f"\nInterrupted.{advice}", file=sys.stderr)
        sys.exit(130)
    except BrokenPipeError:  # The reader, such as `head`, has had enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except (DataError, FloatingPointError, OSError) as error:
        sys.exit(f"error: {error}")


def _finetune(parser: argparse.ArgumentParser, data: str, output: str, **options: Any) -> Any:
    try:
        Settings(**options)
    except ValueError as error:
        parser.error(str(error))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    return finetune(data, output, **options)


def _predict(run: str, paths: list[str], top: int) -> None:
    unreadable = []

    def report(error: DataError) -> None:
        unreadable.append(str(error))
        print(f"error: {error}", file=sys.stderr)

    table = sys.stdout
    if isinstance(table, io.TextIOWrapper):  # A file's name keeps its bytes, whatever they are.
        table.reconfigure(encoding="utf-8", errors="surrogateescape", newline="")
    title = "Predicting" if sys.stderr.isatty() and not table.isatty() else None
    with contextlib.redirect_stdout(sys.stderr):
        predicting.write_csv(
            predicting.predictions(run, paths, top=top, on_error=report, title=title), table
        )
    table.flush()
    if unreadable:
        sys.exit(f"error: files that were left out: {len(unreadable):,}")
