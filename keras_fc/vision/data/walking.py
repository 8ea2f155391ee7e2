"""Which folders and files of a tree are the user's images."""

import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

from keras_fc.vision.data.decoding import IMAGE_SUFFIXES, has_further_pages, is_image
from keras_fc.vision.data.listing import LeftOut
from keras_fc.vision.errors import DataError

# What shows a folder to be a run's output or a cache, and the folders in an output.
SETTINGS_FILE, CACHE_SUFFIX = "settings.json", ".cache"
OUTPUT_SUBFOLDERS = ("cache", "finetuning", "head")
# What operating systems and tools leave among a user's files, besides macOS's "._" files.
CLUTTER = {
    *(".ds_store", "__macosx", "thumbs.db", "desktop.ini", "@eadir"),
    *(".git", ".gitkeep", ".ipynb_checkpoints"),
}


def composed(name: str) -> str:
    """macOS writes an accent as a character of its own, and other systems don't."""
    return unicodedata.normalize("NFC", name)


class Walker:
    """Lists a tree in a fixed order, without what is hidden and what fine-tuning writes.

    Args:
        outputs: Folders that this run will write to, which may lie among the images.

    Attributes:
        left_out: What `images` and `skip_loose_files` have passed over.
    """

    def __init__(self, outputs: Sequence[Path] = ()) -> None:
        self.outputs = [path.resolve() for path in outputs]
        self.left_out = LeftOut()

    def subfolders(self, folder: Path) -> dict[str, Path]:
        """Returns the folders directly in `folder`, by name."""
        found: dict[str, Path] = {}
        for path in sorted(filter(Path.is_dir, self._entries(folder))):
            if found.setdefault(composed(path.name), path) != path:
                raise DataError(
                    f"{path} has a twin whose name differs only in how accents are stored."
                )
        return found

    def images(self, folder: Path) -> list[Path]:
        """Returns the image files in `folder`, at any depth."""
        files = filter(self.accepts, self.files(folder))
        return sorted(files, key=lambda path: (composed(str(path.with_suffix(""))), path.suffix))

    def accepts(self, path: Path) -> bool:
        """Whether a file is an image. Any part of it that won't be read is counted."""
        if not path.exists():
            self.left_out.add("broken links", path)
        elif not (path.is_file() and is_image(path)):
            self.left_out.add(f"{path.suffix.lower() or 'other'} files, an unread format", path)
        else:
            if has_further_pages(path):
                self.left_out.add("further pages or frames of files", path)
            return True
        return False

    def skip_loose_files(self, folder: Path) -> None:
        """Counts what lies in `folder` beside the folders of classes or splits."""
        for path in self._entries(folder, count_hidden=True):
            if not path.exists():
                self.left_out.add("broken links", path)
            elif path.is_file() and folder.resolve() not in self.outputs:
                self.left_out.add("files outside the class folders", path)

    def has_loose_images(self, folder: Path) -> bool:
        return any(path.suffix.lower() in IMAGE_SUFFIXES for path in self._entries(folder))

    def files(self, folder: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
        """Yields the files in `folder`, at any depth."""
        if (target := folder.resolve()) not in ancestors:  # A link may lead back up.
            for path in self._entries(folder, count_hidden=True):
                yield from self.files(path, ancestors | {target}) if path.is_dir() else [path]

    def _entries(self, folder: Path, count_hidden: bool = False) -> Iterator[Path]:
        for path in folder.iterdir():
            if path.name.startswith("._") or path.name.lower() in CLUTTER:
                continue
            if path.is_dir() and self._holds_only_output(path):
                continue
            if not path.name.startswith("."):
                yield path
            elif count_hidden:
                self.left_out.add("hidden folders" if path.is_dir() else "hidden files", path)

    def _holds_only_output(self, folder: Path) -> bool:
        """Whether a folder has no images, and is this run's output or holds another run's."""
        target = folder.resolve()
        is_output = any(
            output.is_relative_to(target)
            or (target.parent == output and target.name in OUTPUT_SUBFOLDERS)
            for output in self.outputs
        )
        for path in folder.rglob("*"):
            if path.suffix.lower() in IMAGE_SUFFIXES:
                return False
            is_output |= path.name == SETTINGS_FILE or path.suffix == CACHE_SUFFIX
        return is_output
