"""Which folders and files of a tree are the user's images."""

import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

from keras_fc.vision.data.decoding import IMAGE_SUFFIXES, is_image
from keras_fc.vision.errors import DataError

# What shows a folder to be a run's output or a cache, and the folders in an output.
SETTINGS_FILE, CACHE_SUFFIX = "settings.json", ".cache"
OUTPUT_SUBFOLDERS = ("cache", "finetuning", "head")


def composed(name: str) -> str:
    """macOS writes an accent as a character of its own, and other systems don't."""
    return unicodedata.normalize("NFC", name)


class Walker:
    """Lists a tree in a fixed order, without what is hidden and what fine-tuning writes.

    Args:
        outputs: Folders that this run will write to, which may lie among the images.
    """

    def __init__(self, outputs: Sequence[Path] = ()) -> None:
        self.outputs = [path.resolve() for path in outputs]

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
        files = filter(is_image, self._files(folder, frozenset()))
        return sorted(files, key=lambda path: (composed(str(path.with_suffix(""))), path.suffix))

    def has_loose_images(self, folder: Path) -> bool:
        return any(path.suffix.lower() in IMAGE_SUFFIXES for path in self._entries(folder))

    def _files(self, folder: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
        if (target := folder.resolve()) not in ancestors:  # A link may lead back up.
            for path in self._entries(folder):
                yield from self._files(path, ancestors | {target}) if path.is_dir() else [path]

    def _entries(self, folder: Path) -> Iterator[Path]:
        for path in folder.iterdir():
            is_hidden = path.name.startswith(".") or path.name in ("__MACOSX", "@eaDir")
            if not (is_hidden or (path.is_dir() and self._holds_only_output(path))):
                yield path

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
