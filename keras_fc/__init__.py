"""Feature contraction and label consistency for Keras 3."""

from keras_fc import backend  # noqa: F401  # isort: skip  # Before anything imports Keras.
from keras_fc import parts
from keras_fc.comparing import compare, default_methods, ladder
from keras_fc.diagnostics import Diagnostics
from keras_fc.extraction import feature_extractor
from keras_fc.head_fitting import fit_head
from keras_fc.model.regularized_model import RegularizedModel
from keras_fc.model.stripping import strip
from keras_fc.parts.contraction import FeatureContraction
from keras_fc.parts.label_consistent import LabelConsistent
from keras_fc.recipe import recipe
from keras_fc.regularizing import regularize

__version__ = "0.5.0"

__all__ = [
    "Diagnostics",
    "FeatureContraction",
    "LabelConsistent",
    "RegularizedModel",
    "compare",
    "default_methods",
    "feature_extractor",
    "fit_head",
    "ladder",
    "parts",
    "recipe",
    "regularize",
    "strip",
]
