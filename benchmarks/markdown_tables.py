"""Tables in Markdown, and their places in a page."""

import re
from collections.abc import Iterable, Mapping, Sequence


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def marker(name: str) -> str:
    return f"<!-- {name} -->\n"


def filled(page: str, tables: Mapping[str, str]) -> str:
    """Returns `page` with each table in place of the one after its marker, `<!-- NAME -->`."""
    for name, text in tables.items():
        before, after = re.split(rf"{marker(name)}(?:\|.*\n)*", page)
        page = f"{before}{marker(name)}{text}\n{after}"
    return page
