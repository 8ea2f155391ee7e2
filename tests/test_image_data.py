"""Folders as people have them give the same result as clean ones."""

import re
import shutil
import unicodedata

import keras
import numpy as np
import pytest
from photos import CLASSES, picture, write_classes
from PIL import Image

from keras_fc.vision import image_batches, image_sources
from keras_fc.vision.image_sources import DataError, from_folder, read_image


def contents(data):
    return data.class_names, {
        split: [(sample.label, read_image(sample.path, 16).tobytes()) for sample in samples]
        for split, samples in data.splits.items()
    }


def test_a_cluttered_folder_reads_as_a_clean_one(tmp_path):
    clean, messy = write_classes(tmp_path / "clean"), write_classes(tmp_path / "my photos [1]")
    for path in list(messy.glob("*/photo [135].png")):
        path.rename(path.with_suffix(".PNG"))
    (messy / "grass" / "photo 2.png").rename(messy / "grass" / "photo 2.jpg")
    (messy / "grass" / "photo 4.png").rename(messy / "grass" / "photo 4")
    (messy / "café").rename(messy / unicodedata.normalize("NFD", "café"))
    for hidden in (".ipynb_checkpoints", "__MACOSX", "grass/.ipynb_checkpoints"):
        shutil.copytree(clean / "grass", messy / hidden)
    for junk in (".DS_Store", "README.md", "grass/._photo 1.png", "grass/Thumbs.db", "grass/a.txt"):
        (messy / junk).write_text("no image")
    assert contents(from_folder(messy)) == contents(from_folder(clean))
    assert from_folder(messy).class_names == list(CLASSES)


def rotated(image, path):
    exif = Image.Exif()
    exif[0x0112] = 6
    image.rotate(90, expand=True).save(path, exif=exif, quality=100)


def with_hidden_colours(image, path):
    pixels = np.array(image.convert("RGBA"))
    pixels[:8] = (255, 0, 0, 0)
    Image.fromarray(pixels).save(path)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("grey.png", lambda image, path: image.convert("L").save(path)),
        ("grey-alpha.png", lambda image, path: image.convert("LA").save(path)),
        ("palette.gif", lambda image, path: image.save(path)),
        ("cmyk.jpg", lambda image, path: image.convert("CMYK").save(path, quality=100)),
        ("16.png", lambda im, path: Image.fromarray(np.uint16(im)[..., 0] * 257).save(path)),
        ("rotated.jpg", rotated),
        ("transparent.png", with_hidden_colours),
    ],
)
def test_each_way_to_store_a_picture_gives_the_picture(name, save, tmp_path):
    pixels = np.tile(np.arange(0, 240, 6, dtype="uint8")[None, :, None], (20, 1, 3))
    pixels[:8] = 255
    save(Image.fromarray(pixels), tmp_path / name)
    expected = np.pad(pixels, [(10, 10), (0, 0), (0, 0)])
    np.testing.assert_allclose(read_image(tmp_path / name, 40), expected.astype(int), atol=3)


def test_held_out_splits_are_disjoint_even_with_copies(tmp_path):
    write_classes(tmp_path)
    for path in list(tmp_path.glob("*/*.png")):
        shutil.copy(path, path.with_stem(f"{path.stem} (copy)"))
    splits = from_folder(tmp_path).splits
    digests = [{sample.digest for sample in splits[split]} for split in image_sources.SPLITS]
    assert list(map(len, digests)) == [15, 3, 3]
    assert len(set.union(*digests)) == 21


def test_ready_made_splits_are_kept_and_a_missing_one_comes_from_training(tmp_path):
    write_classes(tmp_path / "Train")
    write_classes(tmp_path / "test", count=2, first_seed=50)
    splits = from_folder(tmp_path).splits
    origins = {name: [s.path.parents[1].name for s in split] for name, split in splits.items()}
    assert origins == {"train": ["Train"] * 18, "validation": ["Train"] * 3, "test": ["test"] * 6}


def test_a_class_may_be_called_train(tmp_path):
    write_classes(tmp_path)
    (tmp_path / "grass").rename(tmp_path / "train")
    assert from_folder(tmp_path).class_names == ["blue sky", "café", "train"]


def truncate(path):
    picture((9, 9, 9), 0).save(path)
    path.write_bytes(path.read_bytes()[:-150])


@pytest.mark.parametrize(
    ("culprit", "spoil"),
    [
        ("train/grass/empty.JPG", lambda path: path.touch()),
        ("train/grass/phone.heic", lambda path: path.write_bytes(b"\0\0\0\x18ftypheic")),
        ("val/grass/cut.jpg", truncate),
        ("train/grass", lambda path: [file.unlink() for file in path.iterdir()]),
        ("val/sand", lambda path: shutil.copytree(path.with_name("grass"), path)),
        ("train/sand", lambda path: shutil.copytree(path.with_name("grass"), path)),
        ("extra", lambda path: path.mkdir()),
    ],
)
def test_bad_data_is_refused_by_its_path(culprit, spoil, tmp_path):
    write_classes(tmp_path / "train")
    write_classes(tmp_path / "val", count=1, first_seed=50)
    spoil(tmp_path / culprit)
    with pytest.raises(DataError, match=re.escape(str(tmp_path / culprit))):
        from_folder(tmp_path)


def test_a_class_too_small_to_split_is_refused(tmp_path):
    with pytest.raises(DataError, match="blue sky.* needs 3 different files"):
        from_folder(write_classes(tmp_path, count=2))


def test_batches_load_only_their_own_images_in_an_order_set_by_the_seed():
    loaded = []
    source = image_batches.Source(lambda i, _: loaded.append(i) or np.array(i), np.arange(100), "")
    first, again, other = (image_batches.Batches(source, 8, (0, epoch)) for epoch in (1, 1, 2))
    x, y = first[0]
    assert loaded == list(x) == list(y)
    assert list(again[0][0]) == list(x)
    assert list(other[0][0]) != list(x)
    assert sorted(np.concatenate([other[i][0] for i in range(len(other))])) == list(range(100))


def test_the_cache_holds_the_networks_output_and_follows_its_weights(tmp_path):
    samples = from_folder(write_classes(tmp_path / "photos")).splits["train"]
    source = image_batches.images(samples, 8, mirrored=True)
    net = keras.Sequential([keras.Input((8, 8, 3)), keras.layers.Dense(2, use_bias=False)])
    for kernel in (np.ones((3, 2)), np.eye(3, 2)):
        net.set_weights([kernel])
        cached = image_batches.cached(net, source, tmp_path / "cache", 4)
        expected = read_image(samples[14].path, 8)[:, ::-1] @ kernel
        np.testing.assert_allclose(cached.load(14, 1), expected)
