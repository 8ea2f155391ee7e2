"""The rule of docs/recipe.md in plain NumPy. Gradients come from finite differences."""

from dataclasses import dataclass

import numpy as np
import oracle

MAX_STRENGTH, MAX_GRADIENT, RIDGE, MOMENTUM, NOISE = 30, 1.5, 2e-4, 0.9, 0.4


@dataclass
class State:
    a: np.ndarray
    error: float = 0.0
    variance: float = 0.0
    counts: np.ndarray | float = 0.0
    seen: float = 0.0


def standardized(h, q, weights):
    h = h - np.average(h, axis=0, weights=weights)
    spread = np.sqrt(mean_square_norm(h, weights))
    return h / spread, q - np.average(q, axis=0, weights=weights), spread


def mean_square_norm(rows, weights):
    return np.average([row @ row for row in rows], weights=weights)


def error_of(a, h, q, weights):
    x, q, _ = standardized(h, q, weights)
    return mean_square_norm(q - x @ a, weights)


def gradient_of(function, point):
    steps = 1e-6 * np.eye(point.size).reshape(-1, *point.shape)
    slopes = [(function(point + step) - function(point - step)) / 2e-6 for step in steps]
    return np.reshape(slopes, point.shape)


def next_state(state, h, q, weights):
    x, codes, _ = standardized(h, q, weights)

    def objective(a):
        return error_of(a, h, q, weights) + RIDGE * np.sum(a**2)

    def damped(length):
        step = -length * slope
        return objective(state.a + step) + np.sum(step**2) * weights @ weights / weights.sum() ** 2

    slope = gradient_of(objective, state.a)
    square, linear, _ = np.polyfit([-1, 0, 1], [damped(t) for t in (-1, 0, 1)], 2)
    return State(
        state.a + slope * linear / (2 * square),
        MOMENTUM * state.error + (1 - MOMENTUM) * error_of(state.a, h, q, weights),
        MOMENTUM * state.variance + (1 - MOMENTUM) * mean_square_norm(codes, weights),
        state.counts + weights @ q,
        state.seen + len(q),
    )


def noise_factors(state, samples, units):
    steps, starts = np.random.RandomState(0).random((2, units))
    explained = max(0, 1 - state.error / state.variance) if state.variance else 0
    draws = [((state.seen + n) * steps + starts) % 1 - 0.5 for n in range(samples)]
    return 1 + NOISE * explained * np.sqrt(12) * np.array(draws)


def replica_step(net, state, x, y, sample_weight=None, ignore_class=None, most=MAX_STRENGTH):
    """Returns the gradients, the logs and the next state, for `oracle.two_layer_net`."""
    factors = noise_factors(state, len(x), len(net["b1"]))
    options = {"sample_weight": sample_weight, "ignore_class": ignore_class, "factors": factors}
    task = oracle.two_layer_net(net, x, y, **options)
    labelled = [n for n, label in enumerate(y) if ignore_class is None or label != ignore_class]
    weights = np.ones(len(x)) if sample_weight is None else sample_weight.astype("float64")
    x, y, weights = x[labelled].astype("float64"), y[labelled], weights[labelled]
    factors = factors[labelled]
    h = np.maximum((x @ net["w1"] + net["b1"]) * factors, 0)
    q = np.array([oracle.probabilities(label, len(net["b2"])) for label in y])

    after = next_state(state, h, q, weights)
    scaled, codes, spread = standardized(h, q, weights)
    pulls = [
        2 * state.a @ (c - row @ state.a) / spread for row, c in zip(scaled, codes, strict=True)
    ]
    explained = max(0, 1 - after.error / after.variance)
    strength = most * explained
    if strength * (pull := np.sqrt(mean_square_norm(pulls, weights))) > MAX_GRADIENT:
        strength = MAX_GRADIENT / pull
    strength *= explained**2 * after.counts[after.counts > 0].min() / after.counts.max()

    def loss(feature):
        return strength * weights.mean() * error_of(state.a, feature, q, weights)

    dz = gradient_of(loss, h) * (h > 0) * factors
    task.gradients["w1"] += x.T @ dz
    task.gradients["b1"] += dz.sum(axis=0)
    logs = {
        "loss": task.losses["task_loss"] + loss(h),
        "task_loss": task.losses["task_loss"],
        "consistency_loss": loss(h),
        "consistency_strength": strength,
    }
    return task.gradients, logs, after


def sgd(weights, batches, replicas=1, own_state_of=None, learning_rate=0.125, **settings):
    """Returns the weights after a step on each batch, and the mean logs of equal batches.

    Replicas average their states, unless `own_state_of` names the one to report.
    """
    net = {name: value.astype("float64") for name, value in weights.items()}
    states, history = [State(net.pop("a"))] * replicas, []
    for batch in batches:
        shards = zip(*(np.split(part, replicas) for part in batch), strict=True)
        steps = [
            replica_step(net, s, *shard, **settings)
            for s, shard in zip(states, shards, strict=True)
        ]
        gradients, logs, states = zip(*steps, strict=True)
        net = {k: w - learning_rate * np.mean([g[k] for g in gradients], 0) for k, w in net.items()}
        if own_state_of is None:
            means = {k: np.mean([vars(s)[k] for s in states], axis=0) for k in vars(states[0])}
            states = [State(**means)] * replicas
        history += logs
    logs = {name: np.mean([step[name] for step in history]) for name in history[0]}
    return {**net, "a": states[own_state_of or 0].a}, logs
