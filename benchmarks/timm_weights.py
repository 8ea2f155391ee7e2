"""Copy timm's ImageNet weights into a Keras Applications network, for `finetune.py --weights`.

    python -m benchmarks.timm_weights vgg16 vgg16.weights.h5

It needs huggingface_hub and safetensors. VGG16 computes what timm's does, but for the colour of
the first layer's padding. ResNet50 does not: Keras strides in a block's first convolution, and
timm in its second, so the copy is only a start for fine-tuning. Use either with `--last-stage`:
the first kernel is scaled down 58 times to suit Keras's pixels, and training would swamp it.
"""

import argparse
import functools
import re

import keras
import numpy as np

Weights = dict[str, np.ndarray]

PIXEL_DEVIATION = np.array([0.229, 0.224, 0.225])


@functools.cache
def download(name: str) -> Weights:
    """Returns the ImageNet weights of a model such as "resnet50.tv_in1k"."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    return load_file(hf_hub_download(f"timm/{name}", "model.safetensors"))


def kernel(weights: Weights, name: str, first: bool = False) -> np.ndarray:
    values = weights[f"{name}.weight"].transpose(2, 3, 1, 0)
    # timm divides by the deviation, and keeps RGB; Keras only subtracts the mean, and takes BGR.
    return (values / 255 / PIXEL_DEVIATION[:, None])[:, :, ::-1] if first else values


def vgg16(weights: Weights) -> keras.Model:
    net = keras.applications.VGG16(weights=None)
    indices = sorted({int(key.split(".")[1]) for key in weights if key.startswith("features.")})
    names = [f"features.{index}" for index in indices] + ["pre_logits.fc1", "pre_logits.fc2"]
    *hidden, head = (layer for layer in net.layers if layer.weights)
    for name, layer in zip(names, hidden, strict=True):
        values = kernel(weights, name, first=name == names[0]).reshape(layer.kernel.shape)
        layer.set_weights([values, weights[f"{name}.bias"]])
    head.set_weights([weights["head.fc.weight"].T, weights["head.fc.bias"]])
    return net


def resnet50(weights: Weights) -> keras.Model:
    net = keras.applications.ResNet50(weights=None, include_top=False)
    for layer in (layer for layer in net.layers if layer.weights):
        if match := re.fullmatch(r"conv(\d)_block(\d)_(\d)_(conv|bn)", layer.name):
            stage, block, step, kind = match.groups()
            part = f"downsample.{int(kind == 'bn')}" if step == "0" else f"{kind}{step}"
            name = f"layer{int(stage) - 1}.{int(block) - 1}.{part}"
        else:
            name = "conv1" if layer.name == "conv1_conv" else "bn1"
        if isinstance(layer, keras.layers.Conv2D):
            layer.kernel.assign(kernel(weights, name, first=name == "conv1"))
        else:
            parts = ("weight", "bias", "running_mean", "running_var")
            layer.set_weights([weights[f"{name}.{part}"] for part in parts])
    return net


if __name__ == "__main__":
    networks = {"vgg16": vgg16, "resnet50": resnet50}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("network", choices=networks)
    parser.add_argument("output", help="a file name that ends in .weights.h5")
    args = parser.parse_args()
    networks[args.network](download(f"{args.network}.tv_in1k")).save_weights(args.output)
