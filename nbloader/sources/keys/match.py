"""Matches the ids in a label file to the images that they name.

Ids that plainly fit one image are matched in bulk, by hashes of their packed bytes. The rest are looked at
one by one.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from urllib.parse import unquote

import numpy as np

from nbloader.errors import SourceError
from nbloader.formatting import counted
from nbloader.options.spec import SPLITS
from nbloader.sources.keys.files import (
    IMAGE_SUFFIXES,
    Files,
    composed,
    glob_matcher,
)
from nbloader.sources.keys.id_folders import (
    FolderFit,
    FolderMatcher,
    is_elsewhere,
    is_web_address,
    unplaced_folders,
)
from nbloader.sources.keys.name_hashes import (
    NameHashes,
    SortedHashes,
    hash_ids,
    hash_names,
    loose_hash,
    mix_hashes,
    pack_paths,
)
from nbloader.sources.keys.namesakes import includes_that_part, without_annotations
from nbloader.sources.keys.split_names import (
    CONTAINERS,
    NO_SPLIT,
    TRAIN,
    loose_splits,
    split_of_file,
    split_of_folder,
)
from nbloader.sources.keys.splits import split_folders_of
from nbloader.sources.model.notes import Note, left_out
from nbloader.sources.model.reading import NO_FILE, Annotations
from nbloader.storage.listing import PackedStrings
from nbloader.storage.locations import without_secrets

_DISGUISED = re.compile(r"[%?]|^[0-9]+\.0$")
_MOST_DESCRIBED = 10_000
_MOST_CHOICES = 4
_IDS_AT_ONCE = 2**17


def has_image_suffix(cell: str) -> bool:
    return _stem(cell, IMAGE_SUFFIXES) is not cell


@dataclass
class _Matching:
    """The ids that are being matched, and what has been noted so far."""

    annotations: Annotations
    notes: list[Note] = field(default_factory=list)
    dropped: list[int] = field(default_factory=list)


class Matcher:
    """Finds the image that an id names, even without folders or extension, or from another machine."""

    def __init__(self, files: Files, include: str | Sequence[str] | None) -> None:
        self.files = files
        self._is_included = glob_matcher(include or "*")
        self._groups: dict[int, dict[int, list[int]]] = {}

    def knows(self, cell: str) -> bool:
        """Tells whether some image has this name, in whatever folder."""
        return any(len(self._named(_folder_and_name(id)[1])) for id in {cell, _undisguised(cell)})

    def match(self, annotations: Annotations) -> Annotations:
        """Returns the annotations with their `rows`, and with a note on each match that was not plain."""
        if annotations.rows is not None:
            return annotations
        entries = _Matching(annotations)
        base = annotations.name[: annotations.name.rfind("/") + 1]
        ids = hash_ids(annotations.ids, self._suffixes)
        # Ids share few folders, so each is fitted once. `codes` has each id's position among them.
        _, firsts, codes = np.unique(ids.folders, return_index=True, return_inverse=True)
        folders = [_folder_and_name(annotations.ids[entry])[0] for entry in firsts.tolist()]
        fits = [self._folders.fit(folder, base) for folder in folders]
        splits = annotations.splits
        if splits is None:
            splits = np.full(len(codes), split_of_file(annotations.name), np.int8)

        rows, is_loose, is_known = self._match_in_bulk(ids, codes, fits)
        is_url = np.array(list(map(is_web_address, folders)), bool)[codes]
        narrowed = []
        for entry in np.flatnonzero((rows == NO_FILE) & (is_known | is_url)).tolist():
            name = _folder_and_name(annotations.ids[entry])[1]
            found, is_loose[entry] = self._best(name, fits[codes[entry]])
            if len(found) > 1:
                found = self._narrowed(found, int(splits[entry]), annotations.describe(entry))
                narrowed.append(entry)
            if found:
                rows[entry] = found[0]

        outranked = _drop_outranked(rows, np.array([fit.rank for fit in fits], np.int64), codes, is_loose)
        self._note(entries, rows, np.flatnonzero(is_loose), "in another letter case or without leading zeros")
        self._note(
            entries, rows, np.array(narrowed, int), "with several files by their folders or by include="
        )

        lost = np.flatnonzero((rows == NO_FILE) & ~np.isin(codes, outranked))
        if len(lost):
            self._match_disguised(entries, rows, lost, base)
            open_folders = unplaced_folders(folders, fits, np.unique(codes[rows != NO_FILE]))
            lost = lost[(rows[lost] == NO_FILE) & open_folders[codes[lost]]]
            self._match_by_name_alone(entries, rows, lost, ids)

        self._note_addresses(entries, rows, np.array(list(map(is_elsewhere, folders, fits)), bool)[codes])
        says_split = np.array([split_of_folder(folder) != NO_SPLIT for folder in folders], bool)[codes]
        self._drop_other_splits(entries, rows, np.where(says_split, NO_SPLIT, splits))
        return replace(
            annotations,
            rows=rows,
            notes=[*annotations.notes, *entries.notes],
            dropped=[*annotations.dropped, *entries.dropped],
        )

    @cached_property
    def _folders(self) -> FolderMatcher:
        return FolderMatcher(self.files)

    @cached_property
    def _keys(self) -> PackedStrings:
        keys = self.files.listing.keys
        if not keys.text.isascii() or b"\\" in keys.text:
            return pack_paths(list(self.files.keys(self.files.images)))
        return keys if len(keys) == len(self.files.images) else self.files.keys(self.files.images)

    @cached_property
    def _suffixes(self) -> frozenset[str]:
        """Returns the images' extensions, among them those of the files that a decoder reads."""
        others = self.files.images[self._plain_images.suffixes == 0]
        found = (re.search(r"\.[a-z][a-z0-9]{0,6}$", key.lower()) for key in self.files.keys(others))
        return frozenset([*IMAGE_SUFFIXES, *(match[0] for match in found if match)])

    @cached_property
    def _plain_images(self) -> NameHashes:
        return hash_names(self._keys, IMAGE_SUFFIXES)

    @cached_property
    def _images(self) -> NameHashes:
        has_others = len(self._suffixes) > len(IMAGE_SUFFIXES)
        return hash_names(self._keys, self._suffixes) if has_others else self._plain_images

    @cached_property
    def _by_name(self) -> SortedHashes:
        return SortedHashes(self._images.loose)

    @cached_property
    def _by_name_and_folder(self) -> SortedHashes:
        return SortedHashes(mix_hashes(self._images.loose, self.files.folder_of[self.files.images]))

    @cached_property
    def _folder_splits(self) -> np.ndarray:
        """Returns the split that each of the source's folders is named for."""
        layout = split_folders_of(self.files)
        return np.array(list(map(layout.number_of, self.files.folders)))

    def _key(self, row: int) -> str:
        return self.files.listing.keys[row]  # type: ignore[no-any-return]

    def _named(self, name: str) -> np.ndarray:
        """Returns the rows whose names may be this one, but for extension, letter case and leading zeros."""
        positions = self._by_name.all_of(loose_hash(_stem(name, self._suffixes)))
        return self.files.images[positions if name else positions[:0]]

    def _match_in_bulk(
        self, ids: NameHashes, codes: np.ndarray, fits: list[FolderFit]
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the rows that are plain, whether each lacks leading zeros, and whether a name is known."""
        rows, (is_loose, is_known) = np.empty(len(codes), np.int64), np.empty((2, len(codes)), bool)
        for first in range(0, len(codes), _IDS_AT_ONCE):  # The arrays in between take 100 bytes for each id.
            some = slice(first, first + _IDS_AT_ONCE)
            some_ids = NameHashes(*(each[some] for each in ids))
            rows[some], is_loose[some], is_known[some] = self._match_some(some_ids, codes[some], fits)
        return rows, is_loose, is_known

    def _match_some(
        self, ids: NameHashes, codes: np.ndarray, fits: list[FolderFit]
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        images = self._images
        at, is_known, is_unique = self._by_name.find(ids.loose)
        width, folder_of = len(self.files.folders), self.files.folder_of[self.files.images[at]]
        pairs, pair_of = np.unique((codes * width + folder_of)[is_unique], return_inverse=True)
        fitting = [any(pair % width in tier for tier in fits[pair // width].tiers) for pair in pairs.tolist()]
        is_placed = np.zeros(len(codes), bool)
        is_placed[is_unique] = np.array(fitting, bool)[pair_of]

        # Where many images share a name, the id's folder mostly tells which one it means.
        if len(shared := np.flatnonzero(is_known & ~is_unique)):
            likeliest = [next(filter(None, fit.tiers), set()) for fit in fits]
            folders = np.array([min(tier) if len(tier) == 1 else width for tier in likeliest])[codes[shared]]
            wanted = mix_hashes(ids.loose[shared], folders)
            at[shared], _, is_placed[shared] = self._by_name_and_folder.find(wanted)

        is_spelt = (ids.stems == images.stems[at]) & (
            (ids.suffixes == 0) | (ids.suffixes == images.suffixes[at])
        )
        is_loose = is_placed & is_unique & ~is_spelt & ids.are_digits & (ids.suffixes == 0)
        is_loose &= ids.lengths < images.lengths[at]
        is_matched = is_placed & (is_spelt | is_loose) & (ids.lengths > 0)
        return np.where(is_matched, self.files.images[at], NO_FILE), is_loose, is_known

    def _best(self, name: str, fit: FolderFit) -> tuple[list[int], bool]:
        """Returns the rows that fit a name best, and whether they fit it only loosely."""
        if not len(rows := self._named(name)):
            return [], False
        group = self._groups.get(first := int(rows[0]))
        if group is None:
            group = defaultdict(list)
            for row, folder in zip(rows.tolist(), self.files.folder_of[rows].tolist(), strict=True):
                group[folder].append(row)
            if len(rows) > 2:
                self._groups[first] = group
        for is_like in (self._is_spelt, self._is_loosely):
            for tier in fit.tiers:
                near = [row for folder in group.keys() & tier for row in group[folder]]
                if found := [row for row in near if is_like(name, self._name(row))]:
                    return sorted(found), is_like == self._is_loosely
        return [], False

    def _name(self, row: int) -> str:
        return composed(self._key(row).rpartition("/")[2])

    def _is_spelt(self, id: str, name: str) -> bool:
        return id in (name, _stem(name, self._suffixes))

    def _is_loosely(self, id: str, name: str) -> bool:
        """Allows for Windows, which ignores letter case, and spreadsheets, which drop leading zeros."""
        id, name = id.casefold(), name.casefold()
        stem = _stem(name, self._suffixes)
        return id in (name, stem) or (id.isdecimal() and stem == id.zfill(len(stem)))

    def _narrowed(self, rows: list[int], split: int, entry: str) -> list[int]:
        """Returns, of several files that an id fits, the one that include= or the entry's split points to."""
        kept = [row for row in rows if self._is_included(self._key(row))]
        if len(kept) > 1 and split != NO_SPLIT:
            kept = [row for row in kept if self._folder_splits[self.files.folder_of[row]] == split] or kept
        if len(kept) > 1:
            photos = without_annotations(list(map(self._key, kept)))
            kept = [row for row in kept if self._key(row) in photos]
        if len(kept) > 1:
            keys = [self._key(row) for row in sorted(kept, key=self._is_held_out)]
            # The label file may be named for one of the folders, as "Labels of site 2.csv" is.
            keys.sort(key=lambda key: key.partition("/")[0] not in entry.rpartition(": ")[0])
            raise SourceError(
                f"{entry} fits both {self._key(kept[0])} and {self._key(kept[1])}. Write more of its path "
                "and its extension in the labels.",
                code="fits-both",
                choices=includes_that_part(keys)[:_MOST_CHOICES],
            )
        return kept

    def _is_held_out(self, row: int) -> bool:
        return bool(self._folder_splits[self.files.folder_of[row]] > TRAIN)

    def _match_disguised(self, entries: _Matching, rows: np.ndarray, lost: np.ndarray, base: str) -> None:
        """Matches ids that a labelling tool wrote as addresses of its own, or pandas as floats."""
        taken, matched = np.isin(np.arange(len(self.files.listing)), rows), []
        for entry in lost.tolist():
            if _DISGUISED.search(id := entries.annotations.ids[entry]):
                folder, name = _folder_and_name(_undisguised(id))
                found = self._best(name, self._folders.fit(folder, base))[0]
                if len(found) == 1 and not taken[found[0]]:
                    rows[entry] = found[0]
                    matched.append(entry)
        self._note(entries, rows, np.array(matched, int), "after undoing a URL's escapes or a number's .0")

    def _match_by_name_alone(
        self, entries: _Matching, rows: np.ndarray, lost: np.ndarray, ids: NameHashes
    ) -> None:
        """Matches ids whose folders mean nothing here, where one image and one id have that name."""
        claims: dict[int, list[int]] = defaultdict(list)
        for entry in lost.tolist():
            folder, name = _folder_and_name(_undisguised(entries.annotations.ids[entry]))
            found = [row for row in self._named(name)[:8].tolist() if self._is_spelt(name, self._name(row))]
            if len(found) == 1 and len(self._named(name)) <= 8:
                splits = {split_of_folder(folder), int(self._folder_splits[self.files.folder_of[found[0]]])}
                if len(splits - {NO_SPLIT}) < 2:  # An id in train/ never means an image in test/.
                    claims[found[0]].append(entry)
        if not claims:
            return
        # An id in a folder that the source does have may mean a deleted file of the same name.
        rivals = set(np.delete(ids.stems, lost).tolist())
        taken, matched = set(rows.tolist()), []
        for row, claimants in claims.items():
            is_one_id = len({entries.annotations.ids[entry] for entry in claimants}) == 1
            if is_one_id and row not in taken and int(ids.stems[claimants[0]]) not in rivals:
                rows[claimants] = row
                matched += claimants
        for entry in matched:
            self._require_no_other_class(entries.annotations, entry, int(rows[entry]))
        how = "by the file's name alone, as the source lacks the folders"
        self._note(entries, rows, np.array(sorted(matched), int), how)

    def _require_no_other_class(self, annotations: Annotations, entry: int, row: int) -> None:
        """Refuses fox/2.jpg for dog/2.jpg, where both folders may be classes that number their own images."""
        in_id = _folder_and_name(annotations.ids[entry])[0]
        in_source = self.files.folders[self.files.folder_of[row]]
        names = [folder[:-1].rpartition("/")[2] for folder in (in_id, in_source)]
        if in_id.count("/") == 1 and not any(map(_says_nothing, names)):
            raise SourceError(
                f"{annotations.describe(entry)} names a folder that {self.files.store.root} lacks. "
                f"{self._key(row)} has that file name, but may be another image. If it is the same, take the "
                "folders out of the ids.",
                code="other-folder",
                choices=[{"labels": "folders", "key_column": None, "label_column": None}],
            )

    def _note_addresses(self, entries: _Matching, rows: np.ndarray, is_foreign: np.ndarray) -> None:
        """Says so where a table's ids are addresses elsewhere, and only their file names fit the source."""
        matched = np.flatnonzero(is_foreign & (rows != NO_FILE))
        if entries.annotations.columns is None or not len(matched):
            return
        first = int(matched[0])
        text = (
            f"Matched {{count}} to files of the source by name alone, such as {self._key(int(rows[first]))} "
            f"for {without_secrets(entries.annotations.ids[first])}. To read the images at those addresses, "
            "give the table itself as the source."
        )
        keys = self.files.keys(rows[matched])
        entries.notes.append(Note(text, keys, True, "addresses-by-name", len(matched), "address"))

    def _drop_other_splits(self, entries: _Matching, rows: np.ndarray, splits: np.ndarray) -> None:
        """Leaves out rows of one split whose own image is gone, and which fit another split's by name."""
        if (splits == NO_SPLIT).all():
            return
        of_image = self._folder_splits[self.files.folder_of[self.files.images]]
        found = np.where(rows == NO_FILE, NO_SPLIT, self._folder_splits[self.files.folder_of[rows]])
        crossed = (splits != NO_SPLIT) & (found != NO_SPLIT) & (found != splits)
        for own, other in sorted(set(zip(splits[crossed].tolist(), found[crossed].tolist(), strict=True))):
            chosen = np.flatnonzero((splits == own) & (found == other))
            # Validation is often listed from train/, and a file named train.csv may label the whole source.
            if not (found[splits == own] == own).any():
                continue
            theirs = self._images.stems[of_image == other]
            share_names = np.isin(theirs, self._images.stems[of_image == own]).any()
            if share_names or (entries.annotations.splits is None and 2 * len(chosen) <= len(theirs)):
                why = f"without a file in {SPLITS[own]}, though {SPLITS[other]} has one of that name"
                entries.notes += left_out(
                    "row", why, list(map(entries.annotations.describe, chosen.tolist()))
                )
                entries.dropped += chosen.tolist()
                rows[chosen] = NO_FILE

    def _note(self, entries: _Matching, rows: np.ndarray, some: np.ndarray, how: str) -> None:
        if len(some := some[rows[some] != NO_FILE]):
            items: Sequence[str] = self.files.keys(rows[some])
            if len(some) <= _MOST_DESCRIBED:
                items = [
                    f"{entries.annotations.describe(entry)} is {key}"
                    for entry, key in zip(some.tolist(), items, strict=True)
                ]
            entries.notes.append(Note(f"Matched {counted(len(some), 'id')} {how}.", items, code="matched"))


def _drop_outranked(
    rows: np.ndarray, ranks: np.ndarray, codes: np.ndarray, is_loose: np.ndarray
) -> np.ndarray:
    """Where ids compete for a file, keeps the one with the longest ending. Returns the folders that lose.

    A folder that loses is some other folder, so none of its ids match.
    """
    if is_loose.any():
        rows[is_loose & np.isin(rows, rows[~is_loose])] = NO_FILE
    if len(np.unique(ranks)) < 2:
        return codes[:0]
    best = np.zeros(rows.max(initial=0) + 2, np.int64)
    np.maximum.at(best, rows, ranks[codes])
    lost = np.unique(codes[(rows != NO_FILE) & (ranks[codes] < best[rows])])
    rows[np.isin(codes, lost)] = NO_FILE
    return lost


def _says_nothing(folder: str) -> bool:
    """Tells whether a folder's name cannot be a class."""
    return not folder or folder.lower() in (*CONTAINERS, "data", ".") or bool(loose_splits(folder))


# Names


def _folder_and_name(id: str) -> tuple[str, str]:
    folder, slash, name = composed(id).replace("\\", "/").rpartition("/")
    if ":" in folder and is_web_address(folder):
        name = composed(unquote(name.partition("?")[0]))
    return folder + slash, name


def _undisguised(id: str) -> str:
    """Returns the path in an address such as Label Studio's /data/local-files/?d=a%20b.png, or 7 for 7.0."""
    if not _DISGUISED.search(id):
        return id
    address, _, query = id.partition("?")
    paths = (unquote(part.partition("=")[2]) for part in query.split("&"))
    return next(filter(has_image_suffix, paths), unquote(address).removesuffix(".0"))


def _stem(name: str, suffixes: Collection[str]) -> str:
    """Takes an image's extension off a name, and returns the name itself where it has none."""
    stem, dot, extension = name.rpartition(".")
    return stem if stem and dot + extension.lower() in suffixes else name


class OwnKeysMatcher(Matcher):
    """Matches the ids of the table that is the source itself, so that each is its own row's key."""

    def knows(self, cell: str) -> bool:
        return bool(cell) and cell.encode(errors="surrogateescape") in self.files.listing.keys.text

    def match(self, annotations: Annotations) -> Annotations:
        keys = self.files.listing.keys
        if len(annotations.ids) == len(keys):
            return replace(annotations, rows=np.arange(len(keys)))
        firsts = dict(zip(reversed(list(keys)), reversed(range(len(keys))), strict=True))  # as for boxes
        return replace(
            annotations, rows=np.array([firsts.get(id, NO_FILE) for id in annotations.ids], np.int64)
        )
