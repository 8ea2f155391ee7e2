"""Fine-tuning with KerasHub and tensorflow-datasets, which have an environment of their own."""

import io
import json

import keras
import numpy as np
import pytest
from photos import CLASSES, picture, small_backbone, write_classes
from support import numpy

from keras_fc import vision
from keras_fc.vision.data import tfds_sets
from keras_fc.vision.settings import Settings
from keras_fc.vision.training import backbones
from keras_fc.vision.training.backbones import new_head
from keras_fc.vision.training.loading import load_backbone

models = pytest.importorskip("keras_hub").models
hub_layers = pytest.importorskip("keras_hub").layers
tfds = pytest.importorskip("tensorflow_datasets")

SIZE = 32
IMAGES = np.random.default_rng(0).uniform(0, 255, (2, SIZE, SIZE, 3)).astype("float32")


def mobilenet():
    stacks = {
        "expansion": [[8], [8]],
        "num_blocks": [1, 1],
        "num_filters": [[8], [8]],
        "kernel_size": [[3], [3]],
        "num_strides": [[2], [2]],
        "se_ratio": [[None], [None]],
        "activation": [["relu"], ["relu"]],
        "padding": [[1], [1]],
    }
    return models.MobileNetBackbone(
        **{f"stackwise_{name}": value for name, value in stacks.items()},
        output_num_filters=8,
        depthwise_filters=8,
        depthwise_stride=1,
        depthwise_residual=False,
        last_layer_filter=8,
    )


def clip():
    images = models.CLIPVisionEncoder(8, 8, 1, 2, 8, image_shape=(SIZE, SIZE, 3))
    return models.CLIPBackbone(images, models.CLIPTextEncoder(9, 8, 8, 1, 2, 8), 8)


BACKBONES = {
    "ResNet": lambda: models.ResNetBackbone([64], [3], [64, 8], [1, 1], [1, 2], "basic_block"),
    "VGG": lambda: models.VGGBackbone([1, 1], [2, 2]),
    "MobileNet": mobilenet,
    "ViT": lambda: models.ViTBackbone((SIZE, SIZE, 3), (8, 8), 2, 2, 8, 8),
    "DeiT": lambda: models.DeiTBackbone((SIZE, SIZE, 3), 8, 1, 2, 8, 8),
    "DINOV2": lambda: models.DINOV2Backbone(
        8, 2, 8, 2, 8, image_shape=(64, 64, 3), position_embedding_shape=(64, 64)
    ),
    "CLIP": clip,
}


def save_preset(family, folder, with_head):
    """Returns the classifier or the backbone that it has saved."""
    converter = getattr(hub_layers, f"{family}ImageConverter")((SIZE, SIZE), 1 / 100, -0.5)
    model = BACKBONES[family]()
    if with_head:
        preprocessor = getattr(models, f"{family}ImageClassifierPreprocessor")(converter)
        options = {"VGG": {"pooling_hidden_dim": 6}, "MobileNet": {"num_features": 6}}
        make = getattr(models, f"{family}ImageClassifier")
        model = make(model, num_classes=3, preprocessor=preprocessor, **options.get(family, {}))
    model.save_to_preset(str(folder))
    converter.save_to_preset(str(folder))
    return model


def load(preset, **options):
    return load_backbone(Settings(network=str(preset), **options))


def features(backbone):
    return backbone.last_stage(backbone.early_stages(IMAGES))


@pytest.mark.parametrize("family", ["ResNet", "VGG", "MobileNet", "ViT", "DeiT"])
def test_the_two_stages_make_up_the_hub_classifier(family, tmp_path):
    task = save_preset(family, tmp_path, with_head=True)
    backbone = load(tmp_path)
    assert backbone.size == SIZE
    assert bool(backbone.early_stages.weights) == (family != "DeiT")
    head = [x for x in backbones.all_layers(task) if isinstance(x, keras.layers.Dense)]
    (head,) = [layer for layer in head if layer.units == 3]
    expected = numpy(task(IMAGES / 100 - 0.5))
    np.testing.assert_allclose(numpy(head(features(backbone))), expected, atol=1e-5)


@pytest.mark.parametrize("family", ["ResNet", "ViT", "DINOV2", "CLIP"])
def test_a_backbone_alone_gives_its_feature_and_survives_saving(family, tmp_path):
    net, x = save_preset(family, tmp_path, with_head=False), IMAGES / 100 - 0.5
    if family == "DINOV2":
        net = models.Backbone.from_preset(str(tmp_path), image_shape=(SIZE, SIZE, 3))
    expected = {
        "ResNet": lambda: numpy(net(x)).mean(axis=(1, 2)),
        "ViT": lambda: numpy(net(x))[:, 0],
        "DINOV2": lambda: numpy(net({"images": x}))[:, 0],
        "CLIP": lambda: numpy(net.get_vision_embeddings(x)),
    }[family]()
    backbone = load(tmp_path)
    np.testing.assert_allclose(numpy(features(backbone)), expected, atol=1e-5)

    backbone.thaw(early_stages=True, last_stage=True)
    for weight in (
        *backbone.early_stages.trainable_weights,
        *backbone.last_stage.trainable_weights,
    ):
        weight.assign(numpy(weight) + np.random.normal(0, 0.1, weight.shape))
    backbone.classifier(head := new_head(3)).save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_allclose(numpy(loaded(IMAGES)), numpy(head(features(backbone))), atol=1e-5)


