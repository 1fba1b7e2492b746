"""A listed source as the readers see it, and the one way to find a file or folder that an option names."""

import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from nbloader.errors import ReadError, SourceError, did_you_mean
from nbloader.options.spec import OPTIONS, LoaderSpec
from nbloader.progress import progress
from nbloader.sources.keys.files import Files, glob_matcher
from nbloader.sources.keys.label_file import LabelFile, require_size
from nbloader.sources.keys.match import Matcher, OwnKeysMatcher
from nbloader.sources.keys.probing import spread
from nbloader.storage.listing import Listing, ObjectRef, PackedStrings
from nbloader.storage.locations import normalize_source, scheme_of
from nbloader.storage.opening import open_file, open_store
from nbloader.storage.store import Store

_READ_AT_ONCE = 512
_MOST_LOOKED_UP = 16


@dataclass(frozen=True, eq=False)
class NamedFiles:
    """The files that an option names. A position counts within them, and a row within the listing.

    Attributes:
        files: The source's own files, or those of a folder outside it.
        rows: The rows of `files` that are named, in order. None is hidden.
        tops: The folders that were named, each "" or ending in a slash. It is empty where files were.
        is_inside: Whether `files` are the source's own.
    """

    files: Files
    rows: np.ndarray
    tops: Sequence[str] = ()
    is_inside: bool = True

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def keys(self) -> PackedStrings:
        return self.files.keys(self.rows)

    def where(self, kept: Sequence[bool] | np.ndarray) -> "NamedFiles":
        return replace(self, rows=self.rows[np.asarray(kept, bool)])

    def ending_in(self, *suffixes: str) -> "NamedFiles":
        return self.where([key.lower().endswith(suffixes) for key in self.keys])

    def start(self, position: int) -> LabelFile:
        """Reads the start of one file."""
        ref = self._ref(position)
        return LabelFile.start_of(self.files.store, ref, self._key_in_source(ref))

    def data(self, position: int) -> bytes:
        """Reads one file as bytes, for a format that is no text."""
        ref = self._ref(position)
        require_size(self.files.store.url(ref.key), ref)
        return self.files.store.read(ref) if ref.size else b""

    def texts(self) -> Iterator[LabelFile]:
        """Reads each file as text, in order. Many small ones are read side by side, with a progress bar."""
        if len(self) <= _MOST_LOOKED_UP:
            for ref in map(self._ref, range(len(self))):
                yield LabelFile.read(self.files.store, ref, self._key_in_source(ref))
            return
        with progress("Reading labels", len(self)) as advance:
            for first in range(0, len(self), _READ_AT_ONCE):
                refs = list(map(self.files.listing.ref, self.rows[first : first + _READ_AT_ONCE].tolist()))
                yield from LabelFile.read_all(self.files.store, refs)
                advance(len(refs))

    def _ref(self, position: int) -> ObjectRef:
        ref = self.files.listing.ref(int(self.rows[position]))
        if self.files.listing.saved_at is None:
            return ref
        return self.files.store.stat(ref.key) or ref  # Label files get edited after a listing is saved.

    def _key_in_source(self, ref: ObjectRef) -> str | None:
        return ref.key if self.is_inside else None


