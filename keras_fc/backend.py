"""Starts Keras on the back end that was installed for it, where that is not TensorFlow."""

import importlib.util
import json
import os
import sys
from pathlib import Path


def _is_chosen() -> bool:
    # Once Keras has started it is too late, and a program that imports TensorFlow relies on it.
    if os.environ.get("KERAS_BACKEND") or "keras" in sys.modules or "tensorflow" in sys.modules:
        return True
    settings = Path(os.environ.get("KERAS_HOME", "~/.keras"), "keras.json").expanduser()
    try:
        # Keras writes "tensorflow" there by itself, so only another name is a choice.
        return json.loads(settings.read_text()).get("backend", "tensorflow") != "tensorflow"
    except (OSError, ValueError):
        return False


def choose_installed() -> None:
    """Names an installed back end to Keras, unless the user has chosen one.

    KerasHub installs TensorFlow whichever back end was asked for. So beside KerasHub, TensorFlow
    yields to JAX or PyTorch if just one of them is installed.
    """
    if _is_chosen():
        return
    is_installed = importlib.util.find_spec
    others = [name for name in ("jax", "torch") if is_installed(name)]
    came_with_keras_hub = is_installed("keras_hub") and len(others) == 1
    if others and (came_with_keras_hub or not is_installed("tensorflow")):
        os.environ["KERAS_BACKEND"] = others[0]


choose_installed()
