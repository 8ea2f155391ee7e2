"""The parts that `regularize(model)` applies."""

from keras_fc.parts import AdaptiveConsistency, Noise, Part, SolvedHead


def recipe() -> list[Part]:
    """Returns the recipe as a list of new parts, to inspect, shorten or extend.

    Example:

    >>> [part.name for part in keras_fc.recipe()]
    ['solved_head', 'consistency', 'noise']
    """
    return [SolvedHead(), AdaptiveConsistency(), Noise()]
