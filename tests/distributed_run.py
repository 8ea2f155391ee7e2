"""Trains on two devices or as one of two processes, and compares with the one-device oracle."""

import functools
import os
import sys

ENGINE, *ARGUMENTS = sys.argv[1:]
RANK = int(ARGUMENTS[0]) if ARGUMENTS else 0
ADDRESS = f"127.0.0.1:{ARGUMENTS[1]}" if ARGUMENTS else None

# Devices must be set up before Keras touches the back end.
if ENGINE == "mirrored":
    import tensorflow as tf

    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
elif ENGINE == "data_parallel":
    os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2"
elif ENGINE == "jax_processes":
    import jax
    from jaxlib import _jax

    # JAX has no setting for the address of its collectives, and would take the host name's.
    _jax.make_gloo_tcp_collectives = functools.partial(
        _jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
    )
    jax.distributed.initialize(
        ADDRESS, 2, RANK, coordinator_bind_address=ADDRESS, cluster_detection_method="deactivate"
    )
elif ENGINE == "ddp":
    import torch

    torch.distributed.init_process_group("gloo", f"tcp://{ADDRESS}", rank=RANK, world_size=2)

import keras  # noqa: E402
import numpy as np  # noqa: E402
import pytest  # noqa: E402
import recipe_oracle  # noqa: E402
import support  # noqa: E402

import keras_fc  # noqa: E402
from keras_fc.heads.solving import solve_head  # noqa: E402


def seeded(make, *arguments):
    keras.utils.set_random_seed(0)
    return make(*arguments)


def check_fit(make=support.regularized, share=lambda batch: batch):
    x, y = support.data(16)
    steps = support.batches(x, y, 8)
    for interface in support.INTERFACES:
        model = seeded(make, interface)
        expected = support.expected_after(model, steps)
        history = support.fit(model, support.Batches([share(batch) for batch in steps]))
        support.assert_trained_as(model, history, expected)
    with pytest.raises(ValueError, match="Received: label=3"):
        support.fit(model, support.Batches([share((x[:8], np.full(8, 3)))]))
    support.assert_weights(model, expected[0])


def check_recipe(make=support.with_recipe, share=lambda batch: batch, **devices):
    x, y = support.learnable(48)
    steps = support.batches(x, y, 8) * 2
    model = seeded(make)
    weights, logs = recipe_oracle.sgd(support.weights_of(model), steps, **devices)
    history = support.fit(model, support.Batches([share(batch) for batch in steps]))
    support.assert_trained_as(model, history, (weights, logs), atol=2e-5)


def check_solved_head(make=lambda: support.with_recipe(keras_fc.recipe()), share=lambda b: b):
    """Each process must end with the head that all the data gives."""
    x, y = support.learnable(48)
    model = seeded(make)
    model.optimizer.learning_rate = 0.0
    head = model.get_layer("head")
    head.set_weights([support.numpy(head.kernel_initializer((7, 3))), np.zeros(3)])
    kernel, bias = model.get_layer("fc").get_weights()
    solved = solve_head(
        [(np.maximum(x @ kernel + bias, 0), np.eye(3)[y], np.ones(48))], exclusive=True
    )
    support.fit(model, support.Batches([share(batch) for batch in support.batches(x, y, 8)]))
    ours = head.get_weights()[0]
    direction = solved.kernel * np.linalg.norm(ours) / np.linalg.norm(solved.kernel)
    np.testing.assert_allclose(ours, direction, atol=0.01)


def own_half(batch):
    return tuple(part[4 * RANK : 4 * RANK + 4] for part in batch)


def with_synchronized_batch_norm():
    net = support.net_with_layers()
    fc, *rest = net.layers
    norms = [keras.layers.BatchNormalization(synchronized=True) for _ in range(2)]
    net = keras.Sequential([keras.Input((5,)), norms[0], fc, norms[1], *rest])
    return support.compiled(keras_fc.RegularizedModel(net))


def check_mirrored():
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])

    def mirrored(make):
        def in_scope(*arguments):
            with strategy.scope():
                return make(*arguments)

        return in_scope

    check_fit(mirrored(support.regularized))
    check_recipe(mirrored(support.with_recipe), replicas=2)
    check_solved_head(mirrored(lambda: support.with_recipe(keras_fc.recipe())))
    x, y = support.data(16)
    one = seeded(with_synchronized_batch_norm)
    two = seeded(mirrored(with_synchronized_batch_norm))
    two.set_weights(one.get_weights())
    logs = support.fit(one, x, y, batch_size=8)
    assert support.fit(two, x, y, batch_size=8) == {
        name: pytest.approx(value, rel=1e-4) for name, value in logs.items()
    }
    for ours, theirs in zip(one.get_weights(), two.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


if ENGINE == "mirrored":
    check_mirrored()
elif ENGINE == "ddp":
    check_fit(share=own_half)
    check_recipe(share=own_half, replicas=2, own_state_of=RANK)
    check_solved_head(share=own_half)
    torch.distributed.destroy_process_group()
else:
    devices = keras.distribution.list_devices("cpu")
    assert len(devices) == 2
    distribution = keras.distribution.DataParallel(devices=devices, auto_shard_dataset=False)
    keras.distribution.set_distribution(distribution)
    for check in (check_fit, check_recipe, check_solved_head):
        check(share=own_half) if ENGINE == "jax_processes" else check()
print("agrees with one device")
