"""A backbone with a new head, and the data in the form that each phase trains on."""

import dataclasses
import functools
import time
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import layers

import keras_fc
from keras_fc.vision.data import batches, caching
from keras_fc.vision.data.batches import Source
from keras_fc.vision.data.image_sets import ImageSet
from keras_fc.vision.data.preparation import Preparation
from keras_fc.vision.errors import DataError
from keras_fc.vision.hardware import has_gpu, room_in
from keras_fc.vision.results.run_folder import Classifier
from keras_fc.vision.settings import Settings
from keras_fc.vision.training import backbones
from keras_fc.vision.training.augmenting import augmentation
from keras_fc.vision.training.backbones import Backbone, chain
from keras_fc.vision.training.fitting import add_weight_decay

# By name, since the clients that raise them come only with KerasHub.
DOWNLOAD_ERRORS = {"ConnectionError", "LocalEntryNotFoundError", "TransportError", "URLError"}


def load_backbone(settings: Settings) -> Backbone:
    backbone = _pretrained(settings)
    return backbone.with_both_stages() if settings.both_stages else backbone


def _pretrained(settings: Settings) -> Backbone:
    network, size = settings.network, settings.image_size
    if callable(network):
        return network(size)
    try:
        if network in backbones.APPLICATIONS:
            return backbones.from_application(network, size, settings.weights)
        from keras_fc.vision.training import presets

        return presets.from_preset(str(network), size)
    except ImportError as error:
        raise DataError(
            f"The network {network} needs KerasHub, which can't be imported: {error}. Install the "
            "`vision` extra, or give --network resnet50."
        ) from error
    except Exception as error:  # Downloads and KerasHub's loaders raise errors of many kinds.
        if _is_failed_download(error):
            raise DataError(
                f"The download of the network {network} failed. The first run needs an internet "
                f"connection: check it, and repeat the command. {error}"
            ) from error
        raise DataError(
            f"The network {network} can't be used. It must be {', '.join(backbones.APPLICATIONS)} "
            f"or a KerasHub image preset that states its normalisation. {error}"
        ) from error


def _is_failed_download(error: BaseException | None) -> bool:
    if error is None:
        return False
    is_one = any(kind.__name__ in DOWNLOAD_ERRORS for kind in type(error).__mro__)
    return is_one or _is_failed_download(error.__cause__ or error.__context__)


def new_head(classes: int) -> layers.Dense:
    # Xavier's initializer is Keras's default. Probabilities need float32.
    return layers.Dense(classes, "softmax", dtype="float32", name="head")


