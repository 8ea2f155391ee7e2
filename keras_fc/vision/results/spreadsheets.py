"""CSV in which users' names stay text."""

import csv
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TextIO


def write_row(file: TextIO, cells: Sequence[Path | str | float]) -> None:
    row = [f"{cell:.6f}" if isinstance(cell, float) else _as_text(cell) for cell in cells]
    # With these line ends a carriage return would be left bare, and so break the row in two.
    quoting: Any = csv.QUOTE_ALL if "\r" in "".join(row) else csv.QUOTE_MINIMAL
    csv.writer(file, lineterminator="\n", quoting=quoting).writerow(row)


def _as_text(cell: Path | str) -> str:
    """Keeps a spreadsheet from running a name as a formula. A path stays a path with "./"."""
    text, prefix = str(cell), "./" if isinstance(cell, Path) else "'"
    is_number = re.fullmatch(r"[+-]\d+(\.\d+)?", text)
    return prefix + text if re.match(r"\s*[=+\-@]|[\t\r\n]", text) and not is_number else text
