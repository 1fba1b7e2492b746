"""Opens a source that may be packed, and tells what it holds: files, one archive, or shards of some kind."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice

import numpy as np

from nbloader.errors import Note, SourceError
from nbloader.formatting import counted
from nbloader.options.spec import LoaderSpec
from nbloader.sources.keys.files import Files, OpenedSource, glob_matcher
from nbloader.sources.model.notes import some_of
from nbloader.sources.shards.beside import with_neighbours
from nbloader.sources.shards.contents import ShardContents
from nbloader.sources.shards.manifest import JOB, MANIFEST, listed
from nbloader.sources.shards.member_notes import ending_in, member_notes
from nbloader.sources.shards.parquet import holds_images, parquet_contents
from nbloader.sources.shards.several_archives import are_images_and_labels, several_archives
from nbloader.sources.shards.versions import one_version
from nbloader.sources.shards.webdataset import webdataset_contents
from nbloader.storage.archives.members import UNPACK
from nbloader.storage.archives.readers import for_each
from nbloader.storage.archives.store import ARCHIVE_SUFFIXES, TAR_SUFFIXES, ArchiveStore, archive_inside
from nbloader.storage.listing import Listing, ObjectRef
from nbloader.storage.opening import file_at, open_folder, open_store
from nbloader.storage.store import Store

PARQUET = ".parquet"
MOST_SHARDS_IN_RANGE = 100_000
_RANGE = re.compile(r"\{(-?[0-9]+)\.\.(-?[0-9]+)")
_BRACES = re.compile(r"\{[0-9]+\.\.[0-9]+\}|\{[^{}]*,[^{}]*\}")
_PACKED_SUFFIXES = (*ARCHIVE_SUFFIXES, PARQUET)
_OTHER_ARCHIVES = (".7z", ".rar", ".gz", ".bz2", ".xz", ".zst")
#: A source whose path and keys hold none of these is plain files.
PACKED_MARKS = (*_PACKED_SUFFIXES, *_OTHER_ARCHIVES, MANIFEST, JOB)
#: With more shards in a range than this, one listing is quicker than a request for each.
_MOST_LOOKUPS = 256
_MOST_ILLUSTRATIONS = 16


def open_named(location: str, spec: LoaderSpec) -> OpenedSource:
    """Opens a source whose own path may name an archive, a Parquet file or a range of shards."""
    if location.lower().endswith(_PACKED_SUFFIXES) and not os.path.exists(location):
        if _BRACES.search(location):
            return _range_of_shards(location, spec)
        folder, name = os.path.split(location)
        if "*" in name and not file_at(location, spec):
            raise SourceError(
                f"A source is no glob. Name the folder, {folder}, and choose with split= or with "
                f'include="{name}/*", or name shards with a range, as in train-{{000..127}}.tar.'
            )
    if location.lower().endswith(PARQUET) and (found := file_at(location, spec)):
        return _only_shards(found[0], [found[1]])
    if (
        location.lower().endswith(_OTHER_ARCHIVES)
        and not location.lower().endswith(TAR_SUFFIXES)
        and file_at(location, spec)
    ):
        raise SourceError(
            f"{location} cannot be read in place: only .zip, .tar, .tar.gz and .tgz can. {UNPACK}"
        )
    store = open_store(location, spec)
    if isinstance(store, ArchiveStore):
        return _archive(store, spec, may_have_siblings=True)
    return open_listed(store, _listing_of(store, spec), spec)


def open_listed(store: Store, listing: Listing, spec: LoaderSpec) -> OpenedSource:
    """Opens a folder that may hold archives, shards or a written data set."""
    if _is_written(listing):
        return OpenedSource(store, listing, is_written=True)
    return _folder_with_archives(store, listing, spec)


def shard_contents(store: Store, shard_files: Listing, spec: LoaderSpec) -> ShardContents:
    """Reads the index of WebDataset shards or Parquet files."""
    shard_files = one_version(store, shard_files, spec)
    if shard_files.keys[0].lower().endswith(PARQUET):
        return parquet_contents(store, shard_files, spec)
    return webdataset_contents(store, shard_files, spec)


def _listing_of(store: Store, spec: LoaderSpec) -> Listing:
    """Lists a folder. Where it is missing and named like an archive, the error names the nearest file."""
    try:
        return store.list()
    except SourceError:
        folder, name = os.path.split(store.root)
        if not name.lower().endswith(_PACKED_SUFFIXES) or os.path.exists(store.root) or folder.endswith(":"):
            raise
        if hint := open_folder(folder, spec).suggest(name):
            raise SourceError(f"There is no file {store.root}.{hint}") from None
        raise


def _is_written(listing: Listing) -> bool:
    return any(listed(listing, name) for name in (MANIFEST, JOB))


def _has_samples(files: Files, spec: LoaderSpec) -> bool:
    """Tells whether files are samples as they lie. With a decoder, `include` says which are."""
    if len(files.images) or not (spec.decoder and spec.include):
        return bool(len(files.images))
    loose = files.keys(np.setdiff1d(files.others, ending_in(_PACKED_SUFFIXES, files)))
    globs = [spec.include] if isinstance(spec.include, str) else spec.include
    return any(any(map(glob_matcher(glob), loose)) for glob in globs)


def _folder_with_archives(store: Store, listing: Listing, spec: LoaderSpec) -> OpenedSource:
    files = Files.of(store, listing)
    zips, tars, tables = (ending_in(suffixes, files) for suffixes in (".zip", TAR_SUFFIXES, PARQUET))
    archives = np.union1d(zips, tars)
    if _has_samples(files, spec) and not _are_illustrations(files, archives, tables, spec):
        return OpenedSource(store, listing)
    if len(archives) == 1:
        ref = listing.ref(int(archives[0]))
        opened = _archive(ArchiveStore(store, ref, spec), spec, may_have_siblings=False)
        if opened.shards is not None:
            return OpenedSource(store, listing, shards=archives)
        note = Note(f"The folder's images are in one archive, so {ref.key} is read in its place.")
        opened = opened._replace(notes=(note, *opened.notes))
        return with_neighbours(opened, store, listing.take(np.setdiff1d(files.others, archives)))
    if len(zips) or are_images_and_labels(files.keys(tars)):
        return several_archives(files, archives, spec)
    rows = tars if len(tars) else tables  # img2dataset puts a table of captions beside each tar
    if not len(rows):
        return OpenedSource(store, listing)
    if inner := [key for key in files.keys(files.others) if key.rpartition("/")[2] in (MANIFEST, JOB)]:
        raise SourceError(
            f"{store.root} holds a data set that transform_dataset wrote. Name its own folder, "
            f"{store.url(inner[0]).rpartition('/')[0]}, or give a list of such folders as the source."
        )
    return OpenedSource(store, listing, shards=rows)


def _are_illustrations(files: Files, archives: np.ndarray, tables: np.ndarray, spec: LoaderSpec) -> bool:
    """Tells whether the loose images only illustrate a data set that is packed, as a cover.png does."""
    sizes, count = files.listing.sizes, len(files.images)
    packed = np.union1d(archives, tables)
    if not count or spec.include or not len(packed):
        return False
    ratio = sizes[packed].sum() / max(sizes[files.images].sum(), 1)
    is_few = (count <= 2 and ratio > 0.1) or (count <= _MOST_ILLUSTRATIONS and ratio > 10)
    if not is_few and ratio <= 10:
        return False
    if not len(archives) and not holds_images(files.store, files.listing.ref(int(tables[0]))):
        return False
    if len(files.folder_numbers(files.images)) > 1 and count > 2:  # Class folders stay the labels.
        return False
    if is_few:
        return True
    raise SourceError(
        f"{files.store.root} holds {counted(count, 'loose image')}, and the far larger "
        f"{some_of(files.keys(packed), 3)}. To read an archive or shards, name them as the source.",
        code="loose-or-packed",
        choices=[{"include": "*"}],
    )


def _archive(store: ArchiveStore, spec: LoaderSpec, may_have_siblings: bool) -> OpenedSource:
    listing = store.list()
    files = Files.of(store, listing)
    inner = files.keys(ending_in(_PACKED_SUFFIXES, files))
    if len(inner) and not _has_samples(files, spec):
        raise archive_inside(store.root, some_of(inner, 3))
    if store.root == store.archive_url and _is_shard(store, files, spec, may_have_siblings):
        _refuse_written(store.outer, store.archive)
        return _only_shards(store.outer, [store.archive])
    return OpenedSource(store, listing, tuple(member_notes(files, store, spec)))


def _is_from_img2dataset(store: ArchiveStore) -> bool:
    """A small set of img2dataset's has one shard, which only the file beside it tells from any other tar."""
    found = re.fullmatch(r"(.*?\d+)\.tar", store.archive.key)
    with suppress(SourceError):
        return bool(found and store.outer.stat(f"{found[1]}_stats.json"))
    return False


