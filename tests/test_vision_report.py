import numpy as np
import pytest
from photos import Page, picture

from keras_fc.vision import ImageSet
from keras_fc.vision.data.image_sets import labels_of
from keras_fc.vision.results import report
from keras_fc.vision.results.findings import Findings
from keras_fc.vision.results.scoring import Outcomes, interval

NAMES = ["<script>alert(1)</script>", '"><img src=x>', "R&D"]
LABELS = [0, 0, 1, 1, 1, 2, 2]


def page_of(folder, predicted, logs):
    files = [(folder / f"&amp;{index}.png", label) for index, label in enumerate(LABELS)]
    for seed, (path, _) in enumerate(files):
        picture((90, 90, 90), seed).save(path)
    data = ImageSet.from_files(NAMES, {"train": files})
    confidence = np.array([0.99, 0.6, 0.7, 0.9, 0.8, 0.95, 0.9])[:, None]
    probabilities = np.where(np.eye(3)[predicted], confidence, (1 - confidence) / 2)
    outcomes, groups = Outcomes.of(probabilities, labels_of(data.samples)), np.arange(7)
    findings = Findings(data, outcomes, groups, groups, groups >= 0, "cross-validation")
    report.write(folder, findings, ["<i>net\udce9"], logs)
    return Page(folder / "report.html")


def test_the_report_shows_the_suspects_and_keeps_names_as_text(tmp_path):
    row = {"epoch": 1, "accuracy": 1, "loss": 1, "val_accuracy": 0.5, "val_loss": 2}
    page = page_of(tmp_path, [0, 1, 2, 2, 1, 2, 2], {"Fine-tuning": [row]})
    assert not page.tags & {"script", "i", "link"}
    kinds = [address.partition(";")[0] for address in page.addresses]
    assert kinds == ["data:image/jpeg"] * 3 + ["data:image/svg+xml"] * 3
    assert page.text.index("Check the likely wrong") < page.text.index("Test accuracy: 57.14%")
    assert f"2 of 3|{NAMES[1]}|{NAMES[2]}" in page.text
    assert f"|{NAMES[1]}||33.3%|1/3|{NAMES[0]}||50.0%|1/2|{NAMES[2]}||100.0%|2/2" in page.text
    surest_first = [page.text.index(f"&amp;{index}.png") for index in (3, 2, 1)]
    assert surest_first == sorted(surest_first)


def test_a_report_has_no_empty_section(tmp_path):
    page = page_of(tmp_path, LABELS, {"The head alone": []})
    assert page.addresses == []
    assert not any(title in page.text for title in ("wrong labels", "confusions", "Curves"))


@pytest.mark.parametrize(("right", "count"), [(81, 263), (20, 20), (0, 5)])
@pytest.mark.parametrize("copies", [1, 3])
def test_the_interval_is_wilsons_and_counts_copies_once(right, count, copies):
    low, high = interval(right / count, np.repeat(np.arange(count), copies))
    assert low < high
    for end in (low, high):
        assert abs(right / count - end) == pytest.approx(
            1.96 * np.sqrt(end * (1 - end) / count), abs=1e-4
        )
