"""The parts that `regularize(model)` applies."""

from keras_fc.parts import AdaptiveConsistency, Anchor, Noise, Part, SolvedHead


def recipe() -> list[Part]:
    """Returns the recipe as a list of new parts, to inspect, shorten or extend.

    Example:

    >>> [part.name for part in keras_fc.recipe()]
    ['solved_head', 'anchor', 'consistency', 'noise']
    """
    return [SolvedHead(), Anchor(), AdaptiveConsistency(), Noise()]
