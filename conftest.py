import keras
import numpy as np
import pytest

import keras_fc


@pytest.fixture(autouse=True)
def seeded_default_state(doctest_namespace):
    doctest_namespace.update(keras=keras, keras_fc=keras_fc, np=np)
    keras.utils.set_random_seed(0)
    yield
    keras.config.set_floatx("float32")
    keras.config.set_dtype_policy("float32")
