"""Pictures of what the regularizers do. They need the `plots` extra."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
from matplotlib.figure import Figure

from keras_fc.data.task import Task
from keras_fc.diagnostics import Probe, check_samples, class_shares
from keras_fc.extraction import feature_extractor
from keras_fc.features.outputs import ClassifierOutput

Histories = Mapping[str, keras.callbacks.History | Mapping[str, Sequence[float]]]

_MOST_TICKS = 25


def mean_softmax(
    models: Mapping[str, keras.Model],
    x: Any,
    y: Any,
    classes: Sequence[int] = (0, 1),
    class_names: Sequence[str] | None = None,
    output: str | int | None = None,
) -> Figure:
    """Draws each model's mean prediction for the samples of `classes`, on a log scale.

    This is Figure 1 of Li and Maki: a regularized model keeps some probability on similar classes.
    `output` names the classifier's output, where there are several.
    """
    check_samples(x, y)
    figure, panels = _panels(len(models), sharey=True)
    for axes, (title, model) in zip(panels, models.items(), strict=True):
        probe = Probe(model, output=output)
        names = _names(class_names, probe.num_classes)
        predictions = np.exp(probe.predict(x, verbose=0)["log_probabilities"], dtype="float64")
        means = _class_means(predictions, class_shares(y, len(names), probe.space), classes)
        lines = [axes.semilogy(mean, marker="o")[0] for mean in means]
        _legend(axes, lines, [names[index] for index in classes], title="True class")
        _class_ticks(axes.xaxis, names)
        axes.set_title(title, parse_math=False)
        axes.set_xlabel("Predicted class")
    panels[0].set_ylabel("Mean probability")
    return figure


def training(histories: Histories) -> Figure:
    """Draws accuracy, cross-entropy and the head's gradient by epoch: Li and Maki's Figure 2.

    Each run needs validation data, the metric `"accuracy"` and the `Diagnostics` callback.
    """
    figure, panels = _panels(3)
    _curves(panels[0], histories, "Validation accuracy", "val_accuracy")
    _curves(panels[1], histories, "Training cross-entropy", "task_loss", "loss")
    _curves(panels[2], histories, "Gradient of the head", "head_gradient")
    for axes in panels[1:]:
        axes.set_yscale("log")
    return figure


def sparsity(histories: Histories, prefixes: Sequence[str] = ("",)) -> Figure:
    """Draws the share of zeros by epoch, for each `Diagnostics` prefix: Li and Maki's Figure 3."""
    figure, panels = _panels(len(prefixes))
    for axes, prefix in zip(panels, prefixes, strict=True):
        title = f"Share of zeros in {prefix.rstrip('_') or 'the feature'}"
        _curves(axes, histories, title, f"{prefix}feature_sparsity")
    return figure


def codes(
    model: keras.Model,
    x: Any,
    y: Any,
    class_names: Sequence[str] | None = None,
    layer: str | None = None,
) -> Figure:
    """Draws each class's mean of `A x`. Class-specific units show as blocks on the diagonal."""
    check_samples(x, y)
    extractor = feature_extractor(model, layer)
    if extractor.mapping is None:
        raise ValueError(f"`model` must use label consistency. Received: model {model.name!r}")
    names = _names(class_names, extractor.mapping.num_classes)
    output = ClassifierOutput.of(extractor.model, getattr(model, "classifier_output", None))
    shares = class_shares(y, len(names), Task(output, model.loss).space)
    means = _class_means(extractor.predict(x, verbose=0), shares, range(len(names)))
    figure, (axes,) = _panels(1, width=7)
    figure.colorbar(axes.imshow(means, aspect="auto", interpolation="nearest"), label="Mean of A x")
    _class_ticks(axes.yaxis, names)
    axes.set(xlabel="Unit", ylabel="True class")
    return figure


def _panels(count: int, width: float = 4.2, **options: Any) -> tuple[Figure, Any]:
    if not count:
        raise ValueError("A plot needs at least one model or prefix. Received: none")
    figure = Figure(figsize=(width * count, 3.4), layout="constrained")
    return figure, figure.subplots(1, count, squeeze=False, **options)[0]


def _curves(axes: Any, histories: Histories, title: str, *keys: str) -> None:
    """Draws the first of `keys` that each history has."""
    lines = []
    for name, history in histories.items():
        logs = history if isinstance(history, Mapping) else history.history
        values = next((logs[key] for key in keys if key in logs), None)
        if values is None:
            raise ValueError(f"The run {name!r} must log {keys[-1]!r}. Received: {list(logs)}")
        lines += axes.plot(np.arange(1, len(values) + 1), values, marker=".")
    _legend(axes, lines, list(histories))
    axes.set_title(title, parse_math=False)
    axes.set_xlabel("Epoch")
    axes.xaxis.get_major_locator().set_params(integer=True)


def _class_means(values: np.ndarray, shares: np.ndarray, classes: Sequence[int]) -> np.ndarray:
    counts = shares.sum(axis=0)
    if absent := [c for c in classes if c not in range(len(counts)) or not counts[c]]:
        raise ValueError(f"`y` must hold each class that is drawn. Received: none of {absent}")
    return (shares.T @ values)[list(classes)] / counts[list(classes), None]


def _names(class_names: Sequence[str] | None, count: int) -> list[str]:
    names = [str(name) for name in (range(count) if class_names is None else class_names)]
    if len(names) != count:
        raise ValueError(f"`class_names` must name {count} classes. Received: {len(names)} names")
    return names


def _class_ticks(axis: Any, names: Sequence[str]) -> None:
    every = -(-len(names) // _MOST_TICKS)
    is_crowded = axis.axis_name == "x" and sum(map(len, names[::every])) > 30
    positions = range(0, len(names), every)
    axis.set_ticks(positions, names[::every], parse_math=False, rotation=90 * is_crowded)


def _legend(axes: Any, lines: Sequence[Any], names: Sequence[str], **options: Any) -> None:
    # Matplotlib would hide a name that starts with "_", and read "$" as maths.
    legend = axes.legend(lines, ["name"] * len(names), **options)
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=name, parse_math=False)
