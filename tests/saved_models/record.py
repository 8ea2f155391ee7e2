"""Saves small trained models as the record of a format. Run once a format, and never again."""

import json
import sys
from pathlib import Path

import keras
import support
from test_regularize import Subclassed, built, chain, fc, head

import keras_fc

MODELS = {
    "layers": lambda: keras_fc.RegularizedModel(support.net_with_layers()),
    "nested": lambda: keras_fc.regularize(
        chain(chain(fc(), name="backbone"), head()),
        contraction={"fc": 0.7, "head": 0.1},
        consistency=keras_fc.LabelConsistent(3, 0.2, units=[1, 3, 2]),
    ),
    "subclassed": lambda: keras_fc.regularize(built(Subclassed()), consistency=0.05),
    "recipe": lambda: keras_fc.regularize(support.with_recipe().model),
    "lcnn1": lambda: keras_fc.regularize(
        support.plain_net(), consistency=0.05, stop_task_gradient=True
    ),
}

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(exist_ok=True)
    x, y = support.data()
    for name in sys.argv[2:] or MODELS:
        model = support.compiled(MODELS[name](), optimizer=keras.optimizers.Adam(0.05))
        support.fit(model, x, y, epochs=2)
        model.set_strengths(consistency=0.3)
        path = folder / f"{name}-{support.BACKEND}-keras{keras.version()}.keras"
        model.save(path)
        record = {"strengths": model.get_strengths(), "losses": support.fit(model, x, y, epochs=3)}
        path.with_suffix(".json").write_text(json.dumps(record, indent=1) + "\n")
