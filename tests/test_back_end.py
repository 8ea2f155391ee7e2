"""`import keras_fc` works with any one back end installed."""

import json
import os

import pytest

from keras_fc import backend


@pytest.mark.parametrize(
    ("installed", "in_file", "in_environment", "expected"),
    [
        (["jax"], None, None, "jax"),
        (["torch"], "tensorflow", None, "torch"),
        (["jax", "torch"], "torch", None, None),
        (["jax", "torch"], None, "torch", "torch"),
        (["jax", "tensorflow"], None, None, None),
        ([], None, None, None),
    ],
)
def test_a_users_choice_stands_and_keras_default_yields_to_what_is_installed(
    installed, in_file, in_environment, expected, monkeypatch, tmp_path
):
    environment = {"KERAS_HOME": str(tmp_path)}
    if in_environment:
        environment["KERAS_BACKEND"] = in_environment
    if in_file:
        (tmp_path / "keras.json").write_text(json.dumps({"backend": in_file}))
    monkeypatch.setattr(os, "environ", environment)
    monkeypatch.setattr("importlib.util.find_spec", lambda name: name in installed)
    backend.choose_installed()
    assert environment.get("KERAS_BACKEND") == expected
