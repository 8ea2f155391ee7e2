"""`finetune` and `predict` from end to end, with a small network in place of a pretrained one."""

import contextlib
import csv
import io
import json
import math
import os
import re
import shutil
import sys

import keras
import numpy as np
import pytest
import support
from photos import CLASSES, picture, small_backbone, write_classes
from PIL import Image

from keras_fc import vision
from keras_fc.vision import commands, hardware
from keras_fc.vision.results import predicting, run_folder
from keras_fc.vision.results.run_folder import Classifier
from keras_fc.vision.settings import Settings
from keras_fc.vision.training import backbones, fitting, learning, phases, photo_network
from keras_fc.vision.training.features import FeatureStore

pytestmark = pytest.mark.slow
QUICK = {"network": small_backbone, "precision": "float32"}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run that keeps what it fine-tunes, and whose output lies among its images."""
    photos = write_classes(tmp_path_factory.mktemp("photos"))
    with (
        contextlib.redirect_stdout(io.StringIO()) as printed,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr(phases, "MOST_EPOCHS", 3)
        patch.setattr(phases, "FEWEST_MISTAKES", 0)
        validation_prefers(patch, "fine-tuned")
        result = vision.finetune(photos, photos / "run", network=small_backbone)
    return photos, photos / "run", result, printed.getvalue()


def validation_prefers(patch, model):
    """Makes the last epoch beat its start, and then `model` the other."""
    patch.setattr(fitting, "best", lambda log: log[-1])
    sign = 1 if model == "fine-tuned" else -1
    patch.setattr(learning, "_rank", lambda scores: sign * ("epoch" in scores))


def log_of(run):
    return json.loads((run / "finetuning/log.json").read_text())


def test_the_defaults_solve_the_head_and_then_train_with_the_recipe(trained):
    _, run, result, printed = trained
    assert re.match(rf"Back end: {support.BACKEND}, on \w+, in \w+\n", printed)
    assert re.search(r" +images  class\n +7  blue sky\n +7  café\n +7  grass\n", printed)
    assert "minutes of training left" in printed
    assert result["head"]["val_accuracy"] == result["test_accuracy"] == 1
    assert (result["test_method"], result["test_images"]) == ("held-out photos", 3)
    assert len(run_folder.recorded_photos(run)["learned"]) == 21
    assert result == json.loads((run / "result.json").read_text())
    assert log_of(run)[-1]["loss"] > log_of(run)[-1]["task_loss"]
    assert "Fine-tuning: loss" in (run / "report.html").read_text(encoding="utf-8")
    assert not (run / "cache").exists()


@pytest.mark.parametrize(
    ("plan", "kept"), [("cpu", "solved"), ("cpu", "fine-tuned"), ("gpu", "fine-tuned")]
)
def test_the_saved_model_is_the_one_that_was_chosen_and_scored(plan, kept, tmp_path, monkeypatch):
    for split, first_seed in {"train": 0, "validation": 10, "test": 20}.items():
        write_classes(tmp_path / "photos" / split, 4, first_seed)
    if plan == "gpu":
        monkeypatch.setattr(hardware, "has_gpu", lambda: True)
        monkeypatch.setattr(photo_network, "has_gpu", lambda: True)
    validation_prefers(monkeypatch, kept)
    built = []

    def network(size):
        backbone = small_backbone(size)
        built.append([stage.get_weights()[0] for stage in backbone.stages])
        return backbone

    run = tmp_path / "run"
    result = vision.finetune(tmp_path / "photos", run, network=network, epochs=2, batch_size=2)
    precision = json.loads((run / "settings.json").read_text())["precision"]
    assert (precision == "mixed_float16") == (plan == "gpu")
    found = vision.predict(run, tmp_path / "photos/test")
    assert [answer.class_name for answer in found] == [x.path.parent.name for x in found]
    loss = -np.mean(np.log([answer.probability for answer in found]))
    assert loss == pytest.approx(result["test_loss"], rel=1e-3 if precision == "float32" else 0.1)
    kernels = [w for w in Classifier.load(run).model.get_weights() if w.ndim == 4]
    has_moved = [not np.array_equal(*pair) for pair in zip(kernels, built[0], strict=True)]
    assert has_moved == [plan == "gpu", kept == "fine-tuned"]
    report = (run / "report.html").read_text(encoding="utf-8")
    assert ("Fine-tuning: loss" in report) == (kept == "fine-tuned")


def test_the_saved_model_is_plain_float32_with_batch_norm_untouched(trained):
    model = keras.saving.load_model(trained[1] / "model.keras")
    assert "keras_fc" not in model.to_json()
    layers = backbones.all_layers(model)
    assert {layer.compute_dtype for layer in layers} == {"float32"}
    norms = [x.get_weights() for x in layers if isinstance(x, keras.layers.BatchNormalization)]
    assert [[set(weight) for weight in norm] for norm in norms] == [[{1}, {0}, {0}, {1}]] * 2


def test_a_repeated_run_resumes_and_another_is_refused(trained, tmp_path):
    photos = shutil.copytree(trained[0], tmp_path / "moved")
    run = photos / "run"
    with pytest.raises(vision.DataError, match="holds a run with other dropout"):
        vision.finetune(photos, run, network=small_backbone, dropout=True)
    vision.finetune(photos, run, network=small_backbone, epochs=4)
    assert log_of(run)[:-1] == log_of(trained[1])
    assert log_of(run)[-1]["epoch"] == 4


def test_a_model_that_is_not_ours_is_not_replaced(trained, tmp_path):
    (tmp_path / "model.keras").write_text("precious")
    with pytest.raises(vision.DataError, match="would replace"):
        vision.finetune(trained[0], tmp_path, **QUICK)


def test_a_run_that_diverges_fails_and_saves_nothing(trained, tmp_path, monkeypatch):
    monkeypatch.setattr(backbones, "from_application", lambda _, size, __: small_backbone(size))
    options = "--paper --last-stage --head-epochs 0 --epochs 3 --optimizer sgd --learning-rate 1e30"
    options += f" --batch-size 5 --weight-decay --precision float32 --cache {tmp_path}/cache"
    with pytest.raises(SystemExit, match="error: Training diverged in epoch 1"):
        commands.run(["finetune", str(trained[0]), "--output", str(tmp_path), *options.split()])
    assert [*tmp_path.glob("*.keras"), *tmp_path.glob("*/*.h5")] == []


def test_with_no_time_or_room_the_head_is_still_solved_and_used_as_in_training(
    tmp_path, monkeypatch
):
    # The classes differ only in brightness, which the training images' levels must preserve.
    rng = np.random.default_rng(0)
    for name, top in {"bright": 4000, "dim": 2000}.items():
        (tmp_path / "scans" / name).mkdir(parents=True)
        for index in range(7):
            values = rng.integers(top, size=(20, 30), dtype="uint16")
            Image.fromarray(values).save(tmp_path / "scans" / name / f"{index}.tif")
    monkeypatch.setattr(photo_network, "room_in", lambda _: 0)
    result = vision.finetune(tmp_path / "scans", tmp_path / "run", minutes=0, epochs=1, **QUICK)
    assert result["finetuning"] == {"epoch": 0, "stopped": "testing needs the time that is left"}
    found = vision.predict(tmp_path / "run", tmp_path / "scans")
    assert [answer.class_name for answer in found] == ["bright"] * 7 + ["dim"] * 7


@pytest.mark.parametrize(
    ("error_rate", "epochs", "is_skipped"), [(0.24, None, True), (0.25, None, False), (0, 1, False)]
)
def test_fine_tuning_needs_enough_mistakes_to_show_a_gain(error_rate, epochs, is_skipped, trained):
    photos = trained[0]
    images = vision.ImageSet.from_files(CLASSES, {"train": [(photos / "grass/photo 0.png", 0)]})
    settings = Settings(minutes=math.inf, epochs=epochs, **QUICK)
    store = FeatureStore(photo_network.PhotoNetwork(settings, images, photos), photos)
    splits = dict.fromkeys(("train", "validation"), images.samples * 100)
    reason = phases.Phases(store, splits, photos, 0).reason_to_skip(error_rate)
    assert (reason is not None) == is_skipped


def test_predict_writes_csv_and_goes_on_past_a_bad_file(trained, tmp_path, capsys):
    photos, run, *_ = trained
    (tmp_path / "a.jpg").write_text("no image")
    (tmp_path / "notes.txt").write_text("no image")
    picture(CLASSES["café"], 99).save(tmp_path / 'b, "c".png')
    with pytest.raises(SystemExit, match="left out: 1"):
        commands.run(["predict", str(run), str(tmp_path), str(photos), "--top", "2"])
    printed = capsys.readouterr()
    header, first, *rows = csv.reader(io.StringIO(printed.out))
    assert header == ["path", "class", "probability", "class_2", "probability_2", "known"]
    assert first[:2] == [str(tmp_path / 'b, "c".png'), "café"]
    assert [row[1] for row in rows] == [name for name in CLASSES for _ in range(7)]
    assert all(1 >= float(row[2]) > float(row[4]) >= 0 for row in rows)
    assert "a.jpg can't be read" in printed.err


def test_the_docs_lines_feed_the_model_as_predict_does(trained, tmp_path, monkeypatch):
    page = (support.ROOT / "docs" / "predicting.md").read_text(encoding="utf-8")
    (code,) = [c for c in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "ImageOps" in c]
    monkeypatch.chdir(tmp_path)
    shutil.copytree(trained[1], "run")
    halves = [np.asarray(picture(colour, 0)) for colour in (CLASSES["grass"], CLASSES["café"])]
    Image.fromarray(np.hstack(halves)).save("photo.jpg")
    namespace = {}
    exec(code, namespace)
    (answer,) = vision.predict("run", "photo.jpg", top=3)
    expected = dict([(answer.class_name, answer.probability), *answer.runners_up])
    assert namespace["probabilities"] == pytest.approx(
        [expected[name] for name in CLASSES], abs=1e-5
    )


@pytest.mark.parametrize("release", ["0.3.0", "0.4.0"])
def test_an_output_of_an_earlier_release_predicts_as_it_did(release):
    run = support.ROOT / "tests" / f"finetuned_by_{release}"
    expected = json.loads((run / "probabilities.json").read_text(encoding="utf-8"))
    for name, probabilities in expected.items():
        (answer,) = vision.predict(run, run / name, top=3)
        found = dict([(answer.class_name, answer.probability), *answer.runners_up])
        assert found == pytest.approx(probabilities, abs=5e-3)
        assert answer.known is None


@pytest.mark.parametrize(
    ("run", "path", "message"),
    [
        ("run", "nowhere", "no file or folder"),
        ("run", "run/finetuning", "has no images"),
        ("run", "run/result.json", "result.json can't be read"),
        ("grass", "grass", "must be an output of `finetune`"),
    ],
)
def test_predict_names_what_is_wrong(run, path, message, trained):
    with pytest.raises(vision.DataError, match=message):
        vision.predict(trained[0] / run, trained[0] / path)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_a_path_keeps_its_bytes_in_the_csv(trained, tmp_path, monkeypatch):
    path = tmp_path / os.fsdecode(b"caf\xe9.png")
    picture(CLASSES["café"], 0).save(path)
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), "ascii"))
    commands.run(["predict", str(trained[1]), str(tmp_path)])
    assert os.fsencode(path) + ",café,".encode() in written.getvalue()


def test_names_stay_text_in_a_spreadsheet():
    names = ["=1+1", "@x", "-cmd", "+a", " =b", "-1", "a=b", "c\rd"]
    file = io.StringIO(newline="")
    predicting.write_csv([vision.Prediction(name, name, 0.5) for name in names], file)
    file.seek(0)
    _, *rows = csv.reader(file)
    assert [row[1] for row in rows] == ["'" + name for name in names[:5]] + names[5:]
    assert {row[3] for row in rows} == {""}
    assert [row[0] for row in rows] == ["./" + name for name in names[:5]] + names[5:]
