"""The suite's own guard: a deprecation that our code causes fails a test."""

import warnings

import pytest
import support


@pytest.mark.parametrize(
    ("category", "module"),
    [
        (DeprecationWarning, "keras_fc.numerics"),
        (PendingDeprecationWarning, "benchmarks.training"),
        (FutureWarning, "mnist"),
        # These two blame themselves for a deprecated argument, and not their caller.
        (FutureWarning, "sklearn.linear_model._logistic"),
        (UserWarning, "keras.layers"),
    ],
)
def test_a_deprecation_is_an_error(category, module):
    with pytest.raises(category):
        warnings.warn_explicit("`x` is deprecated", category, "file.py", 1, module)


def test_it_is_one_in_a_script_that_a_test_starts():
    script = "import warnings; warnings.warn('old', DeprecationWarning)"
    assert "DeprecationWarning: old" in support.finish(support.start_python("-c", script), 1)