class Network:
    """The layers of one run, which its phases arrange into models.

    Either the early stages are frozen and their output is cached, or the decoded images are, and
    the model augments them.
    """

    def __init__(self, settings: Settings, data: ImageSet, cache: Path) -> None:
        self.settings, self.data, self.cache = settings, data, cache
        self.backbone = backbone = load_backbone(settings)
        self.head = new_head(len(data.class_names))
        self.preparation = Preparation(backbone.size, settings.framing, data.levels())
        has_stages = bool(backbone.early_stages.weights)
        if settings.last_stage and not has_stages:
            raise DataError(
                "--last-stage and --cache need a network with stages. "
                f"Received: {settings.network_name}"
            )
        is_automatic = not (settings.paper or has_gpu())
        self.last_stage_only = settings.last_stage
        if settings.last_stage is None:
            self.last_stage_only = has_stages and is_automatic
        cache.mkdir(parents=True, exist_ok=True)
        images = len(data.splits["train"]) + len(data.splits["validation"])
        self._room = room_in(cache) / images
        self.views_with_room = int(self._room / caching.bytes_of(backbone.early_stages.output))
        self.caches_stages = settings.cache is not None or (
            self.last_stage_only and is_automatic and self.views_with_room > 0
        )
        self.stages = [backbone.last_stage]
        if not self.caches_stages:
            self.stages = [augmentation(backbone.size), *backbone.stages]
        # On a CPU, XLA takes a quarter off attention in bfloat16, but slows convolutions.
        can_gain = (keras.backend.backend(), settings.precision) == ("tensorflow", "mixed_bfloat16")
        if can_gain and backbones.has_attention(backbone.early_stages):
            backbone.early_stages.jit_compile = True

    def inputs(self, split: str, views: int = 1) -> Source:
        """Returns what `stages` take. Cached stages have `views` of each image to choose from."""
        samples = self.data.splits[split]
        if self.caches_stages:
            images = batches.views_of(samples, self.preparation, views)
            title = f"Running the early stages on the {split} split"
            return caching.cached(self.backbone.early_stages, images, self.cache, title)
        canvases = batches.canvases_of(samples, self.preparation)
        if self._room < 3 * self.preparation.canvas_size**2:
            return canvases
        return caching.cached(None, canvases, self.cache, f"Decoding the {split} split")

    def features(self, split: str, views: int = 1) -> Source:
        """Returns what the head takes."""
        title = f"Computing the features of the {split} split"
        return caching.cached(self.body, self.inputs(split, views), self.cache, title)

    @functools.cached_property
    def body(self) -> keras.Model:
        """The model from `inputs` to the feature."""
        return self._model(name="features")

    def _model(self, *ending: layers.Layer, name: str) -> keras.Model:
        side = self.preparation.canvas_size
        shape = self.stages[0].input_shape[1:] if self.caches_stages else (side, side, 3)
        return chain(shape, *self.stages, *ending, name=name)

    def head_on_features(self) -> keras.Model:
        return chain(self.backbone.last_stage.output_shape[1:], self.head, name="head_alone")

    def head_on_inputs(self) -> keras.Model:
        self.backbone.thaw(early_stages=False, last_stage=False)
        return self._model(self.head, name="head_alone")

    def model_to_finetune(self) -> keras.Model:
        """Returns the plain model, with any dropout and weight decay."""
        self.backbone.thaw(early_stages=not self.last_stage_only, last_stage=True)
        dropout = [layers.Dropout(self.settings.dropout)] if self.settings.dropout else []
        model = self._model(*dropout, self.head, name="finetuned")
        add_weight_decay(model, self.settings.weight_decay)
        return model

    def regularized(self, model: keras.Model) -> keras.Model:
        """Puts the strengths that were asked for on the model or, with none, the recipe."""
        settings = self.settings
        strengths: dict[str, Any] = {
            name: getattr(settings, name) for name in ("contraction", "consistency")
        }
        if not settings.recipe and set(strengths.values()) == {None}:
            return model
        return keras_fc.regularize(model, layer=self.backbone.feature_layer, **strengths)

    @functools.cached_property
    def _plain(self) -> tuple[Backbone, layers.Dense, keras.Model]:
        """A twin in float32, which is quick on any machine, and has no trace of training."""
        settings = self.settings
        if settings.network in backbones.APPLICATIONS:
            settings = dataclasses.replace(settings, weights=None)
        with backbones.dtype_policy("float32"):
            backbone, head = load_backbone(settings), new_head(len(self.data.class_names))
            backbone.thaw(early_stages=True, last_stage=True)
            return backbone, head, backbone.classifier(head)

    def classifier(self) -> Classifier:
        """Returns the network as it is now, to be saved."""
        backbone, head, model = self._plain
        for ours, twin in zip(
            (*self.backbone.stages, self.head), (*backbone.stages, head), strict=True
        ):
            twin.set_weights(ours.get_weights())
        return Classifier(model, self.data.class_names, self.preparation)

    def seconds_per_image(self) -> float:
        """Times the saved model on one batch."""
        *_, model = self._plain
        count = min(batches.inference_batch_size(), len(self.data.splits["test"]))
        images = np.zeros((count, *model.input_shape[1:]), "uint8")
        model.predict_on_batch(images)
        began = time.monotonic()
        model.predict_on_batch(images)
        return (time.monotonic() - began) / count
