"""report.html: one file, with no script and no link, that shows what a classifier gets wrong."""

import base64
import collections
import html
import io
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from scipy.stats import binomtest

from keras_fc.vision.data.image_sets import ImageSet
from keras_fc.vision.data.preparation import Preparation, read_image
from keras_fc.vision.progress import printable
from keras_fc.vision.results import charts
from keras_fc.vision.results.run_folder import read_log
from keras_fc.vision.results.scoring import Answers

FILE = "report.html"
MOST_CONFUSIONS, MOST_MISTAKES, PICTURE_SIZE = 10, 24, 192
HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Fine-tuning report</title>
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #1b1f24; background: white;
  max-width: 72rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere; }
h1 { margin-bottom: 0; } h2 { margin: 2rem 0 .4rem; } p { margin: .4rem 0; }
small { color: #57606a; }
table { border-collapse: collapse; }
th, td { text-align: left; padding: .15rem 1.5rem .15rem 0; border-bottom: 1px solid #d8dee4; }
th, td:first-child { white-space: nowrap; }
.tiles { display: grid; gap: 1rem; grid-template-columns: repeat(auto-fill, minmax(10rem, 1fr)); }
.charts { grid-template-columns: repeat(auto-fill, minmax(18rem, 1fr)); }
figure { margin: 0; } img { display: block; width: 100%; }
ul { columns: 20rem; column-gap: 3rem; column-rule: 1px solid #d8dee4; list-style: none;
  padding: 0; }
li { display: grid; grid-template-columns: 1fr 4rem 3.3rem 4.2rem; gap: .4rem; align-items: center;
  max-width: 24rem; break-inside: avoid; }
li > :nth-child(n + 3) { text-align: right; white-space: nowrap; }
progress { width: 100%; accent-color: #1f77b4; }
</style>
"""


def interval(test: Answers) -> tuple[float, float]:
    """Returns Wilson's 95% interval of the accuracy."""
    found = binomtest(int(test.is_right.sum()), len(test.labels)).proportion_ci(method="wilson")
    return float(found.low), float(found.high)


def write(
    folder: Path,
    network: str,
    data: ImageSet,
    preparation: Preparation,
    test: Answers,
    result: dict[str, Any],
) -> None:
    """Writes the report of a finished run."""
    names = [_text(name) for name in data.class_names]
    low, high = interval(test)
    epoch, stopped = result["finetuning"]["epoch"], result["finetuning"]["stopped"]
    kept = f"epoch {epoch} of fine-tuning" if epoch else "the head alone"
    parts = [
        HEAD,
        f"<h1>{test.accuracy:.2%} test accuracy</h1>",
        f"<p>95% interval: {low:.2%} to {high:.2%}. {test.is_right.sum():,} of "
        f"{len(test.labels):,} images are right. The mean recall is {test.mean_recall:.2%}.</p>",
        *(f"<p><small>{_text(line)}</small></p>" for line in data.summary().splitlines()),
        f"<p><small>{_text(network)} at {preparation.size} pixels. The model is {kept} "
        f"(stopped: {stopped}).</small></p>",
        "<h2>Curves</h2>",
        _tiles(_charts(folder, test), "tiles charts"),
        "<h2>The commonest confusions</h2>",
        _confusions(test, names),
        "<h2>The most confident mistakes</h2>",
        _mistakes(test, names, data, preparation),
        "<h2>Recall by class</h2>",
        _recalls(test, names),
    ]
    (folder / FILE).write_text("\n".join(parts) + "\n", encoding="utf-8")


def _text(name: str) -> str:
    # `bdi` keeps a name that is written right to left from reordering its neighbours.
    return f"<bdi>{html.escape(printable(name))}</bdi>"


def _figure(content: bytes, kind: str, description: str, caption: str) -> str:
    source = f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
    image = f'<img src="{source}" alt="{description}">'
    return f"<figure>{image}<figcaption>{caption}</figcaption></figure>"


def _tiles(figures: Iterable[str], classes: str = "tiles") -> str:
    return f'<div class="{classes}">{"".join(figures)}</div>'


def _charts(folder: Path, test: Answers) -> Iterable[str]:
    for phase, title in (("head", "The head alone"), ("finetuning", "Fine-tuning")):
        if log := read_log(folder / phase):
            for measure in ("accuracy", "loss"):
                chart = charts.training_chart(log, measure)
                yield _figure(chart, "svg+xml", "A line chart", f"{title}: {measure}")
    caption = "Accuracy of the surest answers"
    yield _figure(charts.confidence_chart(test), "svg+xml", "A line chart", caption)


def _confusions(test: Answers, names: list[str]) -> str:
    wrong = ~test.is_right
    pairs = collections.Counter(zip(test.labels[wrong], test.predicted[wrong], strict=True))
    recalls = test.recalls()
    rows = "".join(
        f"<tr><td>{count:,} of {recalls[label][1]:,}<td>{names[label]}<td>{names[predicted]}"
        for (label, predicted), count in pairs.most_common(MOST_CONFUSIONS)
    )
    return (
        f"<table><tr><th>Images<th>Labelled<th>Taken for{rows}</table>" if rows else "<p>None.</p>"
    )


def _mistakes(test: Answers, names: list[str], data: ImageSet, preparation: Preparation) -> str:
    figures = []
    order = np.argsort(-test.confidence, kind="stable")
    for index in order[~test.is_right[order]][:MOST_MISTAKES]:
        path, file = data.splits["test"][index].path, io.BytesIO()
        Image.fromarray(read_image(path, PICTURE_SIZE, "pad", preparation.levels)).save(
            file, "jpeg"
        )
        caption = (
            f"Labelled <b>{names[test.labels[index]]}</b><br>"
            f"Taken for <b>{names[test.predicted[index]]}</b>, {test.confidence[index]:.0%}<br>"
            f"<small>{_text(str(path))}</small>"
        )
        figures.append(_figure(file.getvalue(), "jpeg", "A test image", caption))
    return f"<p>These are often wrong labels.</p>{_tiles(figures)}" if figures else "<p>None.</p>"


def _recalls(test: Answers, names: list[str]) -> str:
    worst_first = sorted(test.recalls().items(), key=lambda item: item[1][0] / item[1][1])
    rows = "".join(
        f'<li>{names[label]}<progress value="{right}" max="{count}"></progress>'
        f"<span>{right / count:.1%}</span><small>{right}/{count}</small>"
        for label, (right, count) in worst_first
    )
    return (
        f"<p>The share of each class's test images that is right, worst first.</p><ul>{rows}</ul>"
    )
