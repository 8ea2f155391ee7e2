"""The default feature of each Keras Applications family."""

import keras
import numpy as np
import oracle
import pytest
from support import numpy

import keras_fc

pytestmark = pytest.mark.slow


def network(name, size=32):
    make = getattr(keras.applications, name)
    return make(weights=None, input_shape=(size, size, 3), classes=5)


def penalty(model, x):
    model(x, labels=np.zeros(len(x)))
    (loss,) = model.losses
    return numpy(loss)


@pytest.fixture
def images():
    return np.random.default_rng(0).uniform(-128, 128, (2, 32, 32, 3)).astype("float32")


def test_vgg16_is_contracted_before_the_relu_of_fc2(images):
    vgg = network("VGG16")
    kernel, bias = vgg.get_layer("fc2").get_weights()
    z = numpy(keras.Model(vgg.input, vgg.get_layer("fc1").output)(images)) @ kernel + bias
    expected = oracle.contraction(z, 0.01)
    assert expected > 1.5 * oracle.contraction(np.maximum(z, 0), 0.01)
    for layer in ("fc2", None):
        model = keras_fc.regularize(vgg, contraction=0.01, layer=layer)
        assert penalty(model, images) == pytest.approx(expected, rel=1e-4)
    assert keras_fc.feature_extractor(keras_fc.regularize(vgg)).mapping.kernel.shape == (4096, 5)


def test_resnet50_is_contracted_at_avg_pool_and_shares_its_weights(images):
    resnet = network("ResNet50")
    config = resnet.to_json()
    z = numpy(keras.Model(resnet.input, resnet.get_layer("avg_pool").output)(images))
    model = keras_fc.regularize(resnet, contraction=0.001)
    assert penalty(model, images) == pytest.approx(oracle.contraction(z, 0.001), rel=1e-4)
    assert list(map(id, model.trainable_weights)) == list(map(id, resnet.trainable_weights))
    assert resnet.to_json() == config


@pytest.mark.parametrize(
    ("name", "layer_type", "width"),
    [
        ("MobileNet", keras.layers.GlobalAveragePooling2D, 1024),
        ("MobileNetV3Small", keras.layers.Activation, 1024),
        ("EfficientNetB0", keras.layers.GlobalAveragePooling2D, 1280),
        ("ConvNeXtTiny", keras.layers.LayerNormalization, 768),
        ("DenseNet121", keras.layers.GlobalAveragePooling2D, 1024),
    ],
)
def test_the_feature_is_the_input_of_the_head(name, layer_type, width):
    net = network(name)
    extractor = keras_fc.feature_extractor(keras_fc.regularize(net))
    assert (
        extractor.feature.layer
        is [x for x in net.layers if isinstance(x, layer_type)][
            -2 if name == "MobileNetV3Small" else -1
        ]
    )
    assert (extractor.mapping.num_classes, extractor.mapping.kernel.shape) == (5, (width, 5))
