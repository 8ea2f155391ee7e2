"""Lets Keras start where its default back end, TensorFlow, is not installed."""

import importlib.util
import json
import os
from pathlib import Path


def choose_installed() -> None:
    """Names an installed back end to Keras, unless the user has chosen one."""
    settings = Path(os.environ.get("KERAS_HOME", "~/.keras"), "keras.json").expanduser()
    try:
        # Keras writes "tensorflow" there by itself, so only another name is a choice.
        is_chosen = json.loads(settings.read_text()).get("backend", "tensorflow") != "tensorflow"
    except (OSError, ValueError):
        is_chosen = False
    installed = [name for name in ("tensorflow", "jax", "torch") if importlib.util.find_spec(name)]
    if not is_chosen and installed and installed[0] != "tensorflow":
        os.environ.setdefault("KERAS_BACKEND", installed[0])


choose_installed()
