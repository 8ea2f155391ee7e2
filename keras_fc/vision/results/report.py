"""report.html and suspects.csv: what to do next, and how good a classifier is."""

import collections
from collections.abc import Iterator
from pathlib import Path

from keras_fc.vision.results import charts, pages
from keras_fc.vision.results.findings import Findings, some_of
from keras_fc.vision.results.pages import text
from keras_fc.vision.results.run_folder import REPORT_FILE, SUSPECTS_FILE
from keras_fc.vision.results.spreadsheets import write_row
from keras_fc.vision.training.schedule import Log

MOST_CONFUSIONS = 10
# A class needs more photos if it has fewer than these, or a lower recall.
FEW_PHOTOS, LOW_RECALL = 5, 0.8


def write(folder: Path, findings: Findings, notes: list[str], logs: dict[str, Log]) -> None:
    """Writes both files. `logs` are those of the training that the model has kept, by title."""
    names = findings.data.class_names
    with open(
        folder / SUSPECTS_FILE, "w", encoding="utf-8", errors="surrogateescape", newline=""
    ) as file:
        write_row(file, ["path", "class", "suggested", "probability"])
        for sample, label, probability in findings.suspects():
            write_row(file, [sample.path, names[sample.label], names[label], probability])
    sections = {
        "Files in two classes": _files_in_two_classes(findings),
        "Likely wrong labels": _suspects(findings),
        "The commonest confusions": _confusions(findings),
        "Recall by class": _recalls(findings),
        "Curves": _curves(findings, logs),
        "About this run": "".join(f"<p><small>{text(note)}</small></p>" for note in notes),
    }
    parts = [
        "<h1>What to do next</h1>",
        f"<ol>{''.join(f'<li>{step}' for step in _next_steps(findings))}</ol>",
        f"<h2>{findings.headline()}</h2>",
        *(f"<p>{text(line)}</p>" for line in findings.details()),
        *(f"<h2>{title}</h2>{content}" for title, content in sections.items() if content),
    ]
    pages.write(folder / REPORT_FILE, "Fine-tuning report", parts)


def _next_steps(findings: Findings) -> Iterator[str]:
    names, steps = findings.data.class_names, []
    if count := len(findings.in_two_classes()):
        steps.append(f"<b>Choose one class</b> for each file that stands in two ({count:,}).")
    if count := findings.figures["suspects"]:
        steps.append(
            f"<b>Check the likely wrong labels</b> below ({count:,}), and fix any that are wrong. "
            f"{SUSPECTS_FILE} lists them all."
        )
    if count := findings.figures["leaked"]:
        steps.append(f"<b>Move the leaked photos</b> ({count:,}) to your training split.")
    photos = collections.Counter(sample.label for sample in findings.data.splits["train"])
    recalls = {label: right / count for label, (right, count) in findings.test.recalls().items()}
    weak = [c for c in photos if photos[c] < FEW_PHOTOS or recalls.get(c, 1) < LOW_RECALL]
    weak.sort(key=lambda label: (recalls.get(label, 0), photos[label]))
    if weak:
        steps.append(
            f"<b>Add photos</b> of {text(some_of([names[label] for label in weak]))}: "
            "there are few, or they are often missed."
        )
    yield from steps
    if steps:
        yield "<b>Repeat the command</b> to update the model."
    yield (
        "<b>Classify new photos</b> with <code>keras-fc predict</code>. Its <code>--report</code> "
        "shows the unknown and the least sure first: those are the ones to label next."
    )


def _files_in_two_classes(findings: Findings) -> str:
    names, photos = findings.data.class_names, []
    for first, *others in findings.in_two_classes():
        caption = " and ".join(f"<b>{text(names[x.label])}</b>" for x in (first, *others))
        photos.append((first.path, caption + "".join(map(_path_line, (x.path for x in others)))))
    return pages.gallery(photos, findings.data.levels()) if photos else ""


def _path_line(path: Path) -> str:
    return f"<br><small>{text(path)}</small>"


def _suspects(findings: Findings) -> str:
    names = [f"<b>{text(name)}</b>" for name in findings.data.class_names]
    photos = [
        (sample.path, f"Labelled {names[sample.label]}<br>Looks like {names[label]}, {chance:.0%}")
        for sample, label, chance in findings.suspects()
    ]
    lead = "<p>The likeliest come first. Where a label is right, the model was mistaken.</p>"
    return lead + pages.gallery(photos, findings.data.levels()) if photos else ""


def _confusions(findings: Findings) -> str:
    names, test = list(map(text, findings.data.class_names)), findings.test
    wrong, recalls = ~test.is_right, test.recalls()
    pairs = collections.Counter(zip(test.labels[wrong], test.predicted[wrong], strict=True))
    rows = "".join(
        f"<tr><td>{count:,} of {recalls[label][1]:,}<td>{names[label]}<td>{names[predicted]}"
        for (label, predicted), count in pairs.most_common(MOST_CONFUSIONS)
        if count > 1
    )
    return rows and f"<table><tr><th>Photos<th>Labelled<th>Taken for{rows}</table>"


def _recalls(findings: Findings) -> str:
    names = findings.data.class_names
    worst_first = sorted(findings.test.recalls().items(), key=lambda item: item[1][0] / item[1][1])
    rows = "".join(
        f'<li>{text(names[label])}<progress value="{right}" max="{count}"></progress>'
        f"<span>{right / count:.1%}</span><small>{right}/{count}</small>"
        for label, (right, count) in worst_first
    )
    return rows and f"<p>The share of each class that is right, worst first.</p><ul>{rows}</ul>"


def _curves(findings: Findings, logs: dict[str, Log]) -> str:
    drawn = {
        f"{title}: {measure}": charts.training_chart(log, measure)
        for title, log in logs.items()
        for measure in ("accuracy", "loss")
        if log
    }
    if not findings.test.is_right.all():
        drawn["Accuracy of the surest predictions"] = charts.confidence_chart(findings.test)
    figures = [pages.figure(svg, "svg+xml", "A line chart", name) for name, svg in drawn.items()]
    return f'<div class="charts">{"".join(figures)}</div>' if figures else ""
