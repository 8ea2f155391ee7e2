"""The methods that `regularize(model, parts=[...])` combines, and their base class."""

from keras_fc.parts.adaptive_consistency import AdaptiveConsistency
from keras_fc.parts.anchor import Anchor
from keras_fc.parts.consistency import Consistency
from keras_fc.parts.contraction import Contraction
from keras_fc.parts.linear_fit import LinearFit
from keras_fc.parts.noise import Noise
from keras_fc.parts.part import Batch, Part
from keras_fc.parts.solved_head import SolvedHead

__all__ = [
    "AdaptiveConsistency",
    "Anchor",
    "Batch",
    "Consistency",
    "Contraction",
    "LinearFit",
    "Noise",
    "Part",
    "SolvedHead",
]
