"""Both losses and their gradients in plain NumPy, one sample at a time, with no keras_fc."""

from dataclasses import dataclass

import numpy as np


def even_blocks(units, classes):
    blocks = [0] * classes
    for unit in range(units):
        blocks[unit % classes] += 1
    return blocks


def probabilities(label, classes):
    label = np.atleast_1d(label).astype("float64")
    if label.size == classes:
        return label
    if classes == 2:
        return np.array([1 - label[0], label[0]])
    return np.eye(classes)[int(label[0])]


def code(label, blocks):
    shares = probabilities(label, len(blocks))
    return np.array(
        [share for share, size in zip(shares, blocks, strict=True) for _ in range(size)]
    )


def consistency(x, kernel, labels, blocks, strength):
    errors = [
        np.sum((code(label, blocks) - row.ravel().astype("float64") @ kernel) ** 2)
        for row, label in zip(x, labels, strict=True)
    ]
    return strength * np.mean(errors)


def contraction(z, strength):
    """Equations 3 and 5."""
    z = np.asarray(z, "float64")
    eta = strength / (2 * len(z) * z[0].size)
    return sum(eta * np.sum(row**2) for row in z)


@dataclass
class Result:
    losses: dict
    gradients: dict


def two_layer_net(
    weights,
    x,
    y,
    eta_c=0.0,
    alpha=0.0,
    sample_weight=None,
    ignore_class=None,
    lcnn_1=False,
    factors=None,
):
    """x → Dense → z → ReLU → h → Dense → softmax, with z contracted and h label-consistent."""
    weights = {name: value.astype("float64") for name, value in weights.items()}
    w1, b1, w2, b2 = (weights[name] for name in ("w1", "b1", "w2", "b2"))
    classes = len(b2)
    gradients = {name: np.zeros_like(value) for name, value in weights.items()}
    losses = {"task_loss": 0.0, "contraction_loss": 0.0, "consistency_loss": 0.0}
    labelled = [ignore_class is None or label != ignore_class for label in y]
    eta = eta_c / (2 * len(x) * len(b1))  # Equation 5.

    for n, row in enumerate(x.astype("float64")):
        z = row @ w1 + b1
        factor = 1 if factors is None else factors[n]
        h = np.maximum(z * factor, 0)
        losses["contraction_loss"] += eta * z @ z  # Equation 3.
        dz = 2 * eta * z
        if labelled[n]:
            share = (1.0 if sample_weight is None else sample_weight[n]) / sum(labelled)
            target = probabilities(y[n], classes)
            logits = h @ w2 + b2
            softmax = np.exp(logits) / np.exp(logits).sum()
            losses["task_loss"] -= share * target @ np.log(softmax)  # Equation 1.
            dlogits = share * (softmax * target.sum() - target)  # Equation 2.
            gradients["w2"] += np.outer(h, dlogits)
            gradients["b2"] += dlogits
            dh = np.zeros_like(h) if lcnn_1 else w2 @ dlogits
            if "a" in weights:
                error = h @ weights["a"] - code(y[n], even_blocks(weights["a"].shape[1], classes))
                losses["consistency_loss"] += share * alpha * error @ error
                gradients["a"] += 2 * share * alpha * np.outer(h, error)
                dh += 2 * share * alpha * weights["a"] @ error
            dz += dh * (h > 0) * factor
        gradients["w1"] += np.outer(row, dz)
        gradients["b1"] += dz
    losses["loss"] = sum(losses.values())  # Equation 4.
    return Result(losses, gradients)


def sgd(weights, batches, learning_rate, **settings):
    """Returns the weights after a step on each batch, and the losses as Keras averages them."""
    totals, samples = {}, 0
    for x, y, *sample_weight in batches:
        result = two_layer_net(
            weights, x, y, sample_weight=next(iter(sample_weight), None), **settings
        )
        weights = {name: w - learning_rate * result.gradients[name] for name, w in weights.items()}
        samples += len(x)
        for name, loss in result.losses.items():
            totals[name] = totals.get(name, 0.0) + len(x) * loss
    return weights, {name: total / samples for name, total in totals.items()}
