"""The named sets that are published as an archive of image files, and serve as outliers."""

from pathlib import Path
from tempfile import TemporaryDirectory

from mpt_sweep.data import named
from mpt_sweep.specs.catalogue import OUTLIER_SETS
from mpt_sweep.terminal import note


def unpacked_in(name: str, root: Path) -> Path | None:
    """The set's top folder under `root`, where pytorch-ood or torchvision would have put it."""
    known = OUTLIER_SETS[name]
    # torchvision wraps Textures in a second folder of the same name.
    tops = (root / known.folder, root / known.folder / known.folder)
    return next((top for top in tops if (top / known.splits["test"][0]).is_dir()), None)


def fetch(name: str, root: Path, data_dir: Path) -> None:
    """Unpack the set into `root`, from its archive in `data_dir` or else from a download."""
    from torchvision.datasets.utils import check_integrity, download_url, extract_archive

    known = OUTLIER_SETS[name]
    if not check_integrity(archive := data_dir / known.archive, known.md5):
        with named.downloading(name, root, missing(name, data_dir)):
            download_url(known.url, root, known.archive, known.md5)
        archive = root / known.archive
    note(f"Unpacking {archive} into {root}")
    root.mkdir(parents=True, exist_ok=True)
    # Aside first, so that a part of the set is never taken for all of it.
    with TemporaryDirectory(prefix=f".{name}-", dir=root) as aside:
        extract_archive(archive, aside)
        if not unpacked_in(name, root):  # another sweep may have been quicker
            Path(aside, known.folder).rename(root / known.folder)


def missing(name: str, data_dir: Path) -> str:
    known = OUTLIER_SETS[name]
    return (
        f"{name} is missing: put the folder {known.folder}, the archive {known.url} as "
        f"{known.archive}, or {name}_test.npz in {data_dir}."
    )