def _is_shard(store: ArchiveStore, files: Files, spec: LoaderSpec, may_have_siblings: bool) -> bool:
    """Tells whether one tar is a shard: by its .cls members, its masks or pairs, or the files beside it."""
    if not store.archive.key.lower().endswith(TAR_SUFFIXES):
        return False
    if _is_from_img2dataset(store) or _has_members_for_its_images(store, files, spec):
        return True
    # In a series, class folders still show an archive of files, such as part1.tar.
    has_one_folder = len(files.folder_numbers(files.images)) == 1
    return may_have_siblings and has_one_folder and _is_one_of_a_series(store)


def _has_members_for_its_images(store: ArchiveStore, files: Files, spec: LoaderSpec) -> bool:
    """Tells whether some image has its class, mask or pair in a member of its own name, as a.cls is."""
    endings = ["cls", *(name for name in (spec.masks, spec.pairs) if isinstance(name, str))]
    for key in files.keys(files.images[:: max(len(files.images) // 16, 1)]):
        # A sample's name ends at the first dot in WebDataset, and at the last one in other tools.
        for stem in {re.sub(r"\.[^/]*$", "", key), key.rpartition(".")[0]}:
            if any(store.stat(f"{stem}.{ending}") for ending in endings):
                return True
    return False


def _is_one_of_a_series(store: ArchiveStore) -> bool:
    """Tells whether a file beside the archive has the same name but for its digits."""
    name = store.archive.key
    if not re.search("[0-9]", name):
        return False
    try:
        siblings = store.outer.browse().files
    except SourceError:  # A role may be allowed to read the object and not to list its folder.
        return False
    pattern = re.sub("[0-9]", "0", name)
    return any(each != name and re.sub("[0-9]", "0", each) == pattern for each in siblings)


def _refuse_written(folder: Store, shard: ObjectRef) -> None:
    """Our own shards hold their keys, classes and fields in a way that only their manifest explains."""
    above, name = shard.key[: shard.key.rfind("/") + 1], shard.key.rpartition("/")[2]
    if re.fullmatch(r"[a-z]+-[0-9]{6,}-[0-9]{3,}\.tar", name) and (
        folder.stat(above + MANIFEST) or folder.stat(above + JOB)
    ):
        raise SourceError(
            f"{folder.url(shard.key)} is a shard of a data set that transform_dataset wrote. Name its "
            f"folder, {folder.url(above).rstrip('/')}, and choose samples with split=, include= or limit=."
        )


def _only_shards(store: Store, refs: Sequence[ObjectRef]) -> OpenedSource:
    return OpenedSource(store, Listing.of(refs), shards=np.arange(len(refs)))


def _range_of_shards(location: str, spec: LoaderSpec) -> OpenedSource:
    """Opens the shards that braces name, as in train-{000..127}.tar or {train,val}-{0..3}.tar."""
    if location.lower().endswith(".zip"):
        raise SourceError(f"A range names tar or Parquet shards. For the zips of {location}, give a list.")
    cut = _BRACES.split(location)[0].rfind("/")
    store, pattern = open_folder(location[:cut] or "/", spec), location[cut + 1 :]
    names = _names_in_range(pattern, location)
    if len(names) > _MOST_LOOKUPS:
        listing = store.list()
        refs = [listed(listing, name) for name in names]
    else:
        refs = for_each(
            "Finding shards", [ObjectRef(name, 0, b"") for name in names], lambda ref, _: store.stat(ref.key)
        )
    if missing := [name for name, ref in zip(names, refs, strict=True) if ref is None]:
        raise SourceError(
            f"{store.root} lacks {len(missing):,} of the {counted(len(names), 'shard')} that {pattern} "
            f"names, such as {missing[0]}.{store.suggest(missing[0])} Check the range, with its leading "
            "zeros."
        )
    found = [ref for ref in refs if ref]
    _refuse_written(store, found[0])
    return _only_shards(store, found)


def _names_in_range(pattern: str, location: str) -> list[str]:
    from braceexpand import braceexpand

    too_many = SourceError(
        f"{location} names more than {MOST_SHARDS_IN_RANGE:,} shards, the limit for a range."
    )
    # braceexpand writes out each whole range before it gives the first name.
    for first, last in _RANGE.findall(pattern):
        if abs(int(last) - int(first)) >= MOST_SHARDS_IN_RANGE:
            raise too_many
    try:
        names = list(islice(braceexpand(pattern, escape=False), MOST_SHARDS_IN_RANGE + 1))
    except ValueError:
        raise SourceError(f"{location} has a brace without its partner.") from None
    if len(names) > MOST_SHARDS_IN_RANGE:
        raise too_many
    return sorted(set(names))
