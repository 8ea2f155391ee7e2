"""Sheets as Excel, Kaggle and Roboflow write them list the same files."""

import csv
import random
import unicodedata

import openpyxl
import pytest
from photos import picture

from keras_fc.vision import DataError
from keras_fc.vision.data.sheets import list_images

ROWS = [("001.jpg", "café"), ("b, é.jpg", "NA"), ("c.png", "piñon")]
CLEAN = 'file,label\ntrain/001.jpg,café\n"train/b, é.jpg",NA\ntrain/c.png,piñon\n'


@pytest.fixture
def root(tmp_path):
    (tmp_path / "train").mkdir()
    for name, _ in ROWS:
        picture((9, 9, 9), 0).save(tmp_path / "train" / name)
    return tmp_path


def listed(root, content, **options):
    (root / "labels.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    return list_images(root / "labels.csv", **options)


def rows(listing, split="train"):
    return sorted((path.name, listing.class_names[label]) for path, label in listing.files[split])


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("cp1252"),
        CLEAN.replace("\n", "\r"),
        unicodedata.normalize("NFD", CLEAN),
        CLEAN.replace("train/", "C:\\Users\\me\\Train\\"),
        CLEAN + CLEAN,
        "Name:,Spring survey\n" + CLEAN,
        "Image Name\tClass\n001.jpg\tcafé\nb, é.jpg\tNA\nC.PNG\tpiñon\n".encode("utf-16"),
        "sep=;\nMy file;;\n\nPhoto;Art;\n001.jpg; café ;\n;;\nb, é.jpg;NA;\nc.png;piñon\n",
        'id,breed\n001,café\n"b, é",NA\nc,piñon',
        ',id,class id,labels,filepaths\n0,7,1,café,001.jpg\n1,8,0,NA,"b, é.jpg"\n2,9,2,piñon,c.png',
        'filename, NA, café, piñon\n001.jpg, 0, 1, 0\n"b, é.jpg", 1, 0, 0\nc.png, 0, 0, 1\n',
    ],
)
def test_each_way_to_write_a_sheet_lists_the_same_files(content, root):
    listing = listed(root, content)
    assert (rows(listing), listing.left_out) == (ROWS, {})


@pytest.mark.parametrize("seed", range(20))
def test_any_label_survives_any_usual_dialect(seed, root):
    rng = random.Random(seed)
    encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16"])
    words = [
        "猫",
        "袋旱暗辜",
        "ёж",
        "Größe",
        "a,b",
        "a;b",
        '5"',
        "=A1",
        "007",
        "two\nlines",
        "🌻",
        "é",
    ]
    expected = [(name, " ".join(rng.sample(words, 2))) for name, _ in ROWS]
    with open(root / "labels.csv", "w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=rng.choice(",;\t")).writerows([("file", "label"), *expected])
    assert rows(list_images(root / "labels.csv")) == expected


def test_a_few_chinese_labels_are_not_taken_for_another_encoding(root):
    content = "file,label,group\n001.jpg,袋旱暗辜,g1\nc.png,red oak,g2\n"
    assert listed(root, content).class_names == ["red oak", "袋旱暗辜"]


def test_another_encoding_is_an_option(root):
    content = "file,label\n001.jpg,ёжик\nc.png,кошка\n".encode("cp1251")
    assert listed(root, content, encoding="cp1251").class_names == ["кошка", "ёжик"]


def test_a_workbook_is_read_past_its_cover(root):
    book = openpyxl.Workbook()
    book.active.append(["Survey"])
    page = book.create_sheet()
    for row in [("File", "Class"), ("001.jpg", 1), (None, None), ("c.png", 2.0)]:
        page.append(row)
    book.save(root / "labels.xlsx")
    assert rows(list_images(root / "labels.xlsx")) == [("001.jpg", "1"), ("c.png", "2")]


def test_splits_and_groups(root):
    content = 'file,label,Patient ID,split\n001,a,p1,\n"b, é",b,,Training\nc,b,p1,valid\n'
    listing = listed(root, content)
    assert rows(listing) == [("001.jpg", "a"), ("b, é.jpg", "b")]
    assert rows(listing, "validation") == [("c.png", "b")]
    assert listing.groups == {root / "train/001.jpg": "p1", root / "train/c.png": "p1"}
    assert "groups from 'Patient ID'" in listing.summary()
    plain = listed(root, content, split_column="", group_column="")
    assert (list(plain.files), plain.groups) == (["train"], {})


def test_options_name_other_columns_and_the_folder(root):
    (root / "test").mkdir()
    picture((9, 9, 9), 0).save(root / "test" / "001.jpg")
    content = "Bild,label,Art\n001.jpg,x,a\nc.png,x,b\n"
    columns = {"file_column": "bild", "label_column": "Art"}
    with pytest.raises(DataError, match="may be .*test.* or .*train.*--images"):
        listed(root, content, **columns)
    listing = listed(root, content, images=root / "train", **columns)
    assert listing.files == {"train": [(root / "train/001.jpg", 0), (root / "train/c.png", 1)]}


def test_roboflows_folder_has_a_sheet_for_each_split(root):
    (root / "valid").mkdir()
    (root / "train/c.png").rename(root / "valid/c.png")
    header = "filename, cat, dog\n"
    train = '001.jpg, 1, 0\n"b, é.jpg", 0, 1\n'
    (root / "train/_classes.csv").write_text(header + train, encoding="utf-8")
    (root / "valid/_classes.csv").write_text(header + "c.png, 0, 1\n")
    listing = list_images(root)
    assert rows(listing) == [("001.jpg", "cat"), ("b, é.jpg", "dog")]
    assert rows(listing, "validation") == [("c.png", "dog")]


def test_what_a_sheet_leaves_out_is_counted(root):
    for name in ("blank.png", "unlisted.png"):
        picture((9, 9, 9), 0).save(root / "train" / name)
    (root / "train/scan.dcm").write_bytes(bytes(128) + b"DICM")
    listing = listed(root, CLEAN + "blank.png,\nelsewhere/c.png,NA\nscan.dcm,NA\n")
    assert rows(listing) == ROWS
    assert {kind: [path.name for path in paths] for kind, paths in listing.left_out.items()} == {
        "rows without one label": ["blank.png"],
        "rows whose file is missing": ["c.png"],
        ".dcm files, an unread format": ["scan.dcm"],
        "images that the sheet does not list": ["unlisted.png"],
    }


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", {}, "--file-column"),
        ("001.jpg,a\nc.png,b\n", {}, "--file-column"),
        ("file,x,y\n001.jpg,a,b\n", {}, r"--label-column. Received: \['file', 'x', 'y'\]"),
        ("file,x,y\n001.jpg,1,0\nc.png,#N/A,1\n", {}, "only 0 and 1 .* '#N/A'"),
        (CLEAN, {"group_column": "site"}, "the column 'site'"),
        (CLEAN + "c.png,red,dark\n", {}, "Row 5 .* more cells"),
        ("file,label,set\nc.png,a,monday\n", {}, "Row 2 .* 'monday'"),
        ("file,label\nx.png,a\ny.png,b\n", {}, "files from 'file'.*\n.*missing: 2"),
        ("file,label,set\n001,a,\nc,b,\nc,B,test\n", {}, "'B' .* no training images"),
        (bytes(range(255)), {}, "can't be read as CSV"),
    ],
)
def test_a_bad_sheet_is_refused_with_the_cause(content, options, message, root):
    with pytest.raises(DataError, match=message):
        listed(root, content, **options)
