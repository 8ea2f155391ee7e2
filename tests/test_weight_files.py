"""Weight files go both ways between a regularized model and the plain network."""

import keras
import numpy as np
import pytest
from keras import layers
from networks import METHODS, NETWORKS, X, Y, body, functional
from support import compiled, fit

import keras_fc

pytestmark = [pytest.mark.release, pytest.mark.filterwarnings("ignore:Skipping variable loading")]

SAVERS = {
    "a.weights.h5": lambda model, path: model.save_weights(path),
    "a.weights.json": lambda model, path: model.save_weights(path, max_shard_size=2e-7),
    "a.keras": lambda model, path: model.save(path),
}


def with_adam(model):
    model = compiled(model, optimizer=keras.optimizers.Adam(0.05))
    model.optimizer.build(model.trainable_variables)
    return model


def values(variables):
    return [keras.ops.convert_to_numpy(variable) for variable in variables]


@pytest.mark.parametrize("kind", NETWORKS)
@pytest.mark.parametrize("method", METHODS)
def test_both_ways_in_each_format(kind, method, tmp_path):
    for name, save in SAVERS.items():
        source, plain, target = (
            METHODS[method](NETWORKS[kind]()),
            NETWORKS[kind](),
            NETWORKS[kind](),
        )
        save(source, tmp_path / name)
        plain.load_weights(tmp_path / name)
        save(plain, tmp_path / f"plain_{name}")
        METHODS[method](target).load_weights(tmp_path / f"plain_{name}")
        for net in (plain, target):
            np.testing.assert_equal(net.get_weights(), source.model.get_weights())


@pytest.mark.parametrize("kind", ["nested", "subclassed"])
@pytest.mark.parametrize("name", SAVERS)
def test_a_wrappers_own_checkpoint_holds_all_of_its_state(kind, name, tmp_path):
    trained, fresh = (with_adam(METHODS["both"](NETWORKS[kind]())) for _ in range(2))
    trained.train_on_batch(X, Y)
    trained.set_strengths(contraction=3.0)
    SAVERS[name](trained, tmp_path / name)
    fresh.load_weights(tmp_path / name)
    for of in (lambda model: model.weights, lambda model: model.optimizer.variables):
        np.testing.assert_equal(values(of(fresh)), values(of(trained)))


def test_the_plain_model_goes_on_with_the_recipes_optimizer(tmp_path):
    model, plain = (
        with_adam(keras_fc.regularize(NETWORKS["sequential"]())),
        NETWORKS["sequential"](),
    )
    fit(model, X, Y)
    model.save_weights(tmp_path / "a.weights.h5")
    with_adam(plain).load_weights(tmp_path / "a.weights.h5")
    np.testing.assert_equal(values(plain.optimizer.variables), values(model.optimizer.variables))


@pytest.mark.filterwarnings("ignore:A total of 1 objects")
def test_keras_loading_options(tmp_path):
    pretrained = functional([*body(), layers.Dense(7, name="head")])
    pretrained.save_weights(tmp_path / "a.weights.h5")
    pretrained.save(tmp_path / "legacy.h5")
    for name, options in [
        ("a.weights.h5", lambda net: {"skip_mismatch": True}),
        ("a.weights.h5", lambda net: {"objects_to_skip": [net.layers[-1]]}),
        ("legacy.h5", lambda net: {"by_name": True, "skip_mismatch": True}),
    ]:
        net = functional([*body(), layers.Dense(3, name="head")])
        head = net.layers[-1].get_weights()
        model = METHODS["both"](net)
        model.load_weights(tmp_path / name, **options(net))
        np.testing.assert_equal(net.get_weights(), pretrained.get_weights()[:-2] + head)
    with pytest.raises(ValueError, match="could not be loaded"):
        model.load_weights(tmp_path / "a.weights.h5")


def test_the_legacy_format_is_refused_before_anything_is_written(tmp_path):
    with pytest.raises(ValueError, match="legacy HDF5.* Received: filepath="):
        keras_fc.regularize(NETWORKS["sequential"]()).save(tmp_path / "a.h5")
    assert list(tmp_path.iterdir()) == []
    with pytest.raises(ValueError, match="legacy HDF5"):
        keras.saving.save_model(keras_fc.regularize(NETWORKS["subclassed"]()), tmp_path / "a.h5")


def test_the_state_tree_has_a_path_for_each_weight():
    net = NETWORKS["functional"]()
    model = with_adam(keras_fc.regularize(net, contraction={"a": 1.0, "b": 2.0}))
    state = model.get_state_tree("numpy_array")
    model.set_strengths(contraction=0.0)
    model.set_state_tree(state)
    assert model.get_strengths() == {"contraction": {"a": 1.0, "b": 2.0}}
