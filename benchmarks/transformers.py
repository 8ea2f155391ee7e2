"""DINOv2-small, cut in two before its last blocks, and DistilBERT, in plain Keras."""

import functools
import math
from typing import Any

import keras
import numpy as np
from keras import KerasTensor, layers, ops

from benchmarks import checkpoints, resnets

PATCH_SIZE, HEAD_WIDTH, DINO_BLOCKS = 14, 64, 12

_dense = functools.partial(layers.Dense, kernel_initializer="zeros")


class LayerScale(keras.Layer):
    def build(self, input_shape: tuple[int, ...]) -> None:
        self.factors = self.add_weight(shape=input_shape[-1:], initializer="ones", name="lambda1")

    def call(self, x: Any) -> Any:
        return x * self.factors


def dino_trunk(images: KerasTensor, last_blocks: int = 1) -> KerasTensor:
    """Returns the tokens that enter the last blocks."""
    weights = checkpoints.download(checkpoints.DINOV2)
    first, patches = np.split(weights["embeddings.position_embeddings"], [1], axis=1)
    width, side = first.shape[-1], math.isqrt(patches.shape[1])
    name = "embeddings-patch_embeddings-projection"
    x = layers.Conv2D(width, PATCH_SIZE, PATCH_SIZE, name=name)(resnets.standardized(images))
    x += ops.image.resize(patches.reshape(1, side, side, width), x.shape[1:3], "bicubic")
    x = layers.Reshape((-1, width))(x)
    x = ops.concatenate([0 * x[:, :1] + (weights["embeddings.cls_token"] + first), x], axis=1)
    for index in range(DINO_BLOCKS - last_blocks):
        x = _dino_block(x, f"encoder-layer-{index}")
    return x


def dino_last_block(tokens: KerasTensor, last_blocks: int = 1) -> KerasTensor:
    """Returns the class token's feature, from the output of `dino_trunk`."""
    for index in range(DINO_BLOCKS - last_blocks, DINO_BLOCKS):
        tokens = _dino_block(tokens, f"encoder-layer-{index}")
    return _norm(tokens[:, 0], "layernorm", 1e-6)


def distilbert(ids: KerasTensor) -> KerasTensor:
    """Returns the mean of the last layer's tokens. The texts must have no padding."""
    weights, name = checkpoints.download(checkpoints.DISTILBERT), "distilbert.embeddings"
    x = ops.take(weights[f"{name}.word_embeddings.weight"], ids, axis=0)
    x += weights[f"{name}.position_embeddings.weight"][: ids.shape[1]]
    x = _norm(x, "distilbert-embeddings-LayerNorm", 1e-12)
    for name in (f"distilbert-transformer-layer-{index}" for index in range(6)):
        names = (f"{name}-attention-{part}_lin" for part in ("q", "k", "v", "out"))
        x = _norm(x + _attention(x, *names), f"{name}-sa_layer_norm", 1e-12)
        x = _norm(x + _perceptron(x, f"{name}-ffn-lin"), f"{name}-output_layer_norm", 1e-12)
    return layers.GlobalAveragePooling1D()(x)


def _dino_block(x: KerasTensor, name: str) -> KerasTensor:
    parts = ("attention-query", "attention-key", "attention-value", "output-dense")
    mixed = _attention(_norm(x, f"{name}-norm1", 1e-6), *(f"{name}-attention-{p}" for p in parts))
    x = layers.Add()([x, LayerScale(name=f"{name}-layer_scale1")(mixed)])
    changed = _perceptron(_norm(x, f"{name}-norm2", 1e-6), f"{name}-mlp-fc")
    return layers.Add()([x, LayerScale(name=f"{name}-layer_scale2")(changed)])


def _attention(x: KerasTensor, *names: str) -> KerasTensor:
    """`names` are those of the query's, the key's, the value's and the output's layers."""
    _, length, width = x.shape
    by_head = (length, width // HEAD_WIDTH, HEAD_WIDTH)
    query, key, value = (layers.Reshape(by_head)(_dense(width, name=n)(x)) for n in names[:3])
    mixed = layers.Reshape((length, width))(ops.dot_product_attention(query, key, value))
    return _dense(width, name=names[3])(mixed)


def _perceptron(x: KerasTensor, name: str) -> KerasTensor:
    hidden = _dense(4 * x.shape[-1], "gelu", name=f"{name}1")(x)
    return _dense(x.shape[-1], name=f"{name}2")(hidden)


def _norm(x: KerasTensor, name: str, epsilon: float) -> KerasTensor:
    return layers.LayerNormalization(epsilon=epsilon, name=name)(x)
