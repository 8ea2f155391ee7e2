"""Settings of a training run."""

import keras


def add_weight_decay(model: keras.Model, strength: float | None) -> None:
    """Adds `strength / 2 * sum(kernel²)` to the loss, for each kernel that trains."""
    for weight in model.trainable_weights:
        if strength and len(weight.shape) > 1:
            weight.regularizer = keras.regularizers.L2(strength / 2)


def has_gpu() -> bool:
    if keras.backend.backend() == "torch":
        import torch

        return torch.cuda.is_available()
    return any(device.lower().startswith("gpu") for device in keras.distribution.list_devices())
