"""Finds the pictures in folders, and tells classes from sites."""

import logging
import os
from collections.abc import Iterator
from pathlib import Path

from fedopt.core.errors import InputError
from fedopt.data.reading.pixels import SUFFIXES
from fedopt.data.reading.site_schema import casefolded

MOST_FILES = 10_000_000
TEST_FOLDERS = ("test", "val", "valid", "validation")
SYSTEM_FILES = ("__macosx", "@eadir", "thumbs.db", "desktop.ini")

log = logging.getLogger(__name__)

Listing = list[tuple[str, ...]]  # each picture's path below some folder, in parts


def list_pictures(root: Path) -> Listing:
    """Sorted, so that every machine numbers them alike. Hidden files and clutter are passed over."""
    pictures: Listing = []
    others = []
    for parts in _walk(str(root), (), frozenset()):
        if os.path.splitext(parts[-1])[1].lower() in SUFFIXES:  # noqa: PTH122 (ten times as quick)
            pictures.append(parts)
        else:
            others.append(parts)
        if len(pictures) + len(others) > MOST_FILES:
            raise InputError(f"{root} is over the limit of {MOST_FILES:,} files")
    if not pictures:
        seen = f", only files such as {Path(*others[0])}" if others else ""
        raise InputError(f"{root} has no pictures ({' '.join(sorted(SUFFIXES))}){seen}")
    report_skipped(root, others, "are not pictures")
    return sorted(pictures)


def by_folder(root: Path, listing: Listing) -> dict[str, Listing]:
    folders: dict[str, Listing] = {}
    for parts in listing:
        if len(parts) > 1:
            folders.setdefault(parts[0], []).append(parts[1:])
    if not folders:
        raise InputError(f"{root}: put its pictures in one folder for each class")
    report_skipped(root, [parts for parts in listing if len(parts) == 1], "lie outside the class folders")
    return folders


def train_and_test(root: Path, listing: Listing) -> list[tuple[Path, Listing]]:
    """The folders `train` and `test` (or `val`) if that is what `root` holds, or else `root` itself."""
    names = {casefolded(name): name for name in {parts[0] for parts in listing if len(parts) > 1}}
    nested = any(len(parts) > 2 and parts[0] == names.get("train") for parts in listing)
    if not nested or not set(names) <= {"train", *TEST_FOLDERS}:
        return [(root, listing)]
    folders = by_folder(root, listing)
    tests = [names[name] for name in TEST_FOLDERS if name in names]
    for unused in tests[1:]:
        log.warning("%s is not used: %s is the test data", root / unused, root / tests[0])
    return [(root / name, folders[name]) for name in (names["train"], *tests[:1])]


def holds_sites(root: Path, listing: Listing) -> bool:
    """Whether most pictures lie in SITE/CLASS/ and not in CLASS/."""
    deep = [parts for parts in listing if len(parts) > 2]
    if 2 * len(deep) <= len(listing):
        return False
    pairs = {(parts[0], casefolded(parts[1])) for parts in deep}
    if len({site for site, _ in pairs}) > 1 and len({inner for _, inner in pairs}) == len(pairs):
        raise InputError(
            f"{root}: in {Path(*deep[0])}, is '{deep[0][0]}' a site or a class? No two top folders "
            "have a folder name in common. Set data.layout=sites or data.layout=classes."
        )
    return True


def report_skipped(root: Path, files: Listing, reason: str) -> None:
    if files:
        log.warning("%s: skipped files that %s: %d, such as %s", root, reason, len(files), Path(*min(files)))


def _walk(folder: str, parts: tuple[str, ...], above: frozenset[int]) -> Iterator[tuple[str, ...]]:
    try:
        status = os.stat(folder)  # noqa: PTH116
        if (identity := hash((status.st_dev, status.st_ino))) in above:  # a link back up
            return
        with os.scandir(folder) as found:
            entries = [e for e in found if not e.name.startswith(".") and e.name.lower() not in SYSTEM_FILES]
    except OSError as error:
        raise InputError(f"cannot read the folder {folder}: {error.strerror}") from None
    for entry in entries:
        if entry.is_dir():
            yield from _walk(entry.path, (*parts, entry.name), above | {identity})
        elif entry.is_file() or entry.is_symlink():
            yield (*parts, entry.name)
