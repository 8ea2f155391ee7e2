"""KerasHub and KerasCV, which have an environment of their own."""

import keras
import numpy as np
import oracle
import pytest
import support
from support import numpy

import keras_fc

keras_hub = pytest.importorskip("keras_hub")
tf = pytest.importorskip("tensorflow")


def hub_classifier(family="ResNet", size=16):
    models = keras_hub.models
    converter = getattr(keras_hub.layers, f"{family}ImageConverter")((size, size), 1 / 255, -0.5)
    preprocessor = getattr(models, f"{family}ImageClassifierPreprocessor")(converter)
    options = {}
    if family == "ResNet":
        backbone = models.ResNetBackbone([64], [3], [64, 8], [1, 1], [1, 2], "basic_block")
    elif family == "VGG":
        backbone, options = models.VGGBackbone([1, 1], [2, 2]), {"pooling_hidden_dim": 6}
    else:
        backbone = models.ViTBackbone((size, size, 3), (8, 8), 1, 2, 8, 8)
    make = getattr(models, f"{family}ImageClassifier")
    return make(backbone, num_classes=3, preprocessor=preprocessor, **options)


@pytest.fixture
def photos():
    return np.random.default_rng(0).uniform(0, 255, (6, 24, 24, 3)).astype("float32")


def test_a_hub_task_keeps_its_preprocessor(photos, tmp_path):
    task, y = hub_classifier(), np.arange(6) % 3
    model = support.compiled(keras_fc.regularize(task, contraction=1.0, consistency=0.1))
    assert model.get_strengths() == {"contraction": {"pooler": 1}, "consistency": {"pooler": 0.1}}
    assert model.preprocessor is task.preprocessor

    before = task.predict(photos, verbose=0)
    history = model.fit(photos, y, 3, 1, 0, validation_data=(photos, y)).history
    model.fit(tf.data.Dataset.from_tensor_slices((photos, y)).batch(3), verbose=0)
    model.train_on_batch(photos, y)
    assert "val_consistency_loss" in history
    expected = task.predict(photos, verbose=0)
    assert not np.allclose(expected, before)
    np.testing.assert_allclose(model.predict(photos, verbose=0), expected, atol=1e-6)
    np.testing.assert_allclose(model.predict_on_batch(photos), expected, atol=1e-6)

    pooled = numpy(task.pooler(task.backbone(task.preprocessor(photos))))
    logs = model.evaluate(photos, y, return_dict=True, verbose=0)
    assert logs["contraction_loss"] == pytest.approx(oracle.contraction(pooled, 1.0), rel=1e-5)
    assert model.evaluate(photos, y, verbose=0) == pytest.approx(logs["loss"])
    extractor = keras_fc.feature_extractor(model, transformed=False)
    np.testing.assert_allclose(extractor.predict(photos, verbose=0), pooled, atol=1e-5)

    model.save(tmp_path / "model.keras")
    plain = keras_fc.strip(model)
    assert not plain.compiled
    for copy in (keras.models.load_model(tmp_path / "model.keras"), plain):
        np.testing.assert_allclose(copy.predict(photos, verbose=0), expected, atol=1e-6)
    with pytest.raises(ValueError, match="Received: label=3"):
        model.fit(photos, y + 1, verbose=0)


@support.only_on("tensorflow")
def test_a_keras_cv_classifier(photos):
    keras_cv = pytest.importorskip("keras_cv")
    backbone = keras_cv.models.ResNetBackbone(
        stackwise_filters=[64],
        stackwise_blocks=[1],
        stackwise_strides=[1],
        include_rescaling=True,
        block_type="basic_block",
    )
    task = keras_cv.models.ImageClassifier(backbone, num_classes=3)
    model = keras_fc.regularize(task, contraction=1.0, consistency=0.1)
    assert model.get_strengths()["contraction"] == {"avg_pool": 1}
    support.compiled(model, "sparse_categorical_crossentropy").fit(photos, np.arange(6) % 3)
    z = numpy(backbone(photos)).mean(axis=(1, 2))
    logs = model.test_on_batch(photos, np.arange(6) % 3, return_dict=True)
    assert logs["contraction_loss"] == pytest.approx(oracle.contraction(z, 1.0), rel=1e-4)
    np.testing.assert_allclose(numpy(keras_fc.strip(model)(photos)), numpy(task(photos)), atol=1e-6)


def test_a_hub_task_is_itself_through_the_wrapper(photos, tmp_path):
    task, y = hub_classifier(), np.arange(6) % 3
    model = keras_fc.regularize(task)
    assert (model.backbone, model.layers, model.num_classes) == (task.backbone, task.layers, 3)
    model.backbone.trainable = False
    assert len(model.trainable_weights) == len(task.trainable_weights) == 2
    support.compiled(model, optimizer=keras.optimizers.SGD(0.0))
    assert "consistency_loss" in model.fit(photos, y, 4, 2, verbose=0).history
    expected = task.predict(photos, verbose=0)

    solved = hub_classifier()
    solved.backbone.set_weights(task.backbone.get_weights())
    assert keras_fc.fit_head(solved, photos, y).samples == 6
    model.save_to_preset(tmp_path / "preset")
    model.save_weights(tmp_path / "a.weights.h5")
    plain, wrapped = hub_classifier(), keras_fc.regularize(hub_classifier())
    plain.load_weights(tmp_path / "a.weights.h5")
    plain.save_weights(tmp_path / "b.weights.h5")
    wrapped.load_weights(tmp_path / "b.weights.h5")
    preset = keras_hub.models.ImageClassifier.from_preset(str(tmp_path / "preset"))
    for same in (solved, plain, wrapped, preset):
        np.testing.assert_allclose(same.predict(photos, verbose=0), expected, atol=1e-3)
    model.preprocessor = None
    assert task.preprocessor is None


@pytest.mark.parametrize("family", ["Bert", "DistilBert"])
def test_text_classifiers_with_a_short_position_table(family):
    backbone = getattr(keras_hub.models, f"{family}Backbone")(20, 1, 2, 8, 8, max_sequence_length=6)
    task = getattr(keras_hub.models, f"{family}TextClassifier")(backbone, 2, preprocessor=None)
    y = np.arange(8) % 2
    x = {name: np.ones((8, 5), "int32") for name in backbone.input}
    x["token_ids"] = x["token_ids"] + y[:, None].astype("int32")
    model = support.compiled(keras_fc.regularize(task), optimizer=keras.optimizers.SGD(1e-3))
    assert len(model.parts[-1].features) == 2
    model.fit(x, y, epochs=2, verbose=0)
    keras_fc.fit_head(model, x, y)  # The recipe solves no head on copies of one sample a class.
    for same in (model, keras_fc.strip(model)):
        np.testing.assert_array_equal(same.predict(x, verbose=0).argmax(axis=1), y)
