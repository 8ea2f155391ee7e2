import html.parser

import numpy as np
import pytest
from photos import picture

from keras_fc.vision import ImageSet
from keras_fc.vision.data.preparation import Preparation
from keras_fc.vision.results import report
from keras_fc.vision.results.run_folder import write_json
from keras_fc.vision.results.scoring import Answers

NAMES = ["<script>alert(1)</script>", '"><img src=x>', "R&D"]


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.addresses, self.text = set(), [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href")]
        self.text += "" if tag in ("b", "bdi") else "|"

    def handle_data(self, data):
        self.text += data


def test_the_report_shows_the_mistakes_and_keeps_names_as_text(tmp_path):
    labels, predicted = np.array([0, 0, 1, 1, 1, 2]), np.array([0, 1, 2, 2, 1, 2])
    confidence = np.array([0.99, 0.6, 0.7, 0.9, 0.8, 0.95])
    files = [(tmp_path / f"&amp;{index}.png", label) for index, label in enumerate(labels)]
    for seed, (path, _) in enumerate(files):
        picture((90, 90, 90), seed).save(path)
    data = ImageSet.from_files(NAMES, dict.fromkeys(("train", "validation", "test"), files))
    row = {"epoch": 1, "accuracy": 1, "loss": 1, "val_accuracy": 0.5, "val_loss": 2}
    write_json(tmp_path / "finetuning" / "log.json", [row])
    test = Answers(labels, predicted, confidence, confidence)
    result = {"finetuning": {"epoch": 1, "stopped": "the last epoch"}}
    report.write(tmp_path, "<i>net\udce9", data, Preparation(8, "crop"), test, result)

    page = Page((tmp_path / "report.html").read_text(encoding="utf-8"))
    assert not page.tags & {"script", "i", "link"}
    kinds = [address.partition(";")[0] for address in page.addresses]
    assert kinds == ["data:image/svg+xml"] * 3 + ["data:image/jpeg"] * 3
    assert "50.00% test accuracy" in page.text
    assert "mean recall is 61.11%" in page.text
    assert f"2 of 3|{NAMES[1]}|{NAMES[2]}||1 of 2|{NAMES[0]}|{NAMES[1]}" in page.text
    assert f"|{NAMES[1]}||33.3%|1/3|{NAMES[0]}||50.0%|1/2|{NAMES[2]}||100.0%|1/1" in page.text
    surest_first = [page.text.index(f"&amp;{index}.png") for index in (3, 2, 1)]
    assert surest_first == sorted(surest_first)


@pytest.mark.parametrize(("right", "count"), [(81, 263), (20, 20), (0, 5)])
def test_the_interval_is_wilsons(right, count):
    test = Answers(np.zeros(count), np.arange(count) >= right, None, None)
    for end in report.interval(test):
        assert abs(right / count - end) == pytest.approx(
            1.96 * np.sqrt(end * (1 - end) / count), abs=1e-4
        )
