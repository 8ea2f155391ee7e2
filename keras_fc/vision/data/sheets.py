"""Reads the classes, splits and groups of a data set off a sheet with a row for each file."""

import collections
import csv
import dataclasses
import functools
import io
import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

import openpyxl

from keras_fc.vision.data.decoding import IMAGE_SUFFIXES
from keras_fc.vision.data.folders import list_folder
from keras_fc.vision.data.listing import SPLIT_WORDS, Listing, split_named
from keras_fc.vision.data.walking import Walker, composed
from keras_fc.vision.errors import DataError

SHEET_OPTIONS = {
    "images": "the folder with the sheet's files, at any depth; default: the sheet's own",
    "file_column": "default: path, file, filename, image, id or the like",
    "label_column": "default: label, class, category, species or the like",
    "group_column": "rows with the same value stay in one split; default: group, patient or the "
    "like; '' for none",
    "split_column": "train, validation or test; default: split, set or the like; '' for none",
    "encoding": "of a CSV file, such as cp1251; default: UTF-8, UTF-16 or Windows-1252",
}
# Patterns of the usual headers, without case, spaces or punctuation. An earlier one wins.
HEADERS = {
    "file": ("(image|img|photo)?(file)?paths?", "(image|img|photo)?file(name)?s?")
    + ("(image|img|photo|picture)(name|id|s)?", "fname|id|idcode", "name"),
    "label": ("(label|class|category)name", "labels?", "class(es)?", "category|species|breed")
    + ("target|diagnosis|dx", "(label|class|category)id"),
    "group": ("group(id)?", "(patient|subject|specimen|individual|lesion|burst)(id)?"),
    "split": ("split", "set|subset|dataset|partition|usage"),
}
ROBOFLOW_SHEET = "_classes.csv"

# The number of a row, and its cells.
Row = tuple[int, list[str]]


def list_images(data: Path, outputs: Sequence[Path] = (), **options: str | None) -> Listing:
    """Lists a sheet, a folder with one of Roboflow's sheets for each split, or class folders.

    Args:
        data: The sheet or the folder.
        outputs: Folders that this run will write to, which may lie among the images.
        **options: Any of `SHEET_OPTIONS`.
    """
    given = {name: str(value) for name, value in options.items() if value is not None}
    if unknown := set(given) - set(SHEET_OPTIONS):
        raise TypeError(f"Options must be among {list(SHEET_OPTIONS)}. Received: {unknown}")
    sheets = {data: "train"}
    if data.is_dir():
        splits = {path: split_named(path.parent.name) for path in data.glob(f"*/{ROBOFLOW_SHEET}")}
        sheets = {path: split for path, split in sorted(splits.items()) if split}
    if sheets:
        return _list_sheets(data, sheets, Walker(outputs), given)
    if given:
        raise DataError(f"The options {list(given)} are for a sheet. Received: the folder {data}")
    return list_folder(data, outputs)


def _list_sheets(
    data: Path, sheets: dict[Path, str], walker: Walker, options: dict[str, str]
) -> Listing:
    """`sheets` has the split of each sheet's rows that name none."""
    found, groups, notes, named = set(), {}, [], set()
    accepts = functools.cache(walker.accepts)
    for sheet, default_split in sheets.items():
        table = _Table(sheet, options)
        finder = _FileFinder(Path(options.get("images", sheet.parent)), walker.outputs)
        notes.append(table.description())
        for number, cells in table.rows:
            file, group, split = (table.cell(cells, role) for role in ("file", "group", "split"))
            if not (known_split := split_named(split) if split else default_split):
                raise DataError(
                    f"Row {number} of {sheet} must have one of the splits {list(SPLIT_WORDS)}. If "
                    f"the column means something else, give --split-column ''. Received: {split!r}"
                )
            if not (path := finder.find(file)):
                walker.left_out.add("rows whose file is missing", Path(file or f"row {number}"))
                continue
            named.add(path)
            if not (label := table.label(cells)):
                walker.left_out.add("rows without one label", path)
            elif accepts(path):
                found.add((known_split, label, path))
                if group:
                    groups[path] = group
    names = {_parts(str(path)) for path in named}
    for folder in {path.parent for path in named}:
        for path in folder.iterdir():
            is_image = path.suffix.lower() in IMAGE_SUFFIXES and not path.name.startswith(".")
            if is_image and _parts(str(path)) not in names:
                walker.left_out.add("images that the sheet does not list", path)
    listing = Listing.of(data, sorted(found), walker.left_out, notes)
    return dataclasses.replace(listing, groups=groups)


