"""Finding copies: those that are there, and no others."""

import tracemalloc

import numpy as np
import pytest
from sklearn.datasets import load_digits

from keras_fc.copies import find_groups

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def with_copies(sizes, width=64, noise=0.03, seed=0):
    """Returns noisy copies of random samples, and the sample behind each row."""
    rng = np.random.default_rng(seed)
    source = np.repeat(np.arange(len(sizes)), sizes)
    x = rng.normal(size=(len(sizes), width))[source]
    return x + noise * rng.normal(size=x.shape), source


@pytest.mark.parametrize("noise", [0, 1e-7, 0.03])
@pytest.mark.parametrize(
    "sizes", [[2] * 50, [10] * 40, [60] * 6, [1] * 200 + [2, 3], [1, 2, 5, 30, 80] * 4, [4] * 4]
)
def test_groups_of_any_size_are_found(sizes, noise):
    x, source = with_copies(sizes, noise=noise)
    np.testing.assert_array_equal(find_groups(x), source)
    np.testing.assert_array_equal(find_groups(x, labels=source % 2), source)


def test_labels_allow_looser_groups():
    x, source = with_copies([20] * 30, noise=0.25)
    np.testing.assert_array_equal(find_groups(x, labels=source % 3), source)


def test_a_close_copy_does_not_hide_a_looser_one():
    x, source = with_copies([2] * 60, noise=0.2)
    found = find_groups(np.vstack([x, x, x + 1e-3]))
    np.testing.assert_array_equal(found, np.tile(source, 3))


def test_groups_do_not_depend_on_how_the_data_is_written():
    x, source = with_copies([1, 3] * 30)
    gaps = x.copy()
    gaps[source == 1, 0] = np.nan
    units = np.append(1e6, np.ones(63))
    for same in (x * 1e-20, x * 1e20, x + 1e4, x * units, np.int8(x * 20), np.float16(x), gaps):
        before = same.copy()
        np.testing.assert_array_equal(find_groups(same), source)
        np.testing.assert_array_equal(same, before)
    order = np.random.default_rng(0).permutation(len(x))
    found = find_groups(x[order])
    np.testing.assert_array_equal(found[:, None] == found, source[order, None] == source[order])


def test_a_sample_in_two_classes_is_one_group():
    x, source = with_copies([3, 2] + [1] * 30, noise=0)
    labels = np.array(["ant", "bee"])[np.arange(len(x)) % 2]
    np.testing.assert_array_equal(find_groups(x, labels=labels), source)


@pytest.mark.parametrize("width", [1, 2, 3, 8, 64])
@pytest.mark.parametrize(("classes", "size"), [(1, 600), (3, 30), (20, 10)])
def test_classes_are_not_groups(classes, size, width):
    rng = np.random.default_rng(0)
    labels = np.arange(classes * size) % classes
    x = rng.normal(size=(len(labels), width)) + 4 * rng.normal(size=(classes, width))[labels]
    for found in (find_groups(x), find_groups(x, labels=labels)):
        assert found.max() + 1 >= 0.98 * len(x)


def test_digits_that_look_alike_are_not_copies():
    x, labels = load_digits(return_X_y=True)
    assert find_groups(x, labels=labels).max() + 1 >= 0.99 * len(x)


def test_equal_rows_of_a_small_discrete_table_are_separate_samples():
    rng = np.random.default_rng(0)
    x, labels = rng.integers(2, size=(600, 4)), rng.integers(2, size=600)
    assert find_groups(x, labels=labels).max() == 599
    assert find_groups(x[:, :2]).max() == 599


def test_rows_that_share_their_discrete_columns_are_not_copies():
    rng = np.random.default_rng(0)
    x = np.c_[rng.integers(2, size=(500, 5)), rng.normal(size=(500, 3))]
    assert find_groups(x, labels=x[:, 0]).max() + 1 >= 0.9 * len(x)


def test_strongly_augmented_copies_are_found_only_loosely():
    x, source = with_copies([10] * 40, width=256, noise=0.9)
    assert find_groups(x, labels=source % 2).max() + 1 == len(x)
    np.testing.assert_array_equal(find_groups(x, labels=source % 2, loose=True), source)


def test_any_tiny_input_is_numbered_without_gaps():
    rng = np.random.default_rng(0)
    assert find_groups(np.zeros((0, 3))).shape == (0,)
    for _ in range(100):
        x = rng.integers(rng.choice([1, 2, 50]), size=rng.choice([1, 2, 3, 9], 2))
        found = find_groups(x)
        assert set(found) == set(range(found.max() + 1))
        assert (found[:, None] == found)[(x[:, None] == x).all(axis=2)].all()


def test_wide_rows_are_grouped_in_linear_memory():
    def peak(count):
        x, source = with_copies([2] * (count // 2), width=1100)
        tracemalloc.start()
        try:
            np.testing.assert_array_equal(find_groups(x), source)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(3000) < 3.3 * peak(1000)