def test_batch_norm_is_frozen_inside_blocks(tmp_path):
    save_preset("MobileNet", tmp_path, with_head=True)
    backbone = load(tmp_path)
    backbone.thaw(early_stages=True, last_stage=True)
    model = backbone.classifier(new_head(3))
    assert sum(weight.name == "gamma" for weight in model.weights) >= 8
    assert {weight.name for weight in model.trainable_weights} <= {"kernel", "bias"}
    before = model.get_weights()
    model(IMAGES, training=True)
    np.testing.assert_equal(model.get_weights(), before)


def test_a_transformers_preset_has_its_own_size_and_normalisation():
    backbone = load("hf://facebook/dinov2-small")
    _, rescaling, *_ = backbone.early_stages.layers
    imagenet_mean = 255 * np.array([[[[0.485, 0.456, 0.406]]]])
    assert (backbone.size, backbone.last_stage.output_shape) == (224, (None, 384))
    np.testing.assert_allclose(numpy(rescaling(imagenet_mean + 255 * 0.224))[..., 1], 1, atol=1e-4)


def test_networks_that_can_not_serve_are_refused_with_the_reason(tmp_path):
    save_preset("ViT", tmp_path / "vit", with_head=True)
    with pytest.raises(vision.DataError, match=r"takes images of shape \(32, 32, 3\).*64"):
        load(tmp_path / "vit", image_size=64)
    models.DistilBertBackbone(9, 1, 2, 8, 8).save_to_preset(str(tmp_path / "text"))
    with pytest.raises(vision.DataError, match="must be .* a KerasHub image preset"):
        load(tmp_path / "text")


def test_with_no_connection_the_download_is_said_to_have_failed(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(vision.DataError, match="download of the network hf://.* failed"):
        load("hf://facebook/dinov2-small")


def test_finetuning_a_transformer(tmp_path):
    save_preset("DINOV2", tmp_path / "preset", with_head=False)
    photos = write_classes(tmp_path / "photos")
    result = vision.finetune(photos, tmp_path / "run", network=str(tmp_path / "preset"), epochs=2)
    assert result["test_accuracy"] == 1
    assert json.loads((tmp_path / "run/finetuning/log.json").read_text())[2]["consistency_loss"] > 0


class LocalBirds(tfds.core.GeneratorBasedBuilder):
    """As in caltech_birds2011, a label is only a number, and there is no validation split."""

    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = {
            "image": tfds.features.Image(),
            "label": tfds.features.ClassLabel(num_classes=3),
            "label_name": tfds.features.Text(),
        }
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, dl_manager):
        return {"train": self._generate_examples(14), "test": self._generate_examples(2)}

    def _generate_examples(self, count):
        for label, (name, colour) in enumerate(CLASSES.items()):
            for index in range(count):
                file = io.BytesIO()
                picture(colour, 100 * count + index).save(file, "jpeg")
                image = io.BytesIO(file.getvalue())
                yield f"{name}{index}", {"image": image, "label": label, "label_name": name}


def test_a_tfds_set_has_named_classes_and_no_background(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)  # Stay offline.
    birds = tfds_sets.TFDS_SETS["caltech_birds2011"]._replace(left_out=("1",), modules=())
    monkeypatch.setitem(tfds_sets.TFDS_SETS, "local_birds", birds)
    run = tmp_path / "run"
    vision.finetune("local_birds", run, network=small_backbone, epochs=0, tfds_dir=tmp_path)
    assert "2 classes; images: 28 train, 4 test" in capsys.readouterr().out
    picture(CLASSES["grass"], 0).save(tmp_path / "new.png")
    assert vision.predict(run, tmp_path / "new.png")[0].class_name == "grass"
    assert json.loads((run / "class_names.json").read_text()) == ["blue sky", "grass"]


def test_what_is_left_out_of_caltech_is_one_of_its_102_classes():
    names = tfds.core.tfds_path("image_classification/caltech101_labels.txt").read_text().split()
    assert len(set(names) - set(tfds_sets.TFDS_SETS["caltech101"].left_out)) == 101


def test_a_missing_dependency_is_named_before_any_download(tmp_path, monkeypatch):
    needy = tfds_sets.TfdsSet(modules=("no_such_module",))
    monkeypatch.setitem(tfds_sets.TFDS_SETS, "local_birds", needy)
    with pytest.raises(vision.DataError, match="needs no_such_module: install the `datasets`"):
        vision.finetune("local_birds", tmp_path, network=small_backbone)
