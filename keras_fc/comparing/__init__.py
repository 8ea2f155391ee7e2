"""Cross-validated comparison of ways to regularize one model."""

from keras_fc.comparing.api import compare
from keras_fc.comparing.methods import default_methods, ladder

__all__ = ["compare", "default_methods", "ladder"]
