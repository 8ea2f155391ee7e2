"""Saves small trained models as the record of a format. Run once a format, and never again."""

import json
import sys
from pathlib import Path

import keras
import support
from keras import layers
from test_regularize import Subclassed, built, chain, fc, head

import keras_fc
from keras_fc import parts


def consistency(strength=0.05, **options):
    return keras_fc.LabelConsistent(3, strength, kernel_initializer="glorot_uniform", **options)


def with_layers():
    drop_in = layers.Dense(7, activity_regularizer=keras_fc.FeatureContraction(0.7), name="fc")
    steps = [drop_in, layers.ReLU(), consistency(0.2, name="code"), head()]
    return keras_fc.RegularizedModel(keras.Sequential([keras.Input((5,)), *steps]))


def square():
    """Has a model of its own class inside, whose weights would fit at either depth."""
    inner = keras.Sequential([layers.Dense(5, "tanh"), layers.Dense(5, "tanh")])
    net = keras.Sequential([keras.Input((5,)), layers.Dense(5, "tanh"), inner, layers.Dense(3)])
    return keras_fc.regularize(net, consistency=consistency())


def recipe_of_format_2():
    part = parts.AdaptiveConsistency(
        30, None, 1.5, gate=0, balanced=False, ridge=2e-4, momentum=0.9
    )
    return keras_fc.regularize(support.plain_net(), parts=[part])


def recipe_of_format_4():
    consistency = parts.AdaptiveConsistency(30, None, 1.5, 2, True, 2e-4, 0.9)
    chosen = [parts.SolvedHead(6.0, 1.5, 0.2, 0, 0), consistency, parts.Noise(0.4, 2)]
    return keras_fc.regularize(support.plain_net(), parts=chosen)


def recipe_of_format_5():
    """Fine-tunes a network whose weights look trained, so that every part acts."""
    chosen = [
        parts.SolvedHead(6.0, 1.5, 0.2, 0.25, 30),
        parts.AdaptiveContraction(3.0, 0.1, 0.007, 0.1),
        parts.AdaptiveConsistency(30, None, 1.5, 2, True, 2e-4, 0.9),
        parts.Noise(0.4, 2),
    ]
    net = support.plain_net()
    support.compiled(net, optimizer=keras.optimizers.Adam(0.1)).fit(
        *support.data(), epochs=9, verbose=0
    )
    return keras_fc.regularize(keras_fc.strip(net), parts=chosen)


# A name stands for one model for ever, so none of these may rest on a default.
MODELS = {
    "layers": with_layers,
    "nested": lambda: keras_fc.regularize(
        chain(chain(fc(), name="backbone"), head()),
        contraction={"fc": 0.7, "head": 0.1},
        consistency=consistency(0.2, units=[1, 3, 2]),
    ),
    "subclassed": lambda: keras_fc.regularize(built(Subclassed()), consistency=consistency()),
    "square": square,
    "shared": lambda: keras_fc.regularize(
        support.plain_net(), contraction=0.7, consistency=consistency()
    ),
    "recipe": recipe_of_format_2,
    "parts": recipe_of_format_4,
    "finetuning": recipe_of_format_5,
    "scaled": lambda: keras_fc.regularize(
        chain(layers.Rescaling(9.0), fc(), head()),
        contraction=0.1,
        consistency=keras_fc.LabelConsistent(3, 0.05, kernel_initializer=None),
    ),
    "lcnn1": lambda: keras_fc.regularize(
        support.plain_net(), consistency=consistency(stop_task_gradient=True)
    ),
}

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(exist_ok=True)
    x, y = support.data()
    for name in sys.argv[2:]:
        model = support.compiled(MODELS[name](), optimizer=keras.optimizers.Adam(0.05))
        support.fit(model, x, y, epochs=2)
        model.set_strengths(consistency=0.3)
        path = folder / f"{name}-{support.BACKEND}-keras{keras.version()}.keras"
        model.save(path)
        model.save_weights(path.with_suffix(".weights.h5"))
        record = {"strengths": model.get_strengths(), "losses": support.fit(model, x, y, epochs=3)}
        path.with_suffix(".json").write_text(json.dumps(record, indent=1) + "\n")
