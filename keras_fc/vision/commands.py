"""The `finetune`, `predict` and `export` commands."""

import argparse
import contextlib
import io
import logging
import os
import sys
from typing import Any

from keras_fc.vision.data.preparation import FRAMINGS
from keras_fc.vision.data.sheets import SHEET_OPTIONS
from keras_fc.vision.errors import DataError
from keras_fc.vision.finetuning import finetune
from keras_fc.vision.results import predicting
from keras_fc.vision.results.exporting import EXPORT_HELP, add_export_options, export
from keras_fc.vision.settings import (
    DEFAULT_MINUTES,
    DEFAULT_NETWORK,
    OPTIMIZERS,
    REGULARIZERS,
    Settings,
)

FINETUNE = """Train a classifier on your photos, and write a report that says what to fix. With no
options: solve the head of a pretrained network, then fine-tune where that can show a gain. Repeat
the command to resume it, or to update the model after you have added or moved photos."""
PREDICT = "Write the class of each image, and whether it is a known kind, as CSV."


def _add_finetune_options(parser: argparse.ArgumentParser) -> None:
    add, switch = parser.add_argument, argparse.BooleanOptionalAction
    add(
        "data",
        help="a folder of class folders or of splits, a sheet of files and labels (CSV or Excel), "
        "or a tensorflow-datasets name",
    )
    add("--output", metavar="DIR", default="runs/finetune", help="default: %(default)s")
    add(
        "--minutes",
        type=float,
        metavar="M",
        help=f"for the whole run; default: {DEFAULT_MINUTES}, or no limit with --epochs",
    )
    add("--epochs", type=int, metavar="N", help="fine-tune for exactly this many; 0 for none")
    add(
        "--network",
        metavar="NAME",
        help=f"vgg16, resnet50 or a KerasHub preset; default: {DEFAULT_NETWORK}",
    )
    add("--framing", choices=FRAMINGS, help="how a picture becomes a square; default: crop")

    add = parser.add_argument_group("sheets").add_argument
    for name, description in SHEET_OPTIONS.items():
        add(f"--{name.replace('_', '-')}", metavar="NAME", help=description)

    add = parser.add_argument_group("training").add_argument
    add("--last-stage", action=switch, help="freeze all earlier stages; default: on a CPU")
    add("--both-stages", action=switch, help="a convnet's head sees its last two stages")
    add("--cache", metavar="DIR", help="keep the frozen stages' output here, for later runs")
    add("--optimizer", choices=OPTIMIZERS, help="default: adam")
    add("--learning-rate", type=float, metavar="X", help="default: by the kind of network")
    add("--batch-size", type=int, metavar="N", help="default: 32")
    add("--image-size", type=int, metavar="N", help="default: the network's own")
    add("--weights", metavar="FILE", help="for vgg16 and resnet50: imagenet (default), or none")
    add("--precision", metavar="POLICY", help="a Keras dtype policy; default: the fastest here")
    add("--tfds-dir", metavar="DIR", help="where tensorflow-datasets keeps its data")
    add("--seed", type=int, metavar="N", help="default: 0")

    add = parser.add_argument_group(
        "the papers' methods", "A regularizer with no X takes the paper's strength."
    ).add_argument
    add("--paper", action="store_true", help="Li and Maki's defaults: ResNet50, 260 epochs")
    add("--recipe", action=switch, help="on, but for --contraction, --consistency and --paper")
    for name in REGULARIZERS:
        add(f"--{name.replace('_', '-')}", type=float, nargs="?", const=True, metavar="X")
    add("--head-epochs", type=int, metavar="N", help="train the head by gradient: don't solve it")
    add("--head-learning-rate", type=float, metavar="X", help="with --head-epochs; default: 1e-4")
    add("--epsilon", type=float, metavar="X", help="default: 1e-10 for rmsprop, 1e-7 for adam")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="keras-fc", description="From a folder of photos to a classifier and its predictions."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    _add_finetune_options(
        commands.add_parser(
            "finetune",
            help="train a classifier",
            description=FINETUNE,
            usage="%(prog)s data [--output DIR] [options]",
        )
    )
    add = commands.add_parser("predict", help="classify images", description=PREDICT).add_argument
    add("run", metavar="DIR", help="the output folder of finetune")
    add("paths", metavar="PATH", nargs="+", help="an image, or a folder to search at any depth")
    add("--top", type=int, default=1, metavar="N", help="classes for each image; default: 1")
    add("--report", metavar="FILE", help="also write an HTML page that shows the images by class")
    add_export_options(
        commands.add_parser("export", help="write one file for a phone", description=EXPORT_HELP)
    )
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
        if command == "finetune":
            return _finetune(parser, **options)
        return _predict(**options) if command == "predict" else export(**options)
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
        Settings(**{name: value for name, value in options.items() if name not in SHEET_OPTIONS})
    except ValueError as error:
        parser.error(str(error))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    return finetune(data, output, **options)


def _predict(run: str, paths: list[str], **options: Any) -> None:
    unreadable = []

    def note(error: DataError) -> None:
        unreadable.append(str(error))
        print(f"error: {error}", file=sys.stderr)

    table = sys.stdout
    if isinstance(table, io.TextIOWrapper):  # A file's name keeps its bytes, whatever they are.
        table.reconfigure(encoding="utf-8", errors="surrogateescape", newline="")
    title = "Predicting" if sys.stderr.isatty() and not table.isatty() else None
    with contextlib.redirect_stdout(sys.stderr):
        predicting.write_csv(
            predicting.predictions(run, paths, on_error=note, title=title, **options), table
        )
    table.flush()
    if unreadable:
        sys.exit(f"error: files that were left out: {len(unreadable):,}")
