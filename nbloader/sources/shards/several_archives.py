"""Opens a folder of several archives that are no shards, such as a zip for each class or split."""

import re
from collections.abc import Sequence

import numpy as np

from nbloader.errors import Note, SourceError
from nbloader.formatting import counted
from nbloader.options.spec import LoaderSpec
from nbloader.sources.keys.files import Files, OpenedSource
from nbloader.sources.keys.namesakes import is_named_as_images, is_named_as_masks
from nbloader.sources.keys.split_names import loose_splits
from nbloader.sources.model.notes import some_of
from nbloader.sources.shards.member_notes import member_notes
from nbloader.storage.archives.mounted import MountedArchives
from nbloader.storage.archives.store import ARCHIVE_SUFFIXES, ArchiveStore

_ARCHIVE_ENDING = re.compile(rf"(?i)({'|'.join(map(re.escape, ARCHIVE_SUFFIXES))})$")


def are_images_and_labels(tars: Sequence[str]) -> bool:
    """Tells images.tar beside annotations.tar from shards, which are numbered and hold whole samples."""
    names = [name for name in tars if not re.search(r"\d{3}", name)]
    return any(map(is_named_as_images, names)) and any(map(is_named_as_masks, names))


def several_archives(files: Files, rows: np.ndarray, spec: LoaderSpec) -> OpenedSource:
    """Reads each archive as a folder of its name, so that one may be a class, a split or the labels."""
    text = f"Each of the {counted(len(rows), 'archive')} is read as a folder of its name."
    notes = [Note(text, files.keys(rows), code="archives-as-folders")]
    mounts: dict[str, ArchiveStore] = {}
    with_own_folders = []
    # While these stores live, those for the folders within them share their indexes.
    archives = [ArchiveStore(files.store, ref, spec) for ref in map(files.listing.ref, rows.tolist())]
    for whole in archives:
        ref = whole.archive
        members = Files.of(whole, whole.list())
        notes += member_notes(members, whole, spec)
        folder, inside = _folder_for(ref.key, members)
        for other, archive in mounts.items():
            if f"{folder}/".startswith(f"{other}/") or other.startswith(f"{folder}/"):
                raise SourceError(
                    f"{whole.archive_url} and {archive.archive_url} would unpack into one folder. Name one "
                    "of them as the source, or give a list of those that belong together.",
                    code="several-archives",
                )
        if len(members.folder_numbers(members.images)) > 1 and not _is_named_as_a_part(folder):
            with_own_folders.append(ref.key)
        mounts[folder] = ArchiveStore(files.store, ref, spec, inside)
    if len(with_own_folders) > 1 and spec.labels_text == "auto" and not spec.include:
        raise SourceError(
            f"The archives {some_of(with_own_folders, 4)} in {files.store.root} may be classes, but each has "
            "folders of its own. To read them as whole data sets, name one, or give a list of them.",
            code="several-archives",
            choices=[{"labels": "subfolders"}, {"labels": "folders"}, {"labels": "none"}],
        )
    store = MountedArchives(files.store, mounts, files.listing.take(np.setdiff1d(files.others, rows)))
    return OpenedSource(store, store.list(), tuple(notes))


def _is_named_as_a_part(folder: str) -> bool:
    """Tells whether an archive is named as one part of a data set: a split, its images or its masks."""
    return bool(loose_splits(folder)) or is_named_as_images(folder) or is_named_as_masks(folder)


def _folder_for(key: str, members: Files) -> tuple[str, str]:
    """Returns the folder that an archive stands for, and the folder within it that is shown there.

    An archive such as pets.zip or pets-001.zip that holds nothing but pets/ stands for that folder.
    """
    path = _ARCHIVE_ENDING.sub("", key)
    above, name = path[: path.rfind("/") + 1], path.rpartition("/")[2]
    visible = np.union1d(members.images, members.others)
    tops = {folder.partition("/")[0] for folder in members.folders_holding(visible)}
    top = min(tops, default="")
    if len(tops) == 1 and top and re.match(rf"{re.escape(top)}([\W_]|$)", name):
        return above + top, top
    return path, ""
