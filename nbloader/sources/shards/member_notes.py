"""Tells of the members of an archive that are not read as they stand."""

import numpy as np

from nbloader.errors import Note, SourceError
from nbloader.formatting import counted
from nbloader.options.spec import LoaderSpec
from nbloader.sources.keys.files import Files
from nbloader.sources.shards.webdataset import archive_notes
from nbloader.storage.archives.members import FAULTS, Storage, storage_of
from nbloader.storage.archives.store import ARCHIVE_SUFFIXES, ArchiveStore


def ending_in(suffixes: str | tuple[str, ...], files: Files) -> np.ndarray:
    """Returns the rows of the files that are no images and have one of these endings."""
    return files.others[[key.lower().endswith(suffixes) for key in files.keys(files.others)]]


def member_notes(files: Files, store: ArchiveStore, spec: LoaderSpec) -> list[Note]:
    """Tells of the members that are not read as they stand: links, repeats, archives and faulty ones."""
    visible = np.union1d(files.images, files.others)
    repeated = store.within(store.members.repeated)
    if repeated:
        repeated = sorted(set(repeated).intersection(files.keys(visible)))
    notes = archive_notes(store.root, store.within(store.members.links), repeated, (), spec)
    if nested := list(files.keys(ending_in(ARCHIVE_SUFFIXES, files))):
        text = (
            f"Ignored {counted(len(nested), 'archive')} inside this one. To read them, unpack the outer one."
        )
        notes.append(Note(text, nested, warning=True))
    return notes + _fault_notes(files, files.images if len(files.images) else visible)


def _fault_notes(files: Files, rows: np.ndarray) -> list[Note]:
    """Tells of the members that cannot be read, and refuses an archive in which most cannot."""
    notes, storage = [], storage_of(files.listing)[rows]
    for kind in np.intersect1d(storage, list(FAULTS)).tolist():
        keys, (cause, fix) = files.keys(rows[storage == kind]), FAULTS[Storage(kind)]
        text = f"{files.store.url(keys[0])} cannot be read: {cause}."
        if len(keys) > 1:
            text += f" The same holds for {counted(len(keys) - 1, 'other member')}."
        text += f" {fix}"
        if len(keys) > len(rows) / 2:
            raise SourceError(text)
        notes.append(Note(f'{text} on_error="skip" leaves such images out.', keys, warning=True))
    return notes
