"""Scores, suspects, unknown photos and updates, with a network whose feature is the picture."""

import csv
import errno
import json
import os
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
from photos import Page, fill, pattern, pixel_backbone

from keras_fc import vision
from keras_fc.vision import commands
from keras_fc.vision.results import run_folder
from keras_fc.vision.training.photo_network import PhotoNetwork

COLOURS = {"ant": (200, 40, 40), "bee": (40, 200, 40), "wasp": (40, 40, 200)}


def finetune(root, data="photos", **options):
    return vision.finetune(root / data, root / "run", network=pixel_backbone, **options)


def classes_of(root, folder):
    return {found.class_name for found in vision.predict(root / "run", root / folder)}


def files_of(run):
    return {path.name: path.read_bytes() for path in run.glob("[!.]*.*")}


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    """Ants and wasps, one of them misfiled."""
    root = tmp_path_factory.mktemp("first")
    for name in ("ant", "wasp"):
        fill(root / "photos" / name, COLOURS[name], 20)
    (root / "photos/ant/3.png").rename(root / "photos/wasp/=misfiled.png")
    return root, finetune(root)


@pytest.fixture
def root(first_run, tmp_path):
    return shutil.copytree(first_run[0], tmp_path / "copy")


def test_few_photos_are_all_scored_and_all_learned_without_fine_tuning(first_run):
    root, result = first_run
    assert (result["test_method"], result["test_images"]) == ("cross-validation", 40)
    assert result["test_accuracy"] == 39 / 40
    assert "too few mistakes" in result["finetuning"]["stopped"]
    photos = run_folder.recorded_photos(root / "run")
    assert (sorted(photos["learned"]), photos["unseen"]) == (sorted(root.glob("photos/*/*")), [])


def test_a_misfiled_photo_is_the_suspect(first_run):
    root, _ = first_run
    header, (path, *classes, probability) = csv.reader(
        (root / "run/suspects.csv").read_text().splitlines()
    )
    assert header == ["path", "class", "suggested", "probability"]
    assert (Path(path).name, classes) == ("=misfiled.png", ["wasp", "ant"])
    assert 0.5 < float(probability) <= 1


def test_near_copies_with_meaningless_labels_score_as_chance_does(tmp_path):
    for number in range(40):
        (folder := tmp_path / "photos" / "abcd"[number % 4]).mkdir(parents=True, exist_ok=True)
        for copy in range(4):
            turned = pattern(number, spread=60).rotate(copy - 2, fillcolor="grey")
            turned.save(folder / f"{number}-{copy}.jpg")
    result = finetune(tmp_path)
    assert result["near_copies"] == 120
    assert result["test_accuracy"] < 0.5
    assert np.ptp(result["test_interval"]) > 0.17  # That of 40 photos, and not of 160.


def test_a_sheets_groups_stay_on_one_side(tmp_path):
    rows, rng = ["file,label,group"], np.random.default_rng(0)
    for group in range(12):
        # Each group has a tint, and the labels mean nothing.
        fill(tmp_path / str(group), rng.integers(90, 170, 3), 4)
        rows += [f"{group}/{index}.png,{'ab'[group % 2]},{group}" for index in range(4)]
    (tmp_path / "labels.csv").write_text("\n".join(rows))
    result = finetune(tmp_path, "labels.csv")
    expected = vision.results.scoring.interval(result["test_accuracy"], np.arange(12))
    assert result["test_interval"] == pytest.approx(expected)


def test_given_splits_that_leak_are_scored_both_ways(tmp_path, capsys):
    for name, colour in COLOURS.items():
        fill(tmp_path / "photos/train" / name, colour, 8)
    fill(tmp_path / "photos/test/ant", COLOURS["ant"], 2, seed=1)
    fill(tmp_path / "photos/test/wasp", COLOURS["ant"], 2, seed=2)
    for index in range(4):
        pattern([0, index, *COLOURS["ant"]], COLOURS["ant"]).resize((50, 50)).save(
            tmp_path / f"photos/test/ant/resized {index}.jpg"
        )
    result, printed = finetune(tmp_path), capsys.readouterr().out
    assert (result["test_accuracy"], result["test_accuracy_without_leaks"]) == (6 / 8, 2 / 4)
    for words in ("Your test split leaks", "mean recall 50.00%", "no photo to score: bee"):
        assert words in printed
    assert classes_of(tmp_path, "photos/train/bee") == {"bee"}
    assert len(run_folder.recorded_photos(tmp_path / "run")["unseen"]) == 8


