"""`import keras_fc` starts the back end that the user chose or installed."""

import json
import os
import types

import pytest

from keras_fc import backend


@pytest.fixture
def choose(monkeypatch, tmp_path):
    def choose(installed, in_file=None, in_environment=None, imported=()):
        environment = {"KERAS_HOME": str(tmp_path)}
        if in_environment is not None:
            environment["KERAS_BACKEND"] = in_environment
        if in_file:
            (tmp_path / "keras.json").write_text(json.dumps({"backend": in_file}))
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", environment)
            patch.setattr(backend, "sys", types.SimpleNamespace(modules=imported))
            patch.setattr("importlib.util.find_spec", lambda name: name in installed.split())
            backend.choose_installed()
        return environment.get("KERAS_BACKEND")

    return choose


@pytest.mark.parametrize(
    ("installed", "expected"),
    [
        ("", None),
        ("jax", "jax"),
        ("torch", "torch"),
        ("tensorflow", None),
        ("tensorflow jax", None),
        ("tensorflow torch", None),
        ("keras_hub tensorflow", None),
        ("keras_hub tensorflow jax", "jax"),
        ("keras_hub tensorflow torch", "torch"),
        ("keras_hub tensorflow jax torch", None),  # Colab.
    ],
)
@pytest.mark.parametrize("in_file", [None, "tensorflow"])
def test_keras_default_yields_to_the_back_end_that_was_installed(
    choose, installed, in_file, expected
):
    assert choose(installed, in_file) == expected


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        ({"in_environment": "tensorflow"}, "tensorflow"),
        ({"in_environment": ""}, "torch"),  # Keras reads an empty name as none.
        ({"in_file": "jax"}, None),
        ({"imported": ["keras"]}, None),
        ({"imported": ["tensorflow"]}, None),
    ],
)
def test_a_users_choice_stands(choose, choice, expected):
    assert choose("keras_hub tensorflow torch", **choice) == expected
