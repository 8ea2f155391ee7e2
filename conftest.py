import os

# On a GPU: whole float32 products, which the oracles' tolerances assume, and memory left over for
# the other test processes. The back ends read these on import.
os.environ.update(
    NVIDIA_TF32_OVERRIDE="0",
    JAX_DEFAULT_MATMUL_PRECISION="highest",
    XLA_PYTHON_CLIENT_PREALLOCATE="false",
    TF_FORCE_GPU_ALLOW_GROWTH="true",
)
# pytest's filters do not reach the scripts that tests start.
os.environ["PYTHONWARNINGS"] = "error::DeprecationWarning:__main__,error::FutureWarning:__main__"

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
