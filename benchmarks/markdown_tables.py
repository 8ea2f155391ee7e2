"""Tables in Markdown, and their places in a page."""

import re
from collections.abc import Iterable, Sequence


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def marker(name: str) -> str:
    return f"<!-- {name} -->\n"


def filled(page: str, name: str, text: str) -> str:
    """Returns `page` with `text` in place of the table, if any, after `<!-- NAME -->`."""
    before, after = re.split(rf"{marker(name)}(?:\|.*\n)*", page)
    return before + marker(name) + (text and f"{text}\n") + after
