"""Pretrained PyTorch weights from Hugging Face, and their way into Keras layers."""

import functools

import keras
import numpy as np

Weights = dict[str, np.ndarray]

RESNET50, RESNET18 = "timm/resnet50.tv_in1k", "timm/resnet18.a1_in1k"
VGG16 = "timm/vgg16.tv_in1k"
DINOV2, DISTILBERT = "facebook/dinov2-small", "distilbert/distilbert-base-uncased"

_TORCH_NAMES = {
    "kernel": "weight",
    "gamma": "weight",
    "beta": "bias",
    "moving_mean": "running_mean",
    "moving_variance": "running_var",
}
_KERNEL_AXES = {2: (1, 0), 4: (2, 3, 1, 0)}


@functools.cache
def download(repository: str) -> Weights:
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    return load_file(hf_hub_download(repository, "model.safetensors"))


def load(model: keras.Model, repository: str) -> keras.Model:
    """Sets every weight. A layer is named for its PyTorch module, with dashes for the dots."""
    for layer in model.layers:
        for weight in layer.weights:
            name = f"{layer.name.replace('-', '.')}.{_TORCH_NAMES.get(weight.name, weight.name)}"
            values = download(repository)[name]
            if weight.name == "kernel":  # VGG16's dense layers are stored as convolutions.
                values = values.transpose(_KERNEL_AXES[values.ndim]).reshape(weight.shape)
            weight.assign(values)
    return model
