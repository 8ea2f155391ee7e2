"""Feature contraction and label consistency for Keras 3."""

from keras_fc.comparing import compare, default_methods, ladder
from keras_fc.diagnostics import Diagnostics
from keras_fc.extraction import feature_extractor
from keras_fc.feature_contraction import FeatureContraction
from keras_fc.label_consistent import LabelConsistent
from keras_fc.regularized_model import RegularizedModel
from keras_fc.regularizing import regularize
from keras_fc.stripping import strip

__version__ = "0.3.0"

__all__ = [
    "Diagnostics",
    "FeatureContraction",
    "LabelConsistent",
    "RegularizedModel",
    "compare",
    "default_methods",
    "feature_extractor",
    "ladder",
    "regularize",
    "strip",
]