@pytest.mark.parametrize("counts", [(12, 1, 12), (12, 2, 12), (1, 1, 1)], ids=str)
def test_a_class_of_one_or_two_photos_is_learned(counts, tmp_path):
    for (name, colour), count in zip(COLOURS.items(), counts, strict=True):
        fill(tmp_path / "photos" / name, colour, count)
    result = finetune(tmp_path)
    assert result["test_images"] == sum(count for count in counts if count > 1)
    assert (result["suspects"], result["test_accuracy"]) == (0, 1 if counts[0] > 1 else None)
    fill(tmp_path / "new", COLOURS["bee"], 3, seed=1)
    assert classes_of(tmp_path, "new") == {"bee"}


def test_training_with_nothing_to_hold_out_is_refused(tmp_path):
    for name, colour in COLOURS.items():
        fill(tmp_path / "photos" / name, colour, 2)
    with pytest.raises(vision.DataError, match="needs a class with three"):
        finetune(tmp_path, epochs=1)


def test_predict_marks_unknown_things_and_reports_them_first(root, capsys):
    fill(root / "new/ants", COLOURS["ant"], 20, seed=1)
    fill(root / "new/bees", COLOURS["bee"], 3, seed=1)
    commands.run(["predict", *map(str, (root / "run", root / "new", "--report", root / "a.html"))])
    rows = list(csv.DictReader(capsys.readouterr().out.splitlines()))
    assert [row["known"] for row in rows[20:]] == ["no"] * 3
    assert [row["known"] for row in rows[:20]].count("yes") > 10
    rows.sort(key=lambda row: (row["known"], float(row["probability"])))
    places = [Page(root / "a.html").text.index(row["path"]) for row in rows]
    assert places == sorted(places)
    with pytest.raises(vision.DataError, match="must be an .html file"):
        vision.predict(root / "run", root / "new", report=root / "new/ants/0.png")


def test_an_update_runs_the_network_only_on_new_photos(root, monkeypatch, capsys):
    (root / "photos/wasp/=misfiled.png").rename(root / "photos/ant/3.png")
    fill(root / "photos/bee", COLOURS["bee"], 5)
    shutil.copy(root / "photos/ant/0.png", root / "photos/wasp/twice.png")
    seen, pooled = [], PhotoNetwork.pooled
    monkeypatch.setattr(PhotoNetwork, "pooled", lambda self, x: seen.extend(x) or pooled(self, x))
    assert finetune(root)["suspects"] == 1
    assert [sample.path for sample in seen] == sorted(root.glob("photos/bee/*"))
    assert classes_of(root, "photos/bee") == {"bee"}
    assert "twice.png" in capsys.readouterr().out


def test_the_model_of_other_photos_is_never_replaced(root):
    before = files_of(root / "run")
    for name in ("ant", "wasp"):
        fill(root / "others" / name, COLOURS[name], 3, seed=1)
        shutil.copy(root / "photos" / name / "0.png", root / "others" / name / "same.png")
    with pytest.raises(vision.DataError, match="other photos: 2 of its 40"):
        finetune(root, "others")
    assert files_of(root / "run") == before


def test_a_second_run_into_a_folder_is_refused(root):
    with (
        run_folder.writing_to(root / "run"),
        pytest.raises(vision.DataError, match="Another run is writing"),
    ):
        finetune(root)


def test_a_full_disk_is_named_and_leaves_the_earlier_model(root, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = files_of(root / "run")
    fill(root / "photos/bee", COLOURS["bee"], 5)
    monkeypatch.setattr(vision.results.pages, "write", fail)  # After the new model is written.
    with pytest.raises(vision.DataError, match="The disk is full"):
        finetune(root)
    changed = {name for name, content in files_of(root / "run").items() if before[name] != content}
    assert changed == {"features.npz", "settings.json"}


def test_a_run_killed_while_it_moves_its_files_leaves_one_whole_model(root, monkeypatch):
    def move_one(folder):
        if (model := folder / run_folder.FINISHED / "model.keras").exists():
            model.replace(folder / model.name)
            raise KeyboardInterrupt

    fill(root / "photos/bee", COLOURS["bee"], 5)
    with monkeypatch.context() as patch:
        patch.setattr(run_folder, "_move_finished", move_one)
        with pytest.raises(KeyboardInterrupt):
            finetune(root)
    assert classes_of(root, "photos/bee") == {"bee"}
    with run_folder.writing_to(root / "run"):
        assert json.loads((root / "run/class_names.json").read_text()) == list(COLOURS)
    assert keras.saving.load_model(root / "run/model.keras").output_shape == (None, 3)