class _Table:
    """The rows of a sheet below its header, and what each column is for."""

    def __init__(self, sheet: Path, options: dict[str, str]) -> None:
        self.sheet, self.options = sheet, options
        self.header, self.rows = self._below_header()
        self.columns = self._columns_of(self.header)
        for role in HEADERS:
            if options.get(f"{role}_column") and role not in self.columns:
                raise self._lacks(role, self.header)
        others = [i for i, name in enumerate(self.header) if name]
        others = [i for i in others if i not in self.columns.values()]
        self.one_hot: list[int] = []
        if "label" not in self.columns and len(others) == 1:
            self.columns["label"] = others[0]
        elif "label" not in self.columns:
            marks = {cells[i] for _, cells in self.rows for i in others}
            if (strays := marks - {"0", "1", "0.0", "1.0", ""}) and {"0", "1"} <= marks:
                raise DataError(
                    f"{sheet} must have a --label-column, or else only 0 and 1 in a column for "
                    f"each class. Received: {min(strays)!r} under {self.header}"
                )
            if strays or not others:
                raise self._lacks("label", self.header)
            self.one_hot = others

    def cell(self, cells: list[str], role: str) -> str:
        return cells[self.columns[role]] if role in self.columns else ""

    def label(self, cells: list[str]) -> str:
        marked = [self.header[i] for i in self.one_hot if cells[i].startswith("1")]
        return composed(marked[0] if len(marked) == 1 else self.cell(cells, "label"))

    def description(self) -> str:
        roles = [f"{role}s from {self.header[i]!r}" for role, i in self.columns.items()]
        roles += [f"labels from {len(self.one_hot)} columns of 0 and 1"] * bool(self.one_hot)
        return f"{self.sheet}: {', '.join(roles)}"

    def _below_header(self) -> tuple[list[str], list[Row]]:
        """Titles may precede the header, which is the row that names the most columns."""
        widest: list[str] = []
        for table in _readings(self.sheet, self.options.get("encoding")):
            rows = [(n, [cell.strip() for cell in row]) for n, row in enumerate(table, 1)]
            rows = [row for row in rows if any(row[1])]
            top = [cells for _, cells in rows[:20] if sum(map(bool, cells)) > 1]
            widest = max([widest, *top], key=len)
            if headers := [cells for cells in top if "file" in self._columns_of(cells)]:
                header = max(headers, key=lambda cells: len(self._columns_of(cells)))
                start = next(number for number, cells in rows if cells == header)
                return header, [
                    (number, self._fitted(number, cells, len(header)))
                    for number, cells in rows
                    if number > start and cells != header
                ]
        raise self._lacks("file", widest)

    def _fitted(self, number: int, cells: list[str], width: int) -> list[str]:
        if any(cells[width:]):
            raise DataError(
                f"Row {number} of {self.sheet} has more cells than the header. Put quotes around "
                f"a name with a comma in it. Received: {cells}"
            )
        return cells + [""] * (width - len(cells))

    def _columns_of(self, header: list[str]) -> dict[str, int]:
        names = list(map(_plain, header))
        given = {role: self.options.get(f"{role}_column") for role in HEADERS}
        columns = {r: names.index(_plain(n)) for r, n in given.items() if n and _plain(n) in names}
        for role in (role for role in HEADERS if given[role] is None):
            for pattern in HEADERS[role]:
                for index, name in enumerate(names):
                    if re.fullmatch(pattern, name) and index not in columns.values():
                        columns.setdefault(role, index)
        return columns

    def _lacks(self, role: str, header: list[str]) -> DataError:
        name = self.options.get(f"{role}_column") or role
        return DataError(
            f"{self.sheet} must have a header with the column {name!r}. Name the column of "
            f"{role}s with --{role}-column. Received: {header}"
        )


def _plain(header: str) -> str:
    return re.sub(r"[\W_]", "", composed(header).casefold())


def _readings(sheet: Path, encoding: str | None) -> Iterator[list[list[str]]]:
    """Yields the cells of each worksheet, or of a text file with each usual separator."""
    try:
        content = sheet.read_bytes()
        if sheet.suffix.lower() in (".xlsx", ".xlsm"):
            for page in openpyxl.load_workbook(io.BytesIO(content), data_only=True):
                yield [["" if cell is None else str(cell) for cell in row] for row in page.values]
            return
        try:  # JSON's rule tells UTF-8, UTF-16 and UTF-32 apart, with or without their mark.
            text = content.decode(encoding or json.detect_encoding(content))
        except UnicodeDecodeError:
            text = content.decode(encoding or "cp1252")  # Excel's plain "CSV" in the West.
        for separator in ",;\t|":
            lines = io.StringIO(text, newline="")
            yield list(csv.reader(lines, delimiter=separator, skipinitialspace=True))
    except Exception as error:  # A damaged workbook raises errors of many kinds.
        raise DataError(
            f"The sheet {sheet} can't be read as CSV or .xlsx: {error}. Save it as CSV in UTF-8, "
            "or give its --encoding."
        ) from error


class _FileFinder:
    """Finds a file that a sheet names without its folders or its ending, or on another machine."""

    def __init__(self, root: Path, outputs: Sequence[Path]) -> None:
        if not root.is_dir():
            raise DataError(f"--images must be a folder. Received: {root}")
        self.root, self.walker = root, Walker(outputs)

    def find(self, cell: str) -> Path | None:
        if os.path.isfile(self.root / cell):
            return self.root / cell
        if not (wanted := _parts(cell)):
            return None
        matches = [
            path
            for path, folders in self._by_name.get(wanted[-1], ())
            if all(a == b for a, b in zip(folders[::-1], wanted[-2::-1], strict=False))
        ]
        if len(matches) > 1:
            raise DataError(
                f"The sheet's {cell!r} may be {matches[0]} or {matches[1]}. Give the folder of "
                "its files with --images, or write their whole names."
            )
        return matches[0] if matches else None

    @functools.cached_property
    def _by_name(self) -> dict[str, list[tuple[Path, tuple[str, ...]]]]:
        """Each file with its folders, under its name. An image is under its stem too."""
        found = collections.defaultdict(list)
        for path in sorted(self.walker.files(self.root)):
            *folders, name = _parts(str(path.relative_to(self.root)))
            found[name].append((path, tuple(folders)))
            if path.suffix.lower() in IMAGE_SUFFIXES:
                found[name.rpartition(".")[0]].append((path, tuple(folders)))
        return found


def _parts(path: str) -> tuple[str, ...]:
    """Returns the names in a path, compared as Windows and macOS compare them."""
    return PurePosixPath(composed(path).casefold().replace("\\", "/")).parts
