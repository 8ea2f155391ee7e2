"""An exported file predicts as its run does, and a file that doesn't is never written."""

import argparse
import importlib.util
import json
import sys
import zipfile

import keras
import numpy as np
import pytest
import support
from keras import layers
from photos import CLASSES, write_classes
from PIL import Image, ImageOps

from keras_fc import vision
from keras_fc.vision import hardware
from keras_fc.vision.data.preparation import Preparation
from keras_fc.vision.results import accelerating, export_formats, exporting
from keras_fc.vision.results.exporting import export
from keras_fc.vision.results.run_folder import Classifier

pytestmark = pytest.mark.slow
on_tensorflow = support.only_on("tensorflow")


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("photos"), count=2)


@pytest.fixture
def run(tmp_path, photos, monkeypatch):
    """A network with a transformer's GELU, whose head tells the colours apart."""
    keras.utils.set_random_seed(0)
    body = [layers.Rescaling(1 / 64, -2), layers.Flatten(), layers.Dense(256, "gelu")]
    x = image = keras.Input((8, 8, 3))
    for layer in body:
        x = layer(x)
    model = keras.Model(image, (head := layers.Dense(3, "softmax"))(x))
    colours = np.float32(list(CLASSES.values()))[:, None, None] * np.ones((8, 8, 1), "float32")
    features = keras.ops.convert_to_numpy(keras.Model(image, x)(colours))
    head.set_weights([3 * np.linalg.pinv(features), np.zeros(3)])
    Classifier(model, list(CLASSES), Preparation(8, "crop")).save(tmp_path)
    learned = [*sorted(photos.glob("*/*")), photos / "deleted.png"]
    monkeypatch.setattr(exporting, "recorded_photos", lambda _: {"learned": learned})
    return tmp_path


def needs(format):
    for name in {"onnx": ["onnxruntime", "tf2onnx"], "litert": ["ai_edge_litert"]}[format]:
        if not importlib.util.find_spec(name):
            pytest.skip(f"{name} is not installed")


def metadata_of(path, name):
    if path.suffix == ".tflite":
        with zipfile.ZipFile(path) as archive:
            return json.loads(archive.read(f"{name}.json"))
    session = pytest.importorskip("onnxruntime").InferenceSession(path)
    return json.loads(session.get_modelmeta().custom_metadata_map[name])


@on_tensorflow
@pytest.mark.parametrize("format", ["litert", "onnx"])
def test_the_file_alone_predicts_as_the_run_in_a_third_of_the_space(format, run, photos, capsys):
    needs(format)
    path = export(run, format)
    said = capsys.readouterr().out
    assert "0 new photos and blends of 6 training photos" in said
    assert "shorter side to 9, and take the central 8 x 8" in said
    assert path.stat().st_size < 4 * 192 * 256 / 3
    assert not list(run.glob(".export*"))
    names, side = metadata_of(path, "class_names"), metadata_of(path, "preparation")["canvas_size"]
    exported = export_formats.FORMATS[format].load(path, 1)
    for expected in vision.predict(run, photos):
        with Image.open(expected.path) as photo:
            (found,) = exported(np.float32(ImageOps.fit(photo, (side, side)))[None, :8, :8])
        assert names[found.argmax()] == expected.class_name == expected.path.parent.name
        assert found.max() == pytest.approx(expected.probability, abs=0.02)


class Imitation:
    """A format whose files say what they are, and get the first so many predictions wrong."""

    suffix, metadata_place = ".onnx", ""

    def __init__(self, float32=0, quantized=0):
        self.mistakes = {"float32": float32, "quantized": quantized}

    def convert(self, model, path):
        self.model = model
        path.write_text("float32")

    def quantize(self, model, source, path):
        path.write_text("quantized")

    def add_metadata(self, path, metadata):
        pass

    def load(self, path, threads):
        shifts = iter([1] * self.mistakes[path.read_text()])
        return lambda image: np.roll(self.model.predict_on_batch(image), next(shifts, 0))


@on_tensorflow
@pytest.mark.parametrize(
    ("mistakes", "quantize", "kept"),
    [
        (1, None, "quantized"),
        (5, None, "float32"),
        (5, True, "quantized"),
        (0, False, "float32"),
    ],
)
def test_quantizing_must_cost_under_a_point(mistakes, quantize, kept, run, monkeypatch):
    monkeypatch.setitem(exporting.FORMATS, "onnx", Imitation(quantized=mistakes))
    assert export(run, "onnx", quantize=quantize).read_text() == kept


def test_a_changed_prediction_costs_the_chance_that_it_gives_up():
    expected = np.array([[0.51, 0.49], [0.9, 0.1], [0.9, 0.1], [0.8, 0.2]])
    found = np.array([[0.49, 0.51], [0.6, 0.4], [0.4, 0.6], [np.nan, np.nan]])
    assert exporting._points_lost(expected, found) == pytest.approx((2 + 0 + 80 + 80) / 4)


