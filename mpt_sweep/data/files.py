"""Lists the files of ordinary folders, and reads what their names say of splits."""

import os
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

from mpt_sweep.errors import UserError
from mpt_sweep.terminal import listed, plural

SplitName = Literal["train", "test", "val"]

IMAGE_SUFFIX = re.compile(r"\.(jpe?g|jpe|jfif|png|bmp|gif|tiff?|webp|avif|p[pg]m)$", re.IGNORECASE)
# In the order in which a folder of that name is taken as the test split.
SPLIT_WORDS: dict[str, SplitName] = {
    "train": "train",
    "training": "train",
    "test": "test",
    "testing": "test",
    "val": "val",
    "valid": "val",
    "validation": "val",
}
_LITTER = {"thumbs.db", "desktop.ini", "__macosx", "@eadir"}
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+|[^\x00-\x7f]+")
_RUN_TOGETHER = re.compile(
    rf"([xy]?)({'|'.join(sorted(SPLIT_WORDS, reverse=True))})(set|data|images|labels|[xy]|)"
)
_LONGEST_NAME = 60


def words(name: str) -> list[str]:
    """The words of a name such as `seg_train`, `trainLabels` or `testset`, in lower case."""
    found: list[str] = []
    for word in map(str.lower, _WORD.findall(name)):
        joined = _RUN_TOGETHER.fullmatch(word)
        found += filter(None, joined.groups()) if joined else [word]
    return found


def split_in(name: str) -> SplitName | None:
    """The split that a name mentions, if it mentions just one."""
    splits = {SPLIT_WORDS[word] for word in words(name) if word in SPLIT_WORDS}
    return splits.pop() if len(splits) == 1 else None


def without_split(name: str) -> list[str]:
    """The other words of a name, which the splits of one set share."""
    return [word for word in words(name) if word not in SPLIT_WORDS]


def split_order(split: SplitName | None) -> int:
    """A key that sorts the training split first, then the test split."""
    return (None, "train", "test", "val").index(split)


def brief(text: object, most: int = _LONGEST_NAME) -> str:
    """Text from a user's file, cut to one short line for a message."""
    whole = str(text)
    start = "".join(c if c.isprintable() else " " for c in whole[:most])
    return start + ("..." if len(whole) > most else "")


def some(names: Sequence[object], most: int = 10) -> str:
    """The first few of any number of names, each of any length."""
    return listed([brief(name) for name in names[: most + 1]], most)


def composed(name: str) -> str:
    """A name that is the same on every file system."""
    if name.isascii():
        return name
    # macOS stores é as e and an accent. Bytes that are no text become escapes.
    return unicodedata.normalize("NFC", name).encode(errors="backslashreplace").decode()


def is_image(name: str) -> bool:
    return IMAGE_SUFFIX.search(name) is not None


def is_array(name: str) -> bool:
    return name.lower().endswith(".npy")


def is_table(name: str) -> bool:
    return name.lower().endswith((".csv", ".tsv", ".txt"))


@dataclass(frozen=True)
class Folder:
    """A folder whose visible entries are listed once, in an order that is the same everywhere."""

    path: Path

    @cached_property
    def _entries(self) -> dict[str, os.DirEntry[str]]:
        with os.scandir(self.path) as found:
            visible = [e for e in found if e.name[0] != "." and e.name.lower() not in _LITTER]
        visible.sort(key=lambda entry: (composed(entry.name), entry.name))
        entries: dict[str, os.DirEntry[str]] = {}
        for entry in visible:
            name = composed(entry.name)
            entries[ascii(entry.name) if name in entries else name] = entry
        return entries

    @cached_property
    def folders(self) -> dict[str, "Folder"]:
        return {name: Folder(Path(e.path)) for name, e in self._entries.items() if e.is_dir()}

    @cached_property
    def files(self) -> dict[str, str]:
        """The path of each file that lies directly in it, by name."""
        return {name: entry.path for name, entry in self._entries.items() if not entry.is_dir()}

    @cached_property
    def loose_images(self) -> list[str]:
        """The images that lie directly in it."""
        return list(filter(is_image, self.files.values()))

    @cached_property
    def all_files(self) -> list[str]:
        """The files at any depth."""
        if self.path.is_symlink() and self.path.resolve() in map(Path.resolve, self.path.parents):
            raise UserError(f"{self.path} is a link to a folder that holds it; remove the link")
        found: list[str] = []
        for name, entry in self._entries.items():
            found += self.folders[name].all_files if name in self.folders else [entry.path]
        return found

    @cached_property
    def images(self) -> list[str]:
        """The images at any depth. Only where there are none is each .npy file an image."""
        every = self.all_files
        return list(filter(is_image, every)) or list(filter(is_array, every))

    def contents(self) -> str:
        """What it holds, in a few words."""
        found = [f"{name}/" for name in self.folders] + list(self.files)
        return f"{self.path} holds {some(found, 8) or 'nothing'}"


def passed_over(files: Sequence[str], used: Sequence[str]) -> list[str]:
    """A note on the `files` that are not `used`, if there are any."""
    if len(files) == len(used):
        return []
    kept = set(used)
    others = [path for path in files if path not in kept]
    return [f"Passed over {plural(len(others), 'file')} of other types, such as {others[0]}"]


def image_files(folder: Folder) -> tuple[list[str], list[str]]:
    """The images at any depth, of which there must be some, and notes on the other files."""
    if not folder.images:
        raise UserError(f"there are no images in the folder: {folder.contents()}")
    return folder.images, passed_over(folder.all_files, folder.images)