@dataclass(frozen=True, eq=False)
class ListedSource:
    """The files of a source, with the means to find its images by id and to reach files outside it."""

    files: Files
    spec: LoaderSpec

    @cached_property
    def matcher(self) -> Matcher:
        return Matcher(self.files, self.spec.include)

    @property
    def others(self) -> NamedFiles:
        """Returns every file that is neither an image nor hidden."""
        return NamedFiles(self.files, self.files.others)

    def with_files(self, files: Files, spec: LoaderSpec) -> "ListedSource":
        """Returns the source with other images or options. It keeps its matcher where the images stay."""
        source = ListedSource(files, spec)
        if files is self.files and spec.include == self.spec.include and "matcher" in vars(self):
            vars(source)["matcher"] = self.matcher
        return source

    def open_store(self, location: str) -> Store:
        return open_store(location, self.spec)

    def open_file(self, location: str) -> tuple[Store, ObjectRef]:
        return open_file(location, self.spec)

    def find(self, typed: str, option: str = "labels") -> NamedFiles:
        """Finds a file, a glob of files or a folder: by its path or URI, or else by its name in the source.

        A name may also be the end of a key, so `_annotations.csv` finds one in each split's folder.
        """
        location, wanted = self._location_or_key(typed)
        inside = self.find_inside(wanted, is_anchored=location is not None) if wanted is not None else None
        if location is None and os.path.exists(typed):
            here = self._find_outside(normalize_source(typed))
            if inside is None or inside.tops or here.tops:
                return here
            self._require_same(typed, option, here, inside)
        if inside is not None:
            return inside
        if location is not None:
            return self._find_outside(location)
        raise self._not_found(typed, option)

    def _location_or_key(self, typed: str) -> tuple[str | None, str | None]:
        """Returns the whole location, unless this is a name, and the key if it is in the source."""
        path, root = typed.replace("\\", "/"), self.files.store.root.replace("\\", "/") + "/"
        location = normalize_source(typed)
        if path.startswith("../") and not os.path.exists(typed):
            location = self.above(path) or location
        elif not (scheme_of(location) or os.path.isabs(os.path.expanduser(typed)) or _is_in_archive(typed)):
            is_source_itself = os.path.exists(typed) and f"{location}/".replace("\\", "/").startswith(root)
            if not is_source_itself:
                return None, path.removeprefix("./").rstrip("/")
        slashed = location.replace("\\", "/") + "/"
        if slashed.startswith(root):
            return location, slashed.removeprefix(root).rstrip("/")
        return location, None

    def views_of(self, name: str) -> list[str]:
        """Returns the names of the images that add a word to this one, as a_left and a_right do to a."""
        if name.isdecimal() and len(name) < 4:  # A short number would fit by chance.
            return []
        return [name + ending for ending in self._last_words if self.matcher.knows(name + ending)]

    @cached_property
    def _last_words(self) -> list[str]:
        """Holds the few words that the images' names end in, or none if they end in many or in none."""
        images = self.files.images
        rows = [row for start in spread(len(images), 10) for row in images[start : start + 4].tolist()]
        found = [re.search(r"([-_.][A-Za-z]+)\.\w+$", self.files.listing.keys[row]) for row in rows]
        words = sorted({each[1] for each in found if each})
        return words if len(words) <= 4 and 2 * found.count(None) < len(found) else []

    def unmistakable(self, typed: str) -> str:
        """Rewrites the name of something in the source, where the working folder has that name too."""
        name, slash, pattern = typed.rpartition("/")
        if "*" not in pattern or not name:
            name, slash, pattern = typed, "", ""
        if not os.path.exists(name) or self._location_or_key(name)[0] is not None:
            return typed
        at_top, anywhere = self.find_inside(name, is_anchored=True), self.find_inside(name)
        if at_top is not None and anywhere is not None and len(at_top) == len(anywhere):
            return self.files.store.url(name) + slash + pattern
        return f"{name[:-1]}[{name[-1]}]{slash}{pattern}"  # A glob is only looked for in the source.

    def above(self, path: str) -> str | None:
        """Returns the place that a path such as ../labels means from the source, within its bucket."""
        if not path.startswith("../"):
            return None
        scheme, slashes, root = self.files.store.root.replace("\\", "/").rpartition("://")
        above = posixpath.normpath(f"{root}/{path}")
        if scheme and not f"{above}/".startswith(root.partition("/")[0] + "/"):
            return None
        return scheme + slashes + above

    def find_inside(self, wanted: str, is_anchored: bool = False) -> NamedFiles | None:
        """Finds files or folders within the source. Unless anchored, `wanted` may be a path's end."""
        others = self.others
        tests = [wanted.__eq__, glob_matcher(wanted)]
        if not is_anchored:
            tests.append(glob_matcher(f"*/{wanted}"))
        for test in tests:
            if len(named := others.where(list(map(test, others.keys)))):
                return named
        return self._find_folders(wanted, is_anchored)

    def _find_folders(self, wanted: str, is_anchored: bool) -> NamedFiles | None:
        files, wanted = self.files, f"{wanted}/".lstrip("/")
        paths = {folder[: slash.end()] for folder in files.folders for slash in re.finditer("/", folder)}
        # Each split may have a folder of the name, so a match at the top does not end the search.
        matches = glob_matcher([wanted] if is_anchored else [wanted, f"*/{wanted}"])
        tops = tuple(sorted(path for path in paths | {""} if path == wanted or matches(path)))
        if not tops:
            return None
        visible = np.union1d(files.images, files.others)
        return NamedFiles(files, visible[files.lie_in(visible, tops)], tops)

    def _find_outside(self, location: str) -> NamedFiles:
        folder, _, name = location.replace("\\", "/").rpartition("/")
        if "*" in name and not os.path.exists(location):
            whole = self._outside_folder(folder)
            matches = glob_matcher(name)
            named = whole.where([matches(key.rpartition("/")[2]) for key in whole.keys])
            if not len(named):
                raise SourceError(f"No file in {folder} fits {name}.", code="no-label-file")
            return named
        if os.path.isdir(location):
            return self._outside_folder(location)
        try:
            store, ref = self.open_file(location)
        except SourceError:
            with suppress(SourceError):
                return self._outside_folder(location)
            raise
        return NamedFiles(Files.of(store, Listing.of([ref])), np.zeros(1, np.int64), is_inside=False)

    def _outside_folder(self, location: str) -> NamedFiles:
        store = self.open_store(location)
        files = Files.of(store, store.list())
        return NamedFiles(files, np.union1d(files.images, files.others), [""], is_inside=False)

    def _require_same(self, typed: str, option: str, here: NamedFiles, inside: NamedFiles) -> None:
        if len(inside) == 1 and here.data(0) == inside.data(0):
            return
        places = [normalize_source(typed), self.files.store.url(inside.keys[0])]
        raise SourceError(
            f"There is a {typed} in the working folder and another in the source, and they differ.",
            code="two-label-files",
            choices=[{option: place} for place in places],
        )

    def _not_found(self, typed: str, option: str) -> SourceError:
        root = self.files.store.root
        text = f"There is no file or folder {typed!r} for {option}, in the working folder or in {root}."
        # Competitions put train.csv beside train/.
        if "/" not in typed and (beside := self.above(f"../{typed}")):
            with suppress(SourceError, ReadError):
                self.open_file(beside)
                return SourceError(
                    f"{text} One lies beside the source.",
                    code="no-label-file",
                    choices=[{option: f"../{typed}"}],
                )
        names = set(OPTIONS["labels"].kind.words) if option == "labels" else set()
        names.update(self.others.keys[:1000], *(folder.split("/") for folder in self.files.folders[:1000]))
        hint = did_you_mean(typed, sorted(names)) or " Give its whole path or URI."
        return SourceError(text + hint, code="no-label-file")


class OwnKeysSource(ListedSource):
    """A source whose label table has the samples' own keys for its ids, as a table of URIs and shards do."""

    @cached_property
    def matcher(self) -> Matcher:
        return OwnKeysMatcher(self.files, None)


def names_no_file(labels: object) -> bool:
    """Tells whether `labels` is one of its words, such as "auto", and no file, table or function."""
    return isinstance(labels, str) and labels in OPTIONS["labels"].kind.words


def is_local(path: str) -> bool:
    """Tells whether a path is a file, a folder or a place in an archive."""
    return os.path.exists(path) or _is_in_archive(path)


def is_name(typed: str) -> bool:
    """Tells whether a file is to be looked for within the source, since it is no path or URI as it stands."""
    location = normalize_source(typed)
    return not (scheme_of(location) or os.path.isabs(os.path.expanduser(typed)) or os.path.isfile(location))


def _is_in_archive(path: str) -> bool:
    return any(map(os.path.isfile, Path(path).parents))