@on_tensorflow
def test_a_bias_shows_even_if_every_training_photo_stays_right(run, photos, monkeypatch):
    class Biased(Imitation):
        def load(self, path, threads):
            bias = [10 if path.read_text() == "quantized" else 1, 1, 1]
            return lambda image: self.model.predict_on_batch(image) * bias

    monkeypatch.setitem(exporting.FORMATS, "onnx", Biased())
    assert export(run, "onnx").read_text() == "float32"
    monkeypatch.setattr(exporting, "recorded_photos", lambda _: {})
    assert export(run, "onnx", photos=photos).read_text() == "quantized"


@on_tensorflow
def test_a_wrong_conversion_leaves_the_earlier_file(run, monkeypatch):
    monkeypatch.setitem(exporting.FORMATS, "onnx", Imitation(float32=1))
    (run / "model.onnx").write_text("earlier")
    before = set(run.iterdir())
    with pytest.raises(vision.DataError, match="differ from the model's .* not saved"):
        export(run, "onnx")
    assert (set(run.iterdir()), (run / "model.onnx").read_text()) == (before, "earlier")


@on_tensorflow
def test_an_earlier_release_is_quantized_only_given_photos(tmp_path, photos, monkeypatch, capsys):
    monkeypatch.setitem(exporting.FORMATS, "onnx", Imitation())
    parser = argparse.ArgumentParser()
    exporting.add_export_options(parser)
    old, output = support.ROOT / "tests" / "finetuned_by_0.3.0", tmp_path / "app" / "a.onnx"

    def exported(*options):
        arguments = [old, "--format", "onnx", "--output", output, *options]
        return export(**vars(parser.parse_args(list(map(str, arguments))))).read_text()

    assert exported() == "float32"
    assert "give --photos" in capsys.readouterr().out
    with pytest.raises(vision.DataError, match="give --photos"):
        exported("--quantize")
    assert exported("--photos", photos) == "quantized"
    assert "6 new photos and blends of 0" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "coreml"}, "must be one of"),
        ({"output": "model.keras"}, "must end in .tflite"),
    ],
)
def test_bad_options_are_refused(options, message, tmp_path):
    with pytest.raises(vision.DataError, match=message):
        export(tmp_path, **options)


@on_tensorflow
def test_a_missing_package_is_named_before_converting(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(vision.DataError, match="`export` extra.*onnxruntime"):
        export(run, "onnx")


@support.only_on("jax", "torch")
def test_other_back_ends_export_too(run, photos, capsys):
    needs("litert")
    path = export(run, output=run / "phone.tflite", quantize=True, photos=photos)
    assert metadata_of(path, "class_names") == list(CLASSES)
    assert "of 200 predictions" in capsys.readouterr().out
    with pytest.raises(vision.DataError, match="^--photos must be a folder"):
        export(run, photos=run / "nowhere")


def dinov2(pooling):
    keras_hub = pytest.importorskip("keras_hub", exc_type=ImportError)
    keras.utils.set_random_seed(0)
    sizes = {"num_layers": 2, "hidden_dim": 16, "num_heads": 2, "intermediate_dim": 32}
    shapes = {"image_shape": (8, 8, 3), "position_embedding_shape": (8, 8)}
    backbone = keras_hub.models.DINOV2Backbone(patch_size=4, **sizes, **shapes)
    image = keras.Input((8, 8, 3))
    tokens = backbone({"images": layers.Rescaling(1 / 64, -2)(image)})
    return keras.Model(image, layers.Dense(3, "softmax")(pooling(tokens))), backbone


@pytest.mark.parametrize(
    ("pooling", "tokens", "precision", "tolerance"),
    [
        (lambda x: x[:, 0], 1, "float32", 1e-5),
        (lambda x: x[:, 0], 1, "mixed_bfloat16", 0.02),
        (lambda x: keras.ops.mean(x, axis=1), 5, "float32", 1e-5),
        (lambda x: layers.Flatten()(x), 5, "float32", 1e-5),
    ],
)
def test_acceleration_keeps_the_probabilities(pooling, tokens, precision, tolerance, monkeypatch):
    monkeypatch.setattr(hardware, "fastest_precision", lambda: precision)
    monkeypatch.setattr(hardware, "has_gpu", lambda: False)
    model, backbone = dinov2(pooling)
    images = np.random.default_rng(1).uniform(0, 255, (4, 8, 8, 3)).astype("float32")
    expected = keras.ops.convert_to_numpy(model(images))
    found = accelerating.accelerated(model, 1000).predict_on_batch(images)
    np.testing.assert_allclose(found, expected, atol=tolerance)
    output = backbone({"images": images})
    assert output.shape[1] == tokens
    assert keras.backend.standardize_dtype(output.dtype) in precision
