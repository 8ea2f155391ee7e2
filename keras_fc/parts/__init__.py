"""The methods that `regularize(model, parts=[...])` combines, and their base class."""

from keras_fc.data.run import Run
from keras_fc.features.feature import Feature
from keras_fc.features.network import Network
from keras_fc.parts.adaptive_consistency import AdaptiveConsistency, LinearFit
from keras_fc.parts.adaptive_contraction import AdaptiveContraction
from keras_fc.parts.consistency import Consistency
from keras_fc.parts.contraction import Contraction
from keras_fc.parts.noise import Noise
from keras_fc.parts.part import Batch, Part
from keras_fc.parts.solved_head import SolvedHead

__all__ = [
    "AdaptiveConsistency",
    "AdaptiveContraction",
    "Batch",
    "Consistency",
    "Contraction",
    "Feature",
    "LinearFit",
    "Network",
    "Noise",
    "Part",
    "Run",
    "SolvedHead",
]
