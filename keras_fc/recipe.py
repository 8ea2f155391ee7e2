"""The parts that `regularize(model)` applies."""

from keras_fc.parts import AdaptiveConsistency, AdaptiveContraction, Noise, Part, SolvedHead


def recipe() -> list[Part]:
    """Returns the recipe as a list of new parts, to inspect, shorten or extend.

    Example:

    >>> [part.name for part in keras_fc.recipe()]
    ['solved_head', 'adaptive_contraction', 'consistency', 'noise']
    """
    return [SolvedHead(), AdaptiveContraction(), AdaptiveConsistency(), Noise()]
