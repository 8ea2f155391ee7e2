"""Fine-tune VGG16, ResNet50 or a KerasHub preset on your images, as Li and Maki do.

    python examples/finetune.py photos/ --recipe
    python examples/finetune.py photos/ --contraction
    python examples/finetune.py photos/ --network vgg16 --dropout --contraction 0.1
    python examples/finetune.py oxford_flowers102 --last-stage --cache runs/cache --epochs 10

A regularizer with no value takes the paper's (Table 4), as do the other defaults. Repeat a
command to resume it. The result is a plain Keras model and its class names.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import keras
import resumable_fit
from keras import layers

import keras_fc
from keras_fc.vision import (
    add_weight_decay,
    augmentation,
    backbones,
    has_gpu,
    image_batches,
    image_sources,
    padded,
)
from keras_fc.vision.image_batches import Batches, Source

PAPER_RECIPES: dict[str, dict[str, Any]] = {
    "vgg": {
        "optimizer": "sgd",
        "learning_rate": 1e-3,
        "batch_size": 64,
        "head_epochs": 0,
        "epochs": 1000,
        "weight_decay": 5e-4,
        "contraction": 1e-2,
    },
    "resnet": {
        "optimizer": "rmsprop",
        "learning_rate": 1e-5,
        "batch_size": 32,
        "head_epochs": 60,
        "epochs": 200,
        "weight_decay": 1e-5,
        "contraction": 1e-3,
    },
}
REGULARIZERS = ("weight_decay", "dropout", "contraction", "consistency")
PAPER_VALUE = object()


def chain(shape: tuple[int, ...], *steps: keras.Layer, name: str | None = None) -> keras.Model:
    x = inputs = keras.Input(shape)
    for step in steps:
        x = step(x)
    return keras.Model(inputs, x, name=name)


class Finetuning:
    """The parts of one run: a backbone, a new head, and the data as each phase needs it."""

    def __init__(self, args: argparse.Namespace, data: image_sources.ImageSet) -> None:
        self.args = args
        size = args.image_size
        self.backbone = backbones.load(args.network, size, args.weights)
        if args.last_stage and not self.backbone.early_stages.weights:
            raise ValueError(f"--last-stage needs a network with stages. Received: {args.network}")
        # Xavier's initializer is Keras's default. Probabilities need float32.
        self.head = layers.Dense(len(data.class_names), "softmax", dtype="float32", name="head")
        self.sources = {
            split: image_batches.images(
                samples, padded(size), bool(args.cache) and split == "train"
            )
            for split, samples in data.splits.items()
        }
        self.input_shape = (padded(size), padded(size), 3)
        self.stages = [augmentation(size), self.backbone.early_stages, self.backbone.last_stage]
        if args.cache:
            crop = layers.CenterCrop(size, size)
            frozen = chain(self.input_shape, crop, self.backbone.early_stages, name="early_stages")
            self.sources = self.cached(frozen, *self.sources)
            self.input_shape = frozen.output_shape[1:]
            self.stages = [self.backbone.last_stage]

    def cached(self, frozen: keras.Model, *splits: str) -> dict[str, Source]:
        cache, batch_size = self.args.cache, self.args.batch_size
        return {s: image_batches.cached(frozen, self.sources[s], cache, batch_size) for s in splits}

    def pretrain_head(self) -> dict[str, float]:
        """Trains the head alone, with no regularizer."""
        self.backbone.early_stages.trainable = self.backbone.last_stage.trainable = False
        if self.args.cache:
            sources = self.cached(self.backbone.last_stage, "train", "validation")
            model = chain(self.backbone.last_stage.output_shape[1:], self.head)
        else:
            sources, model = self.sources, chain(self.input_shape, *self.stages, self.head)
        return self.fit(model, sources, self.args.head_learning_rate, self.args.head_epochs, "head")

    def regularized_model(self) -> keras.Model:
        """Returns the network to fine-tune, with the regularizers that were asked for."""
        args = self.args
        self.backbone.last_stage.trainable = True
        self.backbone.early_stages.trainable = not args.last_stage
        dropout = [layers.Dropout(args.dropout)] if args.dropout else []
        model = chain(self.input_shape, *self.stages, *dropout, self.head)
        for layer in backbones.all_layers(model):
            if isinstance(layer, layers.BatchNormalization):
                layer.trainable = False  # This also keeps its statistics.
        add_weight_decay(model, args.weight_decay)
        if args.contraction is None and args.consistency is None and not args.recipe:
            return model
        # The one line that brings in both methods or, with no strength, the recipe.
        return keras_fc.regularize(
            model,
            contraction=args.contraction,
            consistency=args.consistency,
            layer=self.backbone.feature_layer,
        )

    def fit(
        self, model: keras.Model, sources: dict[str, Source], rate: float, epochs: int, phase: str
    ) -> dict[str, float]:
        args = self.args
        optimizer = {
            "sgd": lambda: keras.optimizers.SGD(rate, momentum=0.9),
            "rmsprop": lambda: keras.optimizers.RMSprop(rate, rho=0.9),
            "adam": lambda: keras.optimizers.Adam(rate),
        }[args.optimizer]()
        model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])

        def train(epoch: int) -> Batches:
            return Batches(sources["train"], args.batch_size, seed=(args.seed, epoch))

        validation = Batches(sources["validation"], args.batch_size)
        speed = {"pipeline_images_per_second": train(1).images_per_second()}
        return resumable_fit.fit(model, train, validation, epochs, args.output / phase) | speed

    def classifier(self) -> keras.Model:
        """Returns the trained network, from central crops with values up to 255 to classes."""
        stages = self.backbone.early_stages, self.backbone.last_stage
        return keras_fc.strip(chain(stages[0].input_shape[1:], *stages, self.head))


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("data", help="a folder of class folders or of splits, or a tensorflow-datasets name")
    add("--network", default="resnet50", help="vgg16, resnet50 (default) or a KerasHub preset")
    add("--weights", default="imagenet", help="for vgg16 and resnet50: imagenet, a file, or none")
    add("--output", type=Path, default="runs/finetune", help="default: %(default)s")
    for name in REGULARIZERS:
        add(f"--{name.replace('_', '-')}", type=float, nargs="?", const=PAPER_VALUE, metavar="X")
    add("--recipe", action="store_const", const=True, help="let keras_fc set the strength")
    add("--last-stage", action="store_true", help="freeze all earlier stages, as a CPU needs")
    add(
        "--cache",
        type=Path,
        help="with --last-stage: run the frozen stages once and keep their output in this folder, "
        "which leaves flips as the only augmentation",
    )
    add("--optimizer", choices=("sgd", "rmsprop", "adam"))
    add("--learning-rate", type=float)
    add("--epochs", type=int)
    add("--head-learning-rate", type=float, default=1e-4)
    add("--head-epochs", type=int, help="epochs for the head alone, before fine-tuning")
    add("--batch-size", type=int)
    add("--image-size", type=int, default=224)
    add("--precision", help="a Keras dtype policy; default: mixed_float16 on a GPU, else float32")
    add("--tfds-dir", type=Path, help="where tensorflow-datasets keeps its data")
    add("--seed", type=int, default=0)
    args = parser.parse_args(argv)

    recipe = PAPER_RECIPES["vgg" if "vgg" in args.network.lower() else "resnet"]
    for name, value in {**recipe, "dropout": 0.5, "consistency": 0.05}.items():
        if getattr(args, name) is (PAPER_VALUE if name in REGULARIZERS else None):
            setattr(args, name, value)
    for name in (*REGULARIZERS, "head_epochs", "seed"):
        if not 0 <= (getattr(args, name) or 0) < (1 if name == "dropout" else float("inf")):
            parser.error(f"--{name.replace('_', '-')} is out of range: {getattr(args, name)}")
    for name in ("epochs", "batch_size", "image_size", "learning_rate", "head_learning_rate"):
        if not 0 < getattr(args, name) < float("inf"):
            parser.error(f"--{name.replace('_', '-')} must be positive: {getattr(args, name)}")
    if args.recipe and (args.contraction, args.consistency) != (None, None):
        parser.error("--recipe sets its own strength: leave out --contraction and --consistency")
    if args.cache and not args.last_stage:
        parser.error("--cache needs --last-stage")
    args.weights = None if args.weights == "none" else args.weights
    args.precision = args.precision or ("mixed_float16" if has_gpu() else "float32")
    return args


def load_data(args: argparse.Namespace) -> image_sources.ImageSet:
    if Path(args.data).is_dir():
        return image_sources.from_folder(Path(args.data))
    if args.data not in image_sources.TFDS_NAMES:
        raise image_sources.DataError(
            f"{args.data} is no folder, and none of {list(image_sources.TFDS_NAMES)}."
        )
    return image_sources.from_tfds(args.data, args.output / "images", args.tfds_dir)


def main(argv: list[str] | None = None) -> dict[str, Any]:
    args = parse(argv)
    try:
        data = load_data(args)
        resumable_fit.claim(args.output, vars(args) | {"cache": bool(args.cache)}, data.splits)
    except image_sources.DataError as error:
        sys.exit(f"error: {error}")
    sizes = ", ".join(f"{len(data.splits[split]):,} {split}" for split in image_sources.SPLITS)
    print(f"{len(data.class_names)} classes; images: {sizes}")

    keras.config.set_dtype_policy(args.precision)
    keras.utils.set_random_seed(args.seed)
    run = Finetuning(args, data)
    result: dict[str, Any] = {}
    if args.head_epochs:
        result["head"] = run.pretrain_head()
    model = run.regularized_model()
    result["finetuning"] = run.fit(
        model, run.sources, args.learning_rate, args.epochs, "finetuning"
    )

    # The test split is scored once, after validation has chosen the weights.
    test = Batches(run.sources["test"], args.batch_size)
    result["test_accuracy"] = model.evaluate(test, return_dict=True)["accuracy"]
    run.classifier().save(args.output / "model.keras")
    resumable_fit.write_json(args.output / "class_names.json", data.class_names)
    resumable_fit.write_json(args.output / "result.json", result)
    print(json.dumps(result, indent=1))
    print(f"Test accuracy: {result['test_accuracy']:.2%}. Saved {args.output / 'model.keras'}")
    return result


if __name__ == "__main__":
    main()
