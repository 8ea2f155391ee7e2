"""A backbone with a new head, and the photos in the form that each phase trains on."""

import dataclasses
import functools
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import layers

import keras_fc
from keras_fc.vision.data import batches, caching
from keras_fc.vision.data.batches import Source
from keras_fc.vision.data.image_sets import ImageSet, Sample
from keras_fc.vision.data.preparation import Preparation
from keras_fc.vision.errors import DataError
from keras_fc.vision.hardware import has_gpu, room_in
from keras_fc.vision.settings import Settings
from keras_fc.vision.training import backbones
from keras_fc.vision.training.augmenting import augmentation
from keras_fc.vision.training.backbones import chain, new_head
from keras_fc.vision.training.fitting import add_weight_decay
from keras_fc.vision.training.heads import ROWS_AT_ONCE, LinearHead
from keras_fc.vision.training.loading import load_backbone


class PhotoNetwork:
    """The layers of one run, which its phases arrange into models.

    Either the early stages are frozen and their output is cached, or the decoded images are, and
    the model augments them.

    Attributes:
        head: The head that trains, on the last stage's feature.
        early_width: How many of the `pooled` values are the early stages'. They come first.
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
        trained_on = [*data.splits["train"], *data.splits.get("validation", ())]
        self._is_cached = {sample.digest for sample in trained_on if settings.epochs != 0}
        self._room = room_in(cache) / len(trained_on)
        self.views_with_room = int(self._room / caching.bytes_of(backbone.early_stages.output))
        self.caches_stages = settings.cache is not None or (
            self.last_stage_only and is_automatic and self.views_with_room > 0
        )
        self._stem = []
        if not self.caches_stages:
            self._stem = [augmentation(backbone.size), backbone.early_stages]
        *map_size, channels = backbone.early_stages.output_shape[1:]
        is_convolutional = has_stages and len(map_size) == 2
        self.early_width = channels if settings.both_stages and is_convolutional else 0
        self._pooling = backbone.both_stages() if self.early_width else backbone.last_stage
        shape = (backbone.size, backbone.size, 3)
        self.from_images = chain(shape, backbone.early_stages, self._pooling, name="pooled")
        # On a CPU, XLA takes a quarter off attention in bfloat16, but slows convolutions.
        can_gain = (keras.backend.backend(), settings.precision) == ("tensorflow", "mixed_bfloat16")
        if can_gain and backbones.has_attention(backbone.early_stages):
            backbone.early_stages.jit_compile = self.from_images.jit_compile = True

    def inputs(self, samples: Sequence[Sample], views: int = 1) -> Source:
        """Returns what the models that train take. Cached stages have `views` of each image."""
        if self.caches_stages:
            images = batches.views_of(samples, self.preparation, views)
            title = "Running the early stages"
            return caching.cached(self.backbone.early_stages, images, self.cache, title)
        canvases = batches.canvases_of(samples, self.preparation)
        if self._room < 3 * self.preparation.canvas_size**2:
            return canvases
        return caching.cached(None, canvases, self.cache, "Decoding the images")

    def pooled(self, samples: Sequence[Sample]) -> np.ndarray:
        """Runs the network as it is now. What training may need again goes through the cache."""
        if self._is_cached.issuperset(sample.digest for sample in samples):
            model, source = self.from_inputs, self.inputs(samples)
        else:
            model, source = self.from_images, batches.views_of(samples, self.preparation)
        title = f"Computing the features of {len(samples):,} images"
        return np.concatenate([*batches.outputs(model, source, title=title)], dtype="float32")

    def features(self, samples: Sequence[Sample], views: int = 1) -> Source:
        """Returns what `head` takes."""
        body, inputs = self._model(name="features"), self.inputs(samples, views)
        return caching.cached(body, inputs, self.cache, "Computing the features")

    @functools.cached_property
    def from_inputs(self) -> keras.Model:
        return chain(self._input_shape, *self._stem, self._pooling, name="pooled")

    @property
    def _input_shape(self) -> tuple[int, ...]:
        side = self.preparation.canvas_size
        return (side, side, 3) if self._stem else self.backbone.last_stage.input_shape[1:]

    def _model(self, *ending: layers.Layer, name: str) -> keras.Model:
        return chain(self._input_shape, *self._stem, self.backbone.last_stage, *ending, name=name)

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

    def model_to_save(self, head: LinearHead, is_tuned: bool) -> keras.Model:
        """Returns the network as it is now, in float32, which is quick on any machine."""
        backbone, settings = self.backbone, self.settings
        with backbones.dtype_policy("float32"):
            if settings.precision != "float32":
                if settings.network in backbones.APPLICATIONS:
                    settings = dataclasses.replace(settings, weights=None)
                backbone = load_backbone(settings)
                for ours, twin in zip(self.backbone.stages, backbone.stages, strict=True):
                    twin.set_weights(ours.get_weights())
            backbone.thaw(early_stages=True, last_stage=True)
            layer = new_head(len(head.bias))
            if self.early_width:
                joined = functools.partial(self._joined, is_tuned=is_tuned)
                steps = backbone.early_stages, backbone.both_stages(), joined, layer
                model = chain(self.from_images.input_shape[1:], *steps, name="classifier")
            else:
                model = backbone.classifier(layer)
        layer.set_weights(head)
        return model

    def head_inputs(self, pooled: np.ndarray, is_tuned: bool) -> np.ndarray:
        """Returns what the head of the saved model takes."""
        if not self.early_width:
            return pooled
        parts = np.split(pooled, range(ROWS_AT_ONCE, len(pooled), ROWS_AT_ONCE))
        return np.vstack([keras.ops.convert_to_numpy(self._joined(x, is_tuned)) for x in parts])

    def _joined(self, pooled: Any, is_tuned: bool) -> Any:
        """Joins the two stages. One that was fine-tuned stays as its own head knows it."""
        early, last = pooled[:, : self.early_width], pooled[:, self.early_width :]
        parts = [
            backbones.standardized_root(early),
            last if is_tuned else backbones.standardized_root(last),
        ]
        return layers.Concatenate(dtype="float32")(parts)

    def seconds_per_image(self) -> float:
        """Times the whole network on one batch."""
        shape = (batches.inference_batch_size(), *self.from_images.input_shape[1:])
        self.from_images.predict_on_batch(images := np.zeros(shape, "uint8"))
        began = time.monotonic()
        self.from_images.predict_on_batch(images)
        return (time.monotonic() - began) / len(images)
