"""An exported model has the plain model's inputs and weights, and predicts the same."""

import numpy as np
import pytest
import support
from support import INTERFACES, only_on

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("interface", INTERFACES)]

# Two kernels and two biases; `A` would add 49.
PLAIN_WEIGHTS = 5 * 7 + 7 + 7 * 3 + 3


@pytest.fixture
def trained(interface):
    model = support.regularized(interface)
    x, y = support.data()
    support.fit(model, x, y)
    return model, x, model.predict_on_batch(x)


@only_on("tensorflow", "jax")
def test_saved_model(trained, tmp_path):
    tf = pytest.importorskip("tensorflow")
    model, x, expected = trained
    model.export(tmp_path / "model", verbose=False)
    loaded = tf.saved_model.load(str(tmp_path / "model"))
    (spec,) = loaded.signatures["serving_default"].structured_input_signature[1].values()
    assert spec.shape.as_list() == [None, 5]
    assert sum(np.prod(variable.shape) for variable in loaded.variables) == PLAIN_WEIGHTS
    np.testing.assert_allclose(loaded.serve(x), expected, atol=1e-6)


@only_on("tensorflow")
def test_litert(trained, tmp_path):
    litert = pytest.importorskip("ai_edge_litert.interpreter")
    model, x, expected = trained
    model.export(str(tmp_path / "model.tflite"), format="litert", verbose=False)
    interpreter = litert.Interpreter(str(tmp_path / "model.tflite"))
    assert (7, 7) not in [tuple(tensor["shape"]) for tensor in interpreter.get_tensor_details()]
    run = interpreter.get_signature_runner()
    (name,) = run.get_input_details()
    (predicted,) = run(**{name: x}).values()
    np.testing.assert_allclose(predicted, expected, atol=1e-5)


def test_onnx(trained, tmp_path):
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    if support.BACKEND == "jax":
        pytest.importorskip("jax2onnx")
    model, x, expected = trained
    path = str(tmp_path / "model.onnx")
    model.export(path, format="onnx", verbose=False)
    assert [7, 7] not in [list(tensor.dims) for tensor in onnx.load(path).graph.initializer]
    session = runtime.InferenceSession(path)
    (only_input,) = session.get_inputs()
    np.testing.assert_allclose(session.run(None, {only_input.name: x})[0], expected, atol=1e-5)
