"""Under ordinary habits the recipe is no worse than the plain model, and training still teaches."""

import contextlib

import keras
import numpy as np
import pytest
import support
from keras import layers

import keras_fc

WIDTH = 16


def samples(count, classes, seed, gap=2.5):
    rng = np.random.default_rng(seed)
    y = rng.permutation(np.arange(count) % classes)
    return np.float32(rng.normal(size=(count, WIDTH)) + gap * np.eye(WIDTH)[y]), y


def mirrored(x, y):
    """The same classes, as only training can teach them."""
    return x[:, ::-1].copy(), y


def both_ways(x, y):
    return np.concatenate([x, x[:, ::-1]]), np.tile(y, 2)


class RandomMirror(keras.Layer):
    def __init__(self):
        super().__init__()
        self.seeds = keras.random.SeedGenerator(0)

    def call(self, x, training=False):
        if not training:
            return x
        draws = keras.random.uniform((keras.ops.shape(x)[0], 1), seed=self.seeds)
        return keras.ops.where(draws < 0.5, x, keras.ops.flip(x, 1))


class User:
    """Trains a new head on a backbone that has its own weights, as a pretrained one does."""

    def __init__(self, wrap, seed, is_frozen):
        rng = np.random.default_rng(seed)
        self.wrap, self.is_frozen, self.classes = wrap, is_frozen, int(rng.integers(2, 7))
        self.is_adam = rng.random() < 0.5
        self.weights = [rng.normal(0, 0.25, (WIDTH, 48)), rng.normal(0, 0.1, 48)]
        self.train, self.test = (samples(n, self.classes, [seed, n]) for n in (192, 1000))
        keras.utils.set_random_seed(seed)

    def model(self, *first, **head):
        self.backbone = layers.Dense(48, "relu", trainable=not self.is_frozen)
        last = layers.Dense(self.classes, "softmax", **head)
        net = keras.Sequential([keras.Input((WIDTH,)), *first, self.backbone, last])
        self.backbone.set_weights(self.weights)
        return self.compiled(self.wrap(net))

    def compiled(self, model):
        optimizer = keras.optimizers.Adam(0.01) if self.is_adam else keras.optimizers.SGD(0.05, 0.9)
        model.compile(optimizer, "sparse_categorical_crossentropy")
        return model


def fit(model, *data, epochs=12, **options):
    model.fit(*data, epochs=epochs, verbose=0, **options)
    return model


def augmentation_layers(user):
    return fit(user.model(RandomMirror()), *user.train), both_ways(*user.test)


def a_data_set_that_draws_anew(user):
    class Draws(support.Batches):
        def on_epoch_end(self):
            self.batches = [samples(24, user.classes, next(seeds))]

    seeds = iter(range(1000))
    return fit(user.model(), Draws([samples(24, user.classes, 1000)]), epochs=30), user.test


def a_second_fit_on_other_rows(user):
    model = fit(user.model(), *user.train, epochs=2)
    return fit(model, *mirrored(*user.train), epochs=20), mirrored(*user.test)


def a_class_that_validation_hid(user):
    x, y = (part[np.argsort(user.train[1])] for part in user.train)
    model = fit(user.model(), x, y, validation_split=1.1 / user.classes, epochs=2)
    return fit(model, x, y), user.test


def one_sample_a_class(user):
    return fit(user.model(), *samples(user.classes, user.classes, 0, gap=4)), user.test


def rows_that_are_near_copies(user):
    x, y = (np.repeat(part[:32], 6, axis=0) for part in user.train)
    noise = np.random.default_rng(0).normal(0, 0.03, x.shape)
    return fit(user.model(), np.float32(x + noise), y, epochs=6), user.test


def thawing_for_a_second_fit(user):
    model = fit(user.model(), *user.train, epochs=3)
    user.backbone.trainable = True
    return fit(user.compiled(model), *user.train, epochs=6), user.test


def an_interrupted_fit(user):
    def interrupt(batch, logs):
        if next(steps) == 15:
            raise KeyboardInterrupt

    model, steps = user.model(), iter(range(100))
    with contextlib.suppress(KeyboardInterrupt):
        fit(model, *user.train, callbacks=[keras.callbacks.LambdaCallback(on_batch_end=interrupt)])
    for _ in range(4):
        fit(model, *user.train, epochs=1)
    return model, user.test


def train_on_batch_after_fit(user):
    model = fit(user.model(), *user.train, epochs=1)
    for batch in support.batches(*mirrored(*user.train), 32) * 40:
        model.train_on_batch(*batch)
    return model, mirrored(*user.test)


def callbacks_that_watch_validation(user):
    callbacks = [
        keras.callbacks.ReduceLROnPlateau(patience=2),
        keras.callbacks.EarlyStopping(patience=4, restore_best_weights=True),
    ]
    validation = both_ways(*samples(128, user.classes, 0))
    model = fit(
        user.model(RandomMirror()), *user.train, validation_data=validation, callbacks=callbacks
    )
    return model, both_ways(*user.test)


def a_penalty_on_the_head(user):
    return fit(user.model(kernel_regularizer=keras.regularizers.L2(0.1)), *user.train), user.test


HABITS = [
    augmentation_layers,
    a_data_set_that_draws_anew,
    a_second_fit_on_other_rows,
    a_class_that_validation_hid,
    one_sample_a_class,
    rows_that_are_near_copies,
    thawing_for_a_second_fit,
    an_interrupted_fit,
    train_on_batch_after_fit,
    callbacks_that_watch_validation,
    a_penalty_on_the_head,
]


def scores(habit, wrap, seed, is_frozen):
    """Returns the test error, and the loss with the user's own penalties."""
    model, (x, y) = habit(User(wrap, seed, is_frozen))
    chances = support.numpy(model(x))
    loss = -np.log(np.maximum(chances[np.arange(len(y)), y], 1e-7)).mean()
    penalty = sum(float(support.numpy(value)) for value in model.layers[-1].losses)
    return np.mean(chances.argmax(axis=1) != y), loss + penalty


@pytest.mark.parametrize("is_frozen", [True, False], ids=["frozen", "thawed"])
@pytest.mark.parametrize("habit", HABITS, ids=lambda habit: habit.__name__)
def test_no_worse_than_the_plain_model(habit, is_frozen):
    first = 2 * HABITS.index(habit) + is_frozen
    # On 32 distinct samples, the plain model's own loss varies by a fifth with its start.
    seeds = range(first, first + (3 if habit is rows_that_are_near_copies else 1))
    (plain_error, plain_loss), (error, loss) = (
        np.mean([scores(habit, wrap, seed, is_frozen) for seed in seeds], axis=0)
        for wrap in (lambda net: net, keras_fc.regularize)
    )
    assert error < plain_error + 0.04
    assert loss < 1.15 * plain_loss + 0.05
