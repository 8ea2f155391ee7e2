"""Trains a model with the installed keras_fc, which must start the back end in the argument."""

import sys
from pathlib import Path

import keras_fc  # Before Keras, so that it chooses the back end.

# isort: split
import keras
import numpy as np

package = Path(keras_fc.__file__).parent
assert package.is_relative_to(sys.prefix), package
assert keras.backend.backend() == sys.argv[1], keras.backend.backend()
assert (package / "py.typed").exists()

keras.utils.set_random_seed(0)
y = np.arange(60) % 3
x = np.eye(3)[y] + np.random.normal(0, 0.1, (60, 3))
net = keras.Sequential([keras.Input((3,)), keras.layers.Dense(16, "relu"), keras.layers.Dense(3)])
model = keras_fc.regularize(net, contraction=0.1, consistency=0.05)
loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
model.compile(keras.optimizers.Adam(0.05), loss)
model.fit(x, y, epochs=10, verbose=0)
assert (model.predict(x, verbose=0).argmax(axis=1) == y).all()
print(f"Trained on {sys.argv[1]} with {package}")
