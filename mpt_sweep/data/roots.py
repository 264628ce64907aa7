"""The folders from which a label table's paths may start."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from mpt_sweep.data.files import SPLIT_WORDS, Folder, is_array, is_image

_IMAGE_FOLDER = re.compile(r"image|img|jpe?g|png|photo|picture", re.IGNORECASE)


@dataclass
class Root:
    """A folder that a table's entries may be relative to."""

    folder: Folder
    # Lower is nearer to the table, and so is preferred.
    distance: int
    _listings: dict[str, dict[str, list[str]]] = field(default_factory=dict)

    def find(self, entry: str) -> list[str]:
        """The images that an entry names, with or without their suffix."""
        inner, slash, name = entry.replace("\\", "/").rpartition("/")
        if (inner := inner + slash) not in self._listings:
            path = Path(os.path.normpath(self.folder.path / inner))
            folder = Folder(path) if inner else self.folder
            self._listings[inner] = images_by_name(folder) if os.path.isdir(path) else {}  # noqa: PTH112
        listing = self._listings[inner]
        # Spreadsheets and pandas write the id 12 as 12.0.
        return listing.get(name) or listing.get(name.removesuffix(".0"), [])


def images_by_name(folder: Folder) -> dict[str, list[str]]:
    """The images directly in a folder, under their names with and without the suffix."""
    names = list(filter(is_image, folder.files)) or list(filter(is_array, folder.files))
    found: dict[str, list[str]] = {}
    for name in names:
        found.setdefault(name.rpartition(".")[0], []).append(folder.files[name])
    return found | {name: [folder.files[name]] for name in names}


def roots_within(home: Folder, distance: int) -> list[Root]:
    """The folder, and those in it down to the depth of `train/train/images`."""
    found, level = [Root(home, distance)], [home]
    for _ in range(3):
        level = [inner for folder in level for inner in _readable_folders(folder)]
        found += [Root(folder, distance + 1) for folder in level if _is_readable(folder)]
    return found


def _is_readable(folder: Folder) -> bool:
    return os.access(folder.path, os.R_OK | os.X_OK)


def _readable_folders(folder: Folder) -> list[Folder]:
    return list(folder.folders.values()) if _is_readable(folder) else []


def roots_above(path: Path) -> list[Root]:
    """For tables kept apart from their images, as OpenOOD's lists are."""
    found = []
    for height, above in enumerate(filter(_is_readable, map(Folder, path.parents[1:3])), 1):
        found.append(Root(above, 2 * height))
        found += [
            Root(folder, 2 * height + 1)
            for name, folder in above.folders.items()
            if (_IMAGE_FOLDER.search(name) or name.lower() in SPLIT_WORDS) and _is_readable(folder)
        ]
    return found
