import json
import re

import figures
import finetune
import mnist
import numpy as np
import pytest
import support
from photos import small_backbone, write_classes
from PIL import Image

from keras_fc.vision.training import backbones

pytestmark = pytest.mark.slow


def test_mnist_net_is_table_1():
    kernels = [w.shape for w in mnist.mnist_net().weights if len(w.shape) > 1]
    assert kernels == [(5, 5, 1, 32), (5, 5, 32, 64), (7 * 7 * 64, 1024), (1024, 10)]


@pytest.mark.slow
@support.only_on("torch")  # The other back ends take long to compile its twelve models.
def test_figures_example_saves_each_figure(tmp_path, monkeypatch):
    digits = (
        np.random.default_rng(0).integers(256, size=(10, 28, 28, 1), dtype="uint8"),
        np.arange(10),
    )
    monkeypatch.setattr(mnist, "few_digits", lambda: (digits, digits))
    figures.main(["--steps", "10", "--output", str(tmp_path)])
    assert {path.stem for path in tmp_path.glob("*.png")} == {
        "softmax",
        "training",
        "sparsity",
        "codes",
    }


def test_mnist_example_prints_a_table_and_saves_a_plot(tmp_path, capsys):
    (x, y), (x_test, y_test) = mnist.few_digits()
    assert np.bincount(y).tolist() == [100] * 10
    assert len(x_test) == 4000
    np.savez(tmp_path / "d.npz", x_train=x[::99], y_train=y[::99], x_test=x[:9], y_test=y[:9])
    mnist.main(["--npz", f"{tmp_path}/d.npz", "--steps", "1", "--plot", f"{tmp_path}/errors.png"])
    rows = re.findall(r"^(\w+) +[\d.]+%$", capsys.readouterr().out, re.MULTILINE)
    assert tuple(rows) == mnist.METHODS
    with Image.open(tmp_path / "errors.png") as plot:
        assert plot.size == (900, 600)


def test_the_finetuning_example_follows_the_paper(tmp_path, monkeypatch):
    monkeypatch.setattr(backbones, "from_application", lambda _, size, __: small_backbone(size))
    options = "--weight-decay --dropout 0.1 --contraction --consistency --head-epochs 1 --epochs 6"
    options += " --learning-rate 0.02 --batch-size 5 --precision mixed_float16"  # As on a GPU.
    photos = write_classes(tmp_path / "photos")
    result = finetune.main([str(photos), *options.split(), "--output", str(tmp_path)])
    assert result["test_accuracy"] == 1
    settings = json.loads((tmp_path / "settings.json").read_text())
    expected = {
        "network": "resnet50",
        "optimizer": "rmsprop",
        "framing": "pad",
        "contraction": 1e-3,
    }
    assert settings | expected == settings
    log = json.loads((tmp_path / "finetuning/log.json").read_text())
    assert [row["epoch"] for row in log if "val_accuracy" in row] == [2, 3, 4, 5, 6]
    assert [row["learning_rate"] for row in log] == pytest.approx([0.02] * 6)
    assert all(row["contraction_loss"] > 0 and row["consistency_loss"] > 0 for row in log)
