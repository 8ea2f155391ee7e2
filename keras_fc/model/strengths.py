"""Reading and changing the strengths of a list of parts."""

from collections.abc import Mapping, Sequence

from keras_fc.features import layer_tree
from keras_fc.numerics import check_strength
from keras_fc.parts.part import Part


def get_strengths(parts: Sequence[Part]) -> dict[str, dict[str, float]]:
    """Returns the strengths by the parts' names, and then by their places."""
    strengths: dict[str, dict[str, float]] = {}
    for part in parts:
        if (strength := part.strength) is not None:
            strengths.setdefault(part.name, {})[part.place] = strength
    return strengths


def set_strengths(
    parts: Sequence[Part], by_name: Mapping[str, float | Mapping[str, float] | None]
) -> None:
    """Sets all of the strengths or, if any is refused, none."""
    changes = []
    for name, strengths in by_name.items():
        if strengths is None:
            continue
        known = {p.place: p for p in parts if p.name == name and p.strength is not None}
        named = strengths if isinstance(strengths, Mapping) else dict.fromkeys(known, strengths)
        matches = {place: layer_tree.matching_paths(place, known) for place in named}
        if not known or any(len(paths) != 1 for paths in matches.values()):
            raise ValueError(
                f"`{name}` must address layers that have this loss: {list(known)}. "
                f"Received: {name}={strengths!r}"
            )
        for place, (path,) in matches.items():
            changes.append((known[path], check_strength(named[place], name)))
    # A strength that is in no weight refuses any change, so it goes first.
    for part, strength in sorted(changes, key=lambda change: change[0].strength_weight is not None):
        part.strength = strength
