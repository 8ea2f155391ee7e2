"""Heads that are combined, and the threshold for unknown photos, on made-up features."""

import numpy as np
import pytest

from keras_fc.vision.results.known import FALSE_ALARMS, KnownPhotos
from keras_fc.vision.training import heads
from keras_fc.vision.training.heads import LinearHead


def blobs(count, seed, gap=1.5):
    """Two independent views of four classes. Exact logits are `gap` times the values."""
    labels = np.arange(count) % 4
    noise = np.random.default_rng(seed).normal(size=(count, 8))
    return np.float32(noise + gap * np.tile(np.eye(4), 2)[labels]), labels


def exact(factor):
    return LinearHead(np.float32(factor * 1.5 * np.eye(4)), np.zeros(4, "float32"))


def test_heads_side_by_side_are_weighted_to_be_calibrated():
    head = heads.side_by_side([exact(3), exact(0.5)], *blobs(2000, 0))
    np.testing.assert_allclose(head.kernel, np.tile(exact(1).kernel, (2, 1)), atol=0.15)


def test_a_few_photos_that_are_all_right_do_not_make_the_sum_surer():
    head = heads.side_by_side([exact(1), exact(1)], *blobs(4, 0, gap=5))
    assert head.kernel.max() == pytest.approx(1.5 / 2, rel=0.05)


@pytest.mark.parametrize("cut", [0, 4])
def test_a_taught_head_learns_from_further_photos_and_keeps_its_confidence(cut):
    noise = np.random.default_rng(0).normal(size=(8, 4))
    head = LinearHead(np.float32(np.tile(exact(1).kernel, (2, 1)) + noise), exact(1).bias)
    taught = heads.taught(head, *blobs(400, 1), cut)
    before, after = (found.outcomes(*blobs(2000, 2)) for found in (head, taught))
    assert after.accuracy > before.accuracy + 0.05
    assert after.confidence.mean() == pytest.approx(before.confidence.mean(), abs=0.04)


@pytest.mark.parametrize("copies", [1, 3])
def test_new_photos_of_known_classes_are_seldom_unknown_even_after_bursts(copies):
    features = np.repeat(blobs(600, 0, gap=6)[0], copies, axis=0)
    rows = np.arange(len(features))
    known = KnownPhotos.fitted(features, rows // copies, rows, rows)
    assert 1 - known.include(blobs(2000, 1, gap=6)[0]).mean() == pytest.approx(
        FALSE_ALARMS, abs=0.03
    )
    assert not known.include(-features).any()
