"""Fine-tuning with KerasHub and tensorflow-datasets, which have an environment of their own."""

import io

import finetune
import numpy as np
import pytest
from photos import CLASSES, picture
from support import numpy

from keras_fc.vision import backbones, image_sources

keras_hub = pytest.importorskip("keras_hub")
tfds = pytest.importorskip("tensorflow_datasets")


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


@pytest.mark.parametrize(("family", "size"), [("ResNet", 16), ("VGG", 28), ("ViT", 16)])
def test_the_examples_two_stages_make_up_the_hub_classifier(family, size):
    task = hub_classifier(family, size)
    backbone = backbones.from_hub(task, size)
    assert bool(backbone.early_stages.weights) == (family != "ViT")
    x = np.random.default_rng(0).uniform(0, 255, (2, size, size, 3)).astype("float32")
    *_, head = backbones.all_layers(task)
    logits = head(backbone.last_stage(backbone.early_stages(x)))
    np.testing.assert_allclose(numpy(logits), task.predict(x, verbose=0), atol=1e-5)


def test_a_preset_keeps_all_pretrained_layers_below_its_head(tmp_path):
    task = hub_classifier("VGG", 28)
    task.save_to_preset(str(tmp_path))
    backbone = backbones.load(str(tmp_path), 28)
    loaded = backbone.early_stages.get_weights() + backbone.last_stage.get_weights()
    for ours, saved in zip(loaded, task.get_weights()[:-2], strict=True):
        np.testing.assert_array_equal(ours, saved)


def test_a_preset_may_be_a_backbone_alone(tmp_path):
    task = hub_classifier()
    task.backbone.save_to_preset(str(tmp_path))
    task.preprocessor.image_converter.save_to_preset(str(tmp_path))
    assert backbones.load(str(tmp_path), 16).last_stage.output_shape == (None, 8)


class LocalBirds(tfds.core.GeneratorBasedBuilder):
    """Like caltech_birds2011, it has no validation split."""

    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = {
            "image": tfds.features.Image(),
            "label": tfds.features.ClassLabel(names=CLASSES),
        }
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, dl_manager):
        return {"train": self._generate_examples(14), "test": self._generate_examples(2)}

    def _generate_examples(self, count):
        for name, colour in CLASSES.items():
            for index in range(count):
                file = io.BytesIO()
                picture(colour, 100 * count + index).save(file, "jpeg")
                yield f"{name}{index}", {"image": io.BytesIO(file.getvalue()), "label": name}


def test_finetuning_on_a_tfds_dataset(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)  # Stay offline.
    monkeypatch.setitem(image_sources.TFDS_NAMES, "local_birds", 1)
    monkeypatch.setattr(backbones, "load", lambda *_: backbones.from_hub(hub_classifier(), 16))
    options = "--image-size 16 --epochs 10 --head-epochs 0 --learning-rate 0.01 --contraction"
    options += f" --batch-size 8 --tfds-dir {tmp_path} --output {tmp_path}/run"
    assert finetune.main(["local_birds", *options.split()])["test_accuracy"] == 1
    assert "3 classes; images: 39 train, 3 validation, 6 test" in capsys.readouterr().out
